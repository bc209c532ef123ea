"""Paged attention in NumPy, as a function or as a program. FAULT names a fault to plant."""

import json
import os
import sys
from itertools import pairwise
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[np.floating]
Indices: TypeAlias = NDArray[np.integer]
FAULT = os.environ.get("FAULT", "none")
np.seterr(all="ignore")


def gather(pool: Array, pages: Indices, count: int) -> Array:
    if FAULT == "narrow ids":
        pages = pages.astype("u2")
    if FAULT == "consecutive pages":
        pages = (pages[:1] + np.arange(len(pages))) % len(pool)
    rows = pool[pages].astype("f4").swapaxes(0, 1)
    return rows.reshape(len(rows), len(pages) * pool.shape[2], pool.shape[3])[:, :count]


def attend(q: Array, k: Array, v: Array, pages: Indices, count: int, causal: bool) -> Array:
    size = k.shape[2]
    whole_pages = -(-count // size)
    if FAULT != "follows unused entries":
        pages = pages[:whole_pages]
    loaded = whole_pages * size if FAULT in ("whole last page", "masks stale slots") else count
    group = len(q) // k.shape[1]
    keys, values = (np.repeat(gather(pool, pages, loaded), group, axis=0) for pool in (k, v))
    s = q.astype("f4") @ keys.swapaxes(1, 2) / np.float32(np.sqrt(q.shape[2]))
    end = loaded if FAULT == "whole last page" else count
    last_seen = end - 1 - np.arange(q.shape[1])[::-1, None] * causal
    s = np.where(np.arange(loaded) <= last_seen, s, -np.inf)
    top = s.max(-1, keepdims=True, initial=-np.inf)
    weights = np.exp(s - np.where(np.isneginf(top), 0, top))
    total = weights.sum(-1, keepdims=True)
    return np.where(total == 0, 0, weights @ values / total)


def by_table(
    q: Array,
    k: Array,
    v: Array,
    block_table: Indices,
    kv_len: Indices,
    cu_seqlens: Indices | None,
    causal: bool,
) -> Array:
    assert block_table.dtype == kv_len.dtype == np.int32
    out = np.empty((*q.shape[:3], v.shape[3]), q.dtype)
    places = [(item, slice(None)) for item in range(len(q))]
    if cu_seqlens is not None:
        places = [(0, slice(*ends)) for ends in pairwise(cu_seqlens)]
    if FAULT == "one count for each page":
        last_pages = block_table[np.arange(len(kv_len)), np.maximum(kv_len - 1, 0) // k.shape[2]]
        counts = dict(zip(last_pages, kv_len, strict=True))
        kv_len = np.array([counts[page] for page in last_pages]) * (kv_len > 0)
    for (item, rows), pages, count in zip(places, block_table, kv_len, strict=True):
        out[item, :, rows] = attend(q[item, :, rows], k, v, pages, int(count), causal)
    return out


def by_csr(
    q: Array,
    k: Array,
    v: Array,
    kv_indptr: Indices,
    kv_indices: Indices,
    kv_last_page_len: Indices,
    causal: bool,
) -> Array:
    out = np.empty((*q.shape[:3], v.shape[3]), q.dtype)
    for item, (start, end) in enumerate(pairwise(kv_indptr)):
        count = max(0, end - start - 1) * k.shape[2] + kv_last_page_len[item]
        out[item] = attend(q[item], k, v, kv_indices[start:end], int(count), causal)
    return out


def sequence_first(q: Array, k: Array, v: Array, block_table: Indices, kv_len: Indices) -> Array:
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    return by_table(q, k, v, block_table, kv_len, None, causal=False).swapaxes(1, 2)


def main() -> None:
    from safetensors import safe_open
    from safetensors.numpy import load_file, save_file

    case = load_file(sys.argv[1])
    params = json.loads(safe_open(sys.argv[1], "np").metadata()["attncheck"])["params"]
    if "block_table" not in case:
        sys.exit("it got no block_table")
    q, k, v, table, lengths = (case[name] for name in ("q", "k", "v", "block_table", "kv_len"))
    out = by_table(q, k, v, table, lengths, case.get("cu_seqlens"), params["causal"])
    save_file({"out": out}, sys.argv[2])


if __name__ == "__main__":
    main()
