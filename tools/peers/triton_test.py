"""Triton kernels of flash-linear-attention, under Triton's interpreter."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.peer
ADAPTERS = Path(__file__).parents[2] / "examples" / "flash_linear_attention.py"


class LoopIndex(int):
    """Compiled, a loop's index is a tensor. The interpreter leaves it an int."""

    def to(self, _dtype):
        return self


def prepare_interpreter():
    from triton.runtime.autotuner import Autotuner

    # Timing a kernel's configurations takes a GPU.
    Autotuner.prune_configs = lambda self, _arguments: self.configs[:1]
    Autotuner._bench = lambda *_, **__: [0, 0, 0]

    from fla.ops.common import chunk_delta_h, chunk_h

    chunk_h.range = chunk_delta_h.range = lambda *bounds: map(LoopIndex, range(*bounds))


def check_parallel_attn(**options):
    import attncheck
    from fla.ops.attn import parallel_attn

    def attention(q, k, v, sinks, scale, window_left):
        window = None if window_left is None else window_left + 1
        return parallel_attn(q, k, v, scale=scale, window_size=window, sink_bias=sinks)

    dims = {"Lq": "Lk", "Lk": "1..300", "B": "1..2"}
    return attncheck.check(
        attention, variant="softmax", params={"causal": True}, dims=dims, layout="bshd", **options
    )


def check_parallel_attn_backward(**options):
    return check_parallel_attn(gradients=True, property="gradients", **options)


def check_gated_delta_backward(**options):
    check = runpy.run_path(str(ADAPTERS))["check_gated_delta"]
    return check(gradients=True, property="gradients", **options)


@pytest.mark.parametrize(
    ("kernel", "cases", "dtypes"),
    [
        ("parallel_attn", 48, "f32 f16"),
        ("parallel_attn_backward", 20, "f32 f16"),
        ("linear", 20, "f32 f16"),
        ("gated_delta", 40, "f16"),
        ("gated_delta_backward", 120, "f16"),
    ],
)
def test_it_passes(kernel, cases, dtypes):
    # Triton reads the variable on import, and PyTorch may have imported it here already.
    command = [sys.executable, "-W", "ignore", __file__, kernel, str(cases), *dtypes.split()]
    subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


if __name__ == "__main__":
    prepare_interpreter()
    check = (runpy.run_path(str(ADAPTERS)) | globals())[f"check_{sys.argv[1]}"]
    print(report := check(cases=int(sys.argv[2]), dtype=sys.argv[3:]))
    sys.exit(0 if report.passed else 1)
