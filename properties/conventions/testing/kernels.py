"""NumPy kernels with conventions of their own, and with faults that look like conventions."""

import os
import time
from typing import Any

import attncheck
import numpy as np

# The gate hides NaN where a kernel must not read.
np.seterr(all="ignore")


def wide(array: Any) -> Any:
    return array.astype(np.float64)


def refuse_unless(is_taken: bool, why: str) -> None:
    if not is_taken:
        raise attncheck.Unsupported(why)


def attend(
    q: Any,
    k: Any,
    v: Any,
    *,
    scale: float | None = None,
    causal: bool = False,
    from_end: bool = False,
    left: int | None = None,
    right: int | None = None,
    softcap: float = 0,
    mask: Any = None,
    sinks: Any = None,
    hidden: float = -np.inf,
) -> tuple[Any, Any]:
    """Returns out, and an lse that leaves the sinks out."""
    dtype, group = q.dtype, q.shape[1] // k.shape[1]
    q, k, v = wide(q), wide(k).repeat(group, 1), wide(v).repeat(group, 1)
    scores = q @ k.swapaxes(-1, -2) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    queries, keys = scores.shape[-2:]
    ahead = np.arange(keys) - np.arange(queries)[:, None] - (keys - queries if from_end else 0)
    sees = ahead <= (0 if causal else np.inf if right is None else right)
    sees &= ahead >= (-np.inf if left is None else -left)
    scores = np.where(sees if mask is None else sees & mask, scores, hidden)
    top = scores.max(-1, keepdims=True, initial=-1e300)
    weights = np.exp(scores - top)
    total = weights.sum(-1, keepdims=True)
    lse = (top + np.log(total))[..., 0]
    if sinks is not None:
        total = total + np.exp(wide(sinks)[:, None, None] - top)
    out = weights @ v / np.where(total == 0, 1, total)
    return out.astype(dtype), lse


def swapped(*arrays: Any) -> list[Any]:
    return [array.swapaxes(1, 2) for array in arrays]


def plain(q: Any, k: Any, v: Any) -> Any:
    return attend(q, k, v)[0]


def flash(q: Any, k: Any, v: Any, causal: bool, scale: float) -> Any:
    """As FlashAttention, but with lse in base 2."""
    refuse_unless(q.dtype.itemsize == 2, "16 bits only")
    refuse_unless(q.shape[-1] in (64, 128) and v.shape[-1] == q.shape[-1], "D is 64 or 128")
    refuse_unless(scale > 0, "the scale has to be positive")
    out, lse = attend(*swapped(q, k, v), scale=scale, causal=causal, from_end=True)
    return {"out": out.swapaxes(1, 2), "lse": np.where(np.isinf(lse), np.inf, lse / np.log(2))}


def whole_tiles(q: Any, k: Any, v: Any) -> Any:
    """Causal and unscaled, as a tutorial's kernel might be."""
    refuse_unless(q.shape[:3] == k.shape[:3], "self-attention without groups only")
    refuse_unless(q.shape[2] % 128 == 0 and q.size > 0, "lengths are multiples of 128")
    refuse_unless(q.shape[3] % 8 == 0 and q.shape[3] <= 40, "D is up to five times 8")
    return attend(q, k, v, scale=1, causal=True)[0]


def gemma(q: Any, k: Any, v: Any) -> Any:
    """It returns the sequence first, as an attention function of transformers does."""
    out, _ = attend(q, k, v, scale=144**-0.5, causal=True, from_end=True, left=511, softcap=50)
    return out.swapaxes(1, 2)


def local(q: Any, k: Any, v: Any) -> Any:
    return attend(q, k, v, left=21, right=21)[0]


def decode(q: Any, k: Any, v: Any, sinks: Any) -> Any:
    refuse_unless(q.shape[2] == 1, "one query")
    out, lse = attend(q, *swapped(k, v), sinks=sinks)
    return {"out": out, "lse": lse}


def causal_only(q: Any, k: Any, v: Any, causal: bool, softcap: float, mask: Any) -> Any:
    refuse_unless(causal, "it has to be causal")
    refuse_unless(softcap == 0, "no softcap")
    return attend(q, k, v, causal=True, mask=mask, hidden=-1e30)[0]


def tf32(q: Any, k: Any, v: Any) -> Any:
    def cut(array: Any) -> Any:
        return (array.view(np.uint32) & 0xFFFFE000).view(np.float32)

    return attend(cut(q), cut(k), cut(v))[0]


def tf32_and_a_bug(q: Any, k: Any, v: Any) -> Any:
    return tf32(q, k[:, :, :1024], v[:, :, :1024])


def linear(q: Any, k: Any, v: Any) -> Any:
    """As flash-linear-attention has it."""
    a, b, values = swapped(wide(q), wide(k), wide(v))
    out = np.tril(0.125 * a @ b.swapaxes(-1, -2)) @ values
    return out.swapaxes(1, 2).astype(q.dtype)


def linear_with_epsilon(q: Any, k: Any, v: Any) -> Any:
    a, b = (np.where(x > 0, x + 1, np.exp(np.minimum(x, 0))) for x in (wide(q), wide(k)))
    out = a @ (b.swapaxes(-1, -2) @ wide(v)) / (a @ b.sum(2)[..., None] + 1e-5)
    return out.astype(q.dtype)


