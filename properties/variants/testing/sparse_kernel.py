"""Sparse attention that gathers, a query at a time. FAULT names a fault to plant."""

import os
from typing import Any

import numpy as np

FAULT = os.environ.get("FAULT")


def _listed(entries: Any, keys: int) -> Any:
    assert entries.dtype == np.int32
    if FAULT == "negative wraps" and keys > 0:
        return entries.astype(np.int64) % keys
    if FAULT == "stops at a negative":
        return entries[np.cumsum(entries < 0) == 0]
    return entries[entries >= 0]


def _attend(q: Any, k: Any, v: Any) -> Any:
    scores = k.astype(np.float64) @ q.astype(np.float64) / np.sqrt(len(q))
    weights = np.exp(scores - scores.max(initial=-np.inf))
    return weights @ v / max(weights.sum(), 1)


def listed(q: Any, k: Any, v: Any, indices: Any, block_table: Any, kv_len: Any) -> Any:
    out = np.zeros((*q.shape[:3], v.shape[3]), q.dtype)
    for b, h, i in np.ndindex(*q.shape[:3]):
        keys = _listed(indices[b, i], k.shape[2] if kv_len is None else kv_len[b])
        pages = b
        if block_table is not None:
            if FAULT == "indices are slots":
                pages = keys // k.shape[2] % len(k)
            else:
                pages = block_table[b, keys // k.shape[2]]
            keys = keys % k.shape[2]
        key_head = h // (q.shape[1] // k.shape[1])
        out[b, h, i] = _attend(q[b, h, i], k[pages, key_head, keys], v[pages, key_head, keys])
    return out


def tiled(q: Any, k: Any, v: Any, block_size: int = 16, alibi_slopes: Any = None) -> Any:
    """Its block_size is its own affair, and it knows one slope for each head."""
    assert block_size == 16
    assert alibi_slopes is None or alibi_slopes.ndim == 1
    return np.zeros((*q.shape[:3], v.shape[3]), q.dtype)
