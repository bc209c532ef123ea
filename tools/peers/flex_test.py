"""PyTorch's FlexAttention, unfused and compiled for the CPU."""

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention
from visit.kernels.flex import flex_with

pytestmark = pytest.mark.peer
# One shape, so one compilation for each type. Both lengths end inside a block of 128.
SHAPE = {"B": 2, "Hq": 4, "Hkv": 2, "Lq": 200, "Lk": 331, "D": 32, "Dv": 32}


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
@pytest.mark.parametrize("form", ["unfused", "compiled"])
def test_it_passes(gate, form, dtype):
    torch.compiler.reset()
    attention = flex_attention if form == "unfused" else torch.compile(flex_attention)
    assert gate(flex_with(attention), dtype=dtype, dims=SHAPE, cases=48).passed
