"""Tiled softmax attention in Triton, as a user might write it. Head sizes are powers of two."""

# Triton reads a kernel's annotations, and takes only its own.
# mypy: allow-untyped-defs, allow-incomplete-defs

import os

import torch
import triton
import triton.language as tl
from torch import Tensor

ROWS = 64
# The interpreter cannot time one configuration against another.
KEY_TILES = (32,) if os.environ.get("TRITON_INTERPRET") == "1" else (32, 64)


@triton.autotune([triton.Config({"KEYS": keys}) for keys in KEY_TILES], key=["D"])
@triton.jit(do_not_specialize=["queries", "keys", "group", "causal"])
def _attend(
    q, k, v, out, queries, keys, group, causal, scale,
    D: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    # One axis for all, because the grid's others end at 65,535.
    tiles = tl.cdiv(queries, ROWS)
    head = (tl.program_id(0) // tiles).to(tl.int64)
    rows = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)[:, None]
    channels = tl.arange(0, D)[None, :]
    own = (head * queries + rows) * D + channels
    q_tile = tl.load(q + own, mask=rows < queries, other=0.0)

    top = tl.full((ROWS, 1), float("-inf"), tl.float32)
    total = tl.zeros((ROWS, 1), tl.float32)
    sums = tl.zeros((ROWS, D), tl.float32)
    for first in range(0, keys, KEYS):
        columns = first + tl.arange(0, KEYS)
        theirs = (head // group * keys + columns[:, None]) * D + channels
        k_tile = tl.load(k + theirs, mask=columns[:, None] < keys, other=0.0)
        v_tile = tl.load(v + theirs, mask=columns[:, None] < keys, other=0.0)
        visible = (columns[None, :] < keys) & ((causal == 0) | (columns[None, :] <= rows))
        scores = tl.where(visible, tl.dot(q_tile, tl.trans(k_tile)) * scale, float("-inf"))
        # Every row sees the first key, so this is finite from the first tile on.
        new_top = tl.maximum(top, tl.max(scores, 1)[:, None])
        weights, fade = tl.exp(scores - new_top), tl.exp(top - new_top)
        total = total * fade + tl.sum(weights, 1)[:, None]
        sums = sums * fade + tl.dot(weights.to(v_tile.dtype), v_tile)
        top = new_top
    tl.store(out + own, (sums / total).to(q_tile.dtype), mask=rows < queries)


def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Tensor:
    q, k, v = (x.contiguous() for x in (q, k, v))
    out = torch.empty_like(q)
    batch, heads, queries, width = q.shape
    grid = (batch * heads * triton.cdiv(queries, ROWS),)
    sizes = (queries, k.shape[2], heads // k.shape[1])
    _attend[grid](q, k, v, out, *sizes, int(causal), scale, D=width, ROWS=ROWS)
    return out
