"""Kernels that round to 16 bits only, in ways that can look like 8 bits on patterned inputs."""

from typing import Any

import numpy as np

TILE = 32


def _weights(q: Any, k: Any, causal: bool, scale: float, score_type: Any) -> Any:
    keys = k.astype(np.float32).repeat(q.shape[1] // k.shape[1], axis=1)
    scores = (q.astype(np.float32) @ keys.swapaxes(2, 3) * np.float32(scale)).astype(score_type)
    visible = np.tri(q.shape[2], k.shape[2], dtype=bool) | (not causal)
    scores = np.where(visible, scores.astype(np.float32), -np.inf)
    terms = np.exp(scores - scores.max(axis=3, keepdims=True, initial=-np.inf))
    return terms / terms.sum(axis=3, keepdims=True)


def _values(q: Any, v: Any) -> Any:
    return v.astype(np.float32).repeat(q.shape[1] // v.shape[1], axis=1)


def rounds_its_scores(q: Any, k: Any, v: Any, causal: bool, scale: float) -> Any:
    weights = _weights(q, k, causal, scale, q.dtype).astype(q.dtype)
    return (weights.astype(np.float32) @ _values(q, v)).astype(q.dtype)


def rounds_its_running_sum(q: Any, k: Any, v: Any, causal: bool, scale: float) -> Any:
    weights, values = _weights(q, k, causal, scale, np.float32), _values(q, v)
    out = np.zeros((*q.shape[:3], v.shape[3]), q.dtype)
    for first in range(0, k.shape[2], TILE):
        tile = slice(first, first + TILE)
        out = (out.astype(np.float32) + weights[..., tile] @ values[:, :, tile]).astype(q.dtype)
    return out
