"""PyTorch's FlexAttention, unfused and compiled for the CPU."""

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

pytestmark = pytest.mark.peer
# One shape, so one compilation for each type. Both lengths end inside a block of 128.
SHAPE = {"B": 2, "Hq": 4, "Hkv": 2, "Lq": 200, "Lk": 331, "D": 32, "Dv": 32}


def flex_with(attention):
    def flex(q, k, v, mask, bias, causal, window_left):
        shape = (*q.shape[:3], k.shape[2])
        behind = torch.arange(shape[2])[:, None] - torch.arange(shape[3])
        visible = torch.ones(shape, dtype=torch.bool)
        visible &= True if mask is None else mask
        visible &= behind >= 0 if causal else True
        visible &= True if window_left is None else behind <= window_left
        added = torch.zeros(shape, dtype=q.dtype).add_(0 if bias is None else bias)
        return attention(
            *(x.contiguous() for x in (q, k, v)),
            score_mod=lambda score, b, h, i, j: score + added[b, h, i, j],
            block_mask=create_block_mask(lambda b, h, i, j: visible[b, h, i, j], *shape, "cpu"),
            enable_gqa=True,
        )

    return flex


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
@pytest.mark.parametrize("form", ["unfused", "compiled"])
def test_it_passes(gate, form, dtype):
    torch.compiler.reset()
    attention = flex_attention if form == "unfused" else torch.compile(flex_attention)
    assert gate(flex_with(attention), dtype=dtype, dims=SHAPE, cases=48).passed
