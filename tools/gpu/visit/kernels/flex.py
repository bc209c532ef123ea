"""FlexAttention. Masks and biases go in as tensors, so that only a new shape compiles."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention


def flex_with(attention: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def flex(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        bias: Tensor | None,
        causal: bool,
        window_left: int | None,
    ) -> Tensor:
        shape = (*q.shape[:3], k.shape[2])
        queries, keys = (torch.arange(length, device=q.device) for length in shape[2:])
        behind = queries[:, None] - keys
        visible = q.new_ones(shape, dtype=torch.bool)
        visible &= True if mask is None else mask
        visible &= behind >= 0 if causal else True
        visible &= True if window_left is None else behind <= window_left
        added = q.new_zeros(shape).add_(0 if bias is None else bias)
        return attention(
            *(x.clone(memory_format=torch.contiguous_format) for x in (q, k, v)),
            score_mod=lambda score, b, h, i, j: score + added[b, h, i, j],
            block_mask=create_block_mask(lambda b, h, i, j: visible[b, h, i, j], *shape, q.device),
            enable_gqa=True,
        )

    return flex


# With fullgraph, too many shapes raise an error, and do not quietly run unfused.
compiled = flex_with(torch.compile(flex_attention, dynamic=False, fullgraph=True))
