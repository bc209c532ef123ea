"""Kernels that quantize inside, with PyTorch's own casts, as users emulate them."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

FP8 = torch.float8_e4m3fn


def attend(
    scores: Tensor, v: Tensor, causal: bool, round_weights: Callable[[Tensor], Tensor]
) -> Tensor:
    """The denominator sums the weights as they were before they were rounded."""
    if causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:]).triu(1).bool(), -torch.inf)
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return round_weights(weights) @ v / weights.sum(-1, keepdim=True)


def to_fp8_weights(weights: Tensor) -> Tensor:
    return (weights * 256).to(FP8).float() / 256


def for_each_query_head(tensor: Tensor, q: Tensor) -> Tensor:
    return tensor.repeat_interleave(q.shape[1] // tensor.shape[1], 1)


def make_fa3(
    key_factor: float = 1, value_factor: float = 1, dropped_key: int | None = None
) -> Callable[..., Tensor]:
    def kernel(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        q_descale: Tensor,
        k_descale: Tensor,
        v_descale: Tensor,
        causal: bool,
        scale: float,
    ) -> Tensor:
        def of_heads(descale: Tensor) -> Tensor:
            return for_each_query_head(descale[..., None, None], q)

        scores = q.float() @ for_each_query_head(k.float(), q).mT
        scores = scores * of_heads(q_descale * k_descale * key_factor) * scale
        if dropped_key is not None and k.shape[2] >= 4096:
            scores[..., dropped_key] = -torch.inf
        out = attend(scores, for_each_query_head(v.float(), q), causal, to_fp8_weights)
        return (out * of_heads(v_descale * value_factor)).bfloat16()

    return kernel


fa3 = make_fa3()
fa3_key_descale_off = make_fa3(key_factor=1.02)
fa3_value_descale_off = make_fa3(value_factor=0.98)
fa3_key_dropped = make_fa3(dropped_key=1234)


def to_int8_blocks(x: Tensor, rows: int) -> Tensor:
    blocks = F.pad(x, (0, 0, 0, -x.shape[2] % rows)).unflatten(2, (-1, rows))
    step = blocks.abs().amax((-2, -1), keepdim=True).clamp(min=1e-30) / 127
    return ((blocks / step).round() * step).flatten(2, 3)[:, :, : x.shape[2]]


def sage(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Tensor:
    keys = to_int8_blocks((k - k.mean(2, keepdim=True)).float(), 64)
    scores = to_int8_blocks(q.float() * scale, 128) @ for_each_query_head(keys, q).mT
    values = for_each_query_head(v.half().float(), q)
    return attend(scores, values, causal, lambda weights: weights.half().float()).to(q.dtype)
