"""NumPy kernels with faults that only real shapes or values expose. FAULT names one to plant."""

import os
from itertools import pairwise
from typing import TypeAlias

import numpy as np
from attncheck import Unsupported
from numpy.typing import NDArray

Array: TypeAlias = NDArray[np.floating]
Indices: TypeAlias = NDArray[np.integer]
FAULT = os.environ.get("FAULT", "none")
np.seterr(all="ignore")


def per_query_head(x: Array, heads: int) -> Array:
    return np.repeat(x.astype("f4"), heads // x.shape[1], axis=1)


def scores(q: Array, k: Array, scale: float, causal: bool = False) -> Array:
    s = q.astype("f4") @ per_query_head(k, q.shape[1]).swapaxes(-1, -2) * np.float32(scale)
    return np.where(np.tri(*s.shape[2:], dtype=bool), s, -np.inf) if causal else s


def row_maximum(s: Array) -> Array:
    top = s.max(-1, keepdims=True, initial=-np.inf)
    return np.where(np.isneginf(top), 0, top)


def average(weights: Array, v: Array) -> Array:
    total = weights.sum(-1, keepdims=True)
    return np.where(total == 0, 0, weights @ per_query_head(v, weights.shape[1]) / total)


def attend(s: Array, v: Array) -> Array:
    return average(np.exp(s - row_maximum(s)), v).astype(v.dtype)


def log_sum_exp(s: Array) -> Array:
    top = row_maximum(s)
    return np.asarray(top + np.log(np.exp(s - top).sum(-1, keepdims=True)))


def merge_with_first_lse(s: Array, v: Array) -> Array:
    splits = [slice(start, start + 512) for start in range(0, s.shape[3], 512)]
    lse = np.concatenate([log_sum_exp(s[:1, :1, :, keys]) for keys in splits], axis=-1)
    shares = np.exp(lse - log_sum_exp(lse))
    parts = [attend(s[..., keys], v[:, :, keys].astype("f4")) for keys in splits]
    return np.asarray((np.stack(parts, axis=-1) * shares[..., None, :]).sum(-1), v.dtype)


def refuse_some(q: Array, k: Array, v: Array) -> None:
    refuses = {
        "skips all with keys": k.shape[2] > 0,
        "skips D=128": q.shape[3] == 128,
        "skips f16": q.dtype == np.float16,
        "skips long rows": k.shape[2] > 1024,
        "skips NaN": any(np.isnan(x).any() for x in (q, k, v)),
    }
    if refuses.get(FAULT):
        raise Unsupported("not written yet")


def plain(q: Array, k: Array, v: Array, causal: bool, scale: float) -> Array:
    refuse_some(q, k, v)
    if FAULT == "stops at 4400 keys":
        k, v = k[:, :, :4400], v[:, :, :4400]
    if FAULT == "reads NaN as 0":
        q, k, v = (np.where(np.isnan(x), np.zeros_like(x), x) for x in (q, k, v))
    if FAULT == "maximum before scale":
        products = scores(q, k, 1, causal)
        weights = np.exp((products - row_maximum(products)) * np.float32(scale))
        return average(weights, v).astype(v.dtype)
    s = scores(q, k, scale, causal)
    if FAULT == "merges with the first lse" and k.shape[2] > 512 and q.size > 0:
        return merge_with_first_lse(s, v)
    return attend(s, v)


def biased(q: Array, k: Array, v: Array, scale: float, bias: Array | None) -> Array:
    s = scores(q, k, scale) + (0 if bias is None else bias.astype("f4"))
    if FAULT != "bias times log2(e)":
        return attend(s, v)
    in_bits = s * np.float32(np.log2(np.e))
    top = np.where(np.isneginf(s).all(-1, keepdims=True), 0, in_bits.max(-1, keepdims=True))
    return average(np.exp2(in_bits - top), v).astype(v.dtype)


def windowed(
    q: Array, k: Array, v: Array, causal: bool, scale: float, window_left: int | None
) -> Array:
    s = scores(q, k, scale, causal)
    if window_left is None or (FAULT == "ignores long windows" and window_left >= 512):
        return attend(s, v)
    return attend(np.where(np.tri(*s.shape[2:], -window_left - 1, dtype=bool), -np.inf, s), v)


def masked(q: Array, k: Array, v: Array, scale: float, mask: NDArray[np.bool_] | None) -> Array:
    """A row that sees no key gets the mean of all values, as in many libraries."""
    hidden = -np.inf if FAULT == "empty rows are NaN" else np.finfo("f4").min
    s = np.where(True if mask is None else mask, scores(q, k, scale), hidden)
    return average(np.exp(s - s.max(-1, keepdims=True)), v).astype(v.dtype)


def padded(q: Array, k: Array, v: Array, scale: float, kv_len: Indices | None) -> Array:
    if kv_len is None:
        return attend(scores(q, k, scale), v)
    keys, used = np.arange(k.shape[2]), kv_len.reshape(-1, 1, 1, 1)
    loaded = (used + 15) // 16 * 16 if FAULT == "reads whole blocks" else used
    s = np.where(keys < used, scores(q, k, scale), -np.inf)
    return attend(s, np.where(keys[:, None] < loaded, v, np.zeros_like(v)))


def serving(
    q: Array, k: Array, v: Array, scale: float, kv_len: Indices | None, cu_seqlens: Indices | None
) -> Array:
    if FAULT == "lengths in 16 bits" and kv_len is not None:
        kv_len = kv_len.astype("u2")
    if cu_seqlens is None or FAULT == "ignores cu_seqlens":
        return padded(q, k, v, scale, kv_len)
    rows = [slice(*ends) for ends in pairwise(cu_seqlens)]
    parts = [padded(q[:, :, own], k[:, :, own], v[:, :, own], scale, None) for own in rows]
    return np.concatenate(parts, axis=2)


def trained(q: Array, k: Array, v: Array, scale: float, grad_out: Array | None) -> dict[str, Array]:
    s = scores(q, k, scale)
    results = {"out": attend(s, v)}
    if grad_out is None:
        return results
    pulled = grad_out.astype("f2" if FAULT == "grad_out in f16" else "f4").astype("f4")
    p = np.exp(s - log_sum_exp(s))
    grad_p = pulled @ per_query_head(v, q.shape[1]).swapaxes(-1, -2)
    grad_s = p * (grad_p - (p * grad_p).sum(-1, keepdims=True)) * np.float32(scale)
    groups = (*k.shape[:2], q.shape[1] // k.shape[1])
    results["grad.q"] = (grad_s @ per_query_head(k, q.shape[1])).astype(q.dtype)
    for name, left, right in (("grad.k", grad_s, q), ("grad.v", p, pulled)):
        each = left.swapaxes(-1, -2) @ right.astype("f4")
        results[name] = each.reshape(*groups, *each.shape[2:]).sum(2).astype(q.dtype)
    return results


def gated(
    q: Array,
    k: Array,
    v: Array,
    scale: float,
    log_decay: Array | None,
    state_s: Array | None,
    cu_seqlens: Indices | None,
) -> Array:
    """Gated linear attention, for as many heads of q as of k."""
    batch, heads, length, width = k.shape
    if FAULT == "one decay for each head" and log_decay is not None and log_decay.ndim == 4:
        raise Unsupported("not written yet")
    keys = k.astype("f4")
    if FAULT == "clips keys":
        norms = np.linalg.norm(keys, axis=-1, keepdims=True)
        keys = np.where(norms > 1.01, keys / norms, keys)
    log_decay = np.zeros(k.shape[:3], "f4") if log_decay is None else log_decay
    decay = np.exp(log_decay).reshape(batch, heads, length, -1, 1)
    edges = [0, length] if cu_seqlens is None else cu_seqlens.tolist()
    out = np.empty(v.shape, "f4")
    for sequence, (start, end) in enumerate(pairwise(edges)):
        initial = np.zeros((batch, heads, width, v.shape[3]), "f4")
        if state_s is not None:
            initial = state_s[sequence * batch : (sequence + 1) * batch]
        state, chunk = initial, start // 256 * 256
        for t in range(start, end):
            if FAULT == "decays with its neighbour" and t == chunk + 256:
                foreign = decay[:, :, chunk:start].prod(2)
                state = state + initial * decay[:, :, start:t].prod(2) * (foreign - 1)
            state = state * decay[:, :, t] + keys[:, :, t, :, None] * v[:, :, t, None].astype("f4")
            out[:, :, t] = (q[:, :, t, None].astype("f4") @ state)[:, :, 0]
    return (out * np.float32(scale)).astype(v.dtype)
