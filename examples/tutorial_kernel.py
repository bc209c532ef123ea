"""Tiled softmax attention in NumPy, WITH THREE BUGS, which docs/tutorial.md finds."""

import numpy as np

TILE = 64


def load_tile(x: np.ndarray, start: int) -> np.ndarray:
    """TILE rows of each head in f32, with zeros past the end, as a masked load gives them."""
    rows = x[:, :, start : start + TILE]
    tile = np.zeros((*x.shape[:2], TILE, x.shape[3]), np.float32)
    tile[:, :, : rows.shape[2]] = rows
    return tile


@np.errstate(all="ignore")  # A GPU does not warn of NaN or overflow either.
def attention(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, causal: bool, scale: float
) -> np.ndarray:
    group = q.shape[1] // k.shape[1]
    queries = q.astype(np.float32)
    rows = np.arange(q.shape[2])[:, None]

    top = np.zeros((*q.shape[:3], 1), np.float32)
    total = np.zeros_like(top)
    acc = np.zeros((*q.shape[:3], v.shape[3]), q.dtype)
    for start in range(0, k.shape[2], TILE):
        keys = load_tile(k, start).repeat(group, axis=1)
        values = load_tile(v, start).repeat(group, axis=1)
        columns = start + np.arange(TILE)

        scores = scale * (queries @ keys.swapaxes(2, 3))
        if causal:
            scores = np.where(columns <= rows, scores, -np.inf)

        new_top = np.maximum(top, scores.max(axis=3, keepdims=True))
        fade = np.exp(top - new_top)
        weights = np.exp(scores - new_top)
        total = fade * total + weights.sum(axis=3, keepdims=True)
        acc[...] = fade * acc + weights @ values
        top = new_top
    return (acc / total).astype(q.dtype)