def delta(q: Any, k: Any, v: Any, log_decay: Any, beta: Any) -> Any:
    """It normalizes q and k, and does not scale."""
    refuse_unless(log_decay is not None and beta is not None, "it needs both gates")
    refuse_unless(log_decay.ndim == 3, "one decay for each head")
    refuse_unless(q.shape == k.shape, "no groups")
    a, b = (x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (wide(q), wide(k)))
    state = np.zeros((*k.shape[:2], k.shape[3], v.shape[3]))
    out = np.zeros(v.shape)
    for t in range(k.shape[2]):
        state *= np.exp(wide(log_decay[:, :, t, None, None]))
        error = wide(v[:, :, t, None]) - b[:, :, t, None] @ state
        state += b[:, :, t, :, None] * wide(beta[:, :, t, None, None]) * error
        out[:, :, t] = (a[:, :, t, None] @ state)[:, :, 0]
    return out.astype(q.dtype)


def rope(x: Any) -> Any:
    """As Meta's Llama 3 code has it."""
    pairs = x.shape[3] // 2
    angles = np.arange(x.shape[1])[:, None, None] * 500000.0 ** (-np.arange(pairs) / pairs)
    turned = (wide(x[..., 0::2]) + 1j * wide(x[..., 1::2])) * np.exp(1j * angles)
    return np.stack([turned.real, turned.imag], -1).reshape(x.shape).astype(x.dtype)


def rmsnorm(x: Any, weight: Any) -> Any:
    size = np.sqrt((wide(x) ** 2).mean(-1, keepdims=True) + 1e-5)
    return (wide(x) / size * wide(weight)).astype(x.dtype)


# Faults.


def drops_the_last_tile(q: Any, k: Any, v: Any) -> Any:
    keys = k.shape[2] // 64 * 64
    return attend(q, k[:, :, :keys], v[:, :, :keys], causal=True)[0]


def stops_at_1024_keys(q: Any, k: Any, v: Any) -> Any:
    return attend(q, k[:, :, -1024:], v[:, :, -1024:])[0]


def sees_one_key_ahead(q: Any, k: Any, v: Any) -> Any:
    return attend(q, k, v, right=1)[0]


def is_causal_only_when_long(q: Any, k: Any, v: Any) -> Any:
    return attend(q, k, v, causal=q.shape[2] >= 64)[0]


def changes_its_corner(q: Any, k: Any, v: Any, causal: bool) -> Any:
    return attend(q, k, v, causal=causal, from_end=q.shape[2] == 1)[0]


def has_no_corner(q: Any, k: Any, v: Any, causal: bool) -> Any:
    return attend(q, k, v, right=(k.shape[2] - q.shape[2]) // 2 if causal else None)[0]


def ignores_its_scale(q: Any, k: Any, v: Any, scale: float) -> Any:
    return attend(q, k, v)[0]


def scales_one_percent_off(q: Any, k: Any, v: Any) -> Any:
    refuse_unless(q.shape[3] == v.shape[3] == 64, "D is 64")
    return attend(q, k, v, scale=0.12625)[0]


def scales_by_its_padded_head(q: Any, k: Any, v: Any) -> Any:
    refuse_unless(q.shape[3] == v.shape[3] == 80, "the head size has to be 80")
    return attend(q, k, v, scale=128**-0.5)[0]


def scales_for_base_2(q: Any, k: Any, v: Any) -> Any:
    refuse_unless(q.shape[3] == v.shape[3] == 64, "D is 64")
    return attend(q, k, v, scale=0.125 / np.log(2))[0]


def tiles_its_heads(q: Any, k: Any, v: Any) -> Any:
    copies = (1, q.shape[1] // k.shape[1], 1, 1)
    return attend(q, np.tile(k, copies), np.tile(v, copies))[0]


def counts_the_query_in_its_window(q: Any, k: Any, v: Any, window_left: int | None) -> Any:
    return attend(q, k, v, left=None if window_left is None else window_left - 1)[0]


def leaves_empty_rows_unwritten(q: Any, k: Any, v: Any, causal: bool) -> Any:
    out = np.empty((*q.shape[:3], v.shape[3]), q.dtype)
    first = max(0, q.shape[2] - k.shape[2]) if causal else 0
    out[:, :, first:] = attend(q, k, v, causal=causal, from_end=True)[0][:, :, first:]
    return out


def asserts_its_sizes(q: Any, k: Any, v: Any) -> Any:
    assert q.shape[3] == v.shape[3] and q.shape[3] in (64, 128)
    return attend(q, k, v)[0]


def crashes_on_seven_keys(q: Any, k: Any, v: Any) -> Any:
    if k.shape[2] == 7:
        os.abort()
    return attend(q, k, v, causal=True)[0]


def hangs_on_seven_keys(q: Any, k: Any, v: Any) -> Any:
    time.sleep(1e6 if k.shape[2] == 7 else 0)
    return attend(q, k, v)[0]


def refuses_everything(q: Any, k: Any, v: Any) -> Any:
    raise attncheck.Unsupported("not today")
