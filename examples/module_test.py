"""An nn.Module. Each case brings its own sizes and weights, under their state_dict names."""

import attncheck
from torch import nn


class SwiGLU(nn.Module):
    def __init__(self, channels, hidden):
        super().__init__()
        self.gate_proj = nn.Linear(channels, hidden, bias=False)
        self.up_proj = nn.Linear(channels, hidden, bias=False)
        self.down_proj = nn.Linear(hidden, channels, bias=False)

    def forward(self, x):
        return self.down_proj(nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))


def swiglu(x, weights):
    module = SwiGLU(*weights["down_proj.weight"].shape).to(x)
    module.load_state_dict(weights)
    return module(x)


def test_swiglu():
    # A module that runs step by step rounds every intermediate tensor, which is `eager`.
    report = attncheck.check(swiglu, variant="swiglu", dtype=["f32", "bf16"], precision="eager")
    assert report.passed, report
