"""FlexAttention's usual functions, each made with an offset that is 0 where it is right."""

import math
from collections.abc import Callable
from typing import Any

import torch

Mod = Callable[..., Any]
HEADS, LENGTH = 4, 340


def alibi(off: int = 0) -> Mod:
    def score_mod(score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return score - torch.exp2(-(h + 1) * 8.0 / HEADS) * (q_idx - kv_idx + off).abs()

    return score_mod


def softcap(off: int = 0) -> Mod:
    cap = 20 + off
    return lambda score, b, h, q_idx, kv_idx: cap * torch.tanh(score / cap)


def relative(off: int = 0) -> Mod:
    table = torch.randn(HEADS, 2 * LENGTH, generator=torch.Generator().manual_seed(0))
    middle = LENGTH - 1 + off
    return lambda score, b, h, q_idx, kv_idx: score + table[h, q_idx - kv_idx + middle]


def prefix(off: int = 0) -> Mod:
    prefixes = torch.tensor([5, 130])
    return lambda b, h, q_idx, kv_idx: (kv_idx < prefixes[b] + off) | (q_idx >= kv_idx)


def documents(off: int = 0) -> Mod:
    document = torch.repeat_interleave(torch.tensor([3, 1, 20, 104, 130, 83]))
    return lambda b, h, q_idx, kv_idx: document[q_idx] == document[kv_idx + off]


def t5_buckets() -> Mod:
    weights = torch.randn(32, HEADS, generator=torch.Generator().manual_seed(0))

    def score_mod(score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        distance = (kv_idx - q_idx).abs()
        far = 8 + (torch.log(distance.float() / 8) / math.log(128 / 8) * 8).long()
        bucket = torch.where(distance < 8, distance, far.clamp(max=15))
        return score + weights[bucket + (kv_idx > q_idx).long() * 16, h]

    return score_mod


USUAL = {
    "alibi": ("score_mod", alibi),
    "softcap": ("score_mod", softcap),
    "relative": ("score_mod", relative),
    "prefix": ("mask_mod", prefix),
    "documents": ("mask_mod", documents),
}


def eager(score_mod: Mod | None = None, mask_mod: Mod | None = None) -> Callable[..., Any]:
    """A kernel that holds the whole matrix of scores, in f32 or f64."""

    def attend(q: Any, k: Any, v: Any, scale: float) -> Any:
        wide = torch.promote_types(q.dtype, torch.float32)
        keys, values = (x.to(wide).repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = q.to(wide) @ keys.mT * scale
        position = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
        scores = scores if score_mod is None else score_mod(scores, *position).to(wide)
        if mask_mod is not None:
            scores = scores.masked_fill(~mask_mod(*position), -math.inf)
        is_empty = (scores == -math.inf).all(-1, keepdim=True)
        weights = scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0)
        return (weights @ values).to(q.dtype)

    return attend


relative_mod = relative()
documents_mod = documents()
both = eager(relative_mod, documents_mod)
