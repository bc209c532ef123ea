"""FlexAttention compiled for the CPU, against its own score_mod and mask_mod."""

import runpy
from pathlib import Path

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

pytestmark = pytest.mark.peer
USUAL = runpy.run_path(str(Path(__file__).parents[2] / "properties/variants/testing/mods.py"))[
    "USUAL"
]
# One shape, so one compilation for each function. Both lengths end inside a block of 128.
SHAPE = {"B": 2, "Hq": 4, "Hkv": 2, "Lq": 200, "Lk": 331, "D": 32, "Dv": 32}
# The others call the kernel with further shapes or strides.
PROPERTIES = ["agreement", "weights-sum", "linearity", "independence"]


def compiled_with(score_mod=None, mask_mod=None):
    torch.compiler.reset()
    attention = torch.compile(flex_attention, dynamic=False)
    sizes = [SHAPE[dim] for dim in ("B", "Hq", "Lq", "Lk")]
    blocks = mask_mod and create_block_mask(mask_mod, *sizes, "cpu")

    def flex(q, k, v):
        return attention(q, k, v, score_mod, blocks, enable_gqa=True)

    return flex


@pytest.mark.parametrize(("off", "verdict"), [(0, "pass"), (1, "fail")])
@pytest.mark.parametrize("name", USUAL)
def test_it_passes_and_an_off_by_one_fails(gate, name, off, verdict):
    keyword, make = USUAL[name]
    options = {"dtype": "bf16", "dims": SHAPE, "cases": 24, "property": PROPERTIES, "timeout": 600}
    report = gate(compiled_with(**{keyword: make(off)}), **options, **{keyword: make()})
    assert report.verdict == verdict
    assert "the kernel failed" not in str(report)
