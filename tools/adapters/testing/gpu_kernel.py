"""RMS normalization that fails as on a GPU, or takes its time, as FAULT says wherever C is odd."""

import ctypes
import functools
import os
import subprocess
import time
from typing import Any

import numpy as np

# Longer than the tests' time-out, and shorter than five of them.
SLOW_SECONDS = 1.5
ILLEGAL_ACCESS = "CUDA error: an illegal memory access was encountered"
IMITATED_TRITON = """
def compile(): time.sleep(SLOW_SECONDS)
def synchronize(): time.sleep(1e6)
def _bench(): synchronize()
"""

_is_broken = False


@functools.cache
def stand_in(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(name)


def launch(shared_bytes: int = 0) -> None:
    stand_in("libcudart.so.13").stand_in_admit(1, 1, 1, ctypes.c_size_t(shared_bytes))


def call_in(module: str, function: str) -> None:
    names: dict[str, Any] = {"__name__": module, "time": time, "SLOW_SECONDS": SLOW_SECONDS}
    exec(IMITATED_TRITON, names)
    names[function]()


@functools.cache
def prepare(fault: str, _width: int) -> None:
    """Once for each shape."""
    match fault:
        case "child":
            subprocess.run([os.environ["CHILD"]], check=True)
        case "triton":
            call_in("triton.compiler.compiler", "compile")
        case "autotuner hangs":
            call_in("triton.runtime.autotuner", "_bench")
        case "every shape is slow":
            time.sleep(SLOW_SECONDS)
        case "busy" | "spin":
            end = time.monotonic() + (SLOW_SECONDS if fault == "busy" else 1e6)
            while time.monotonic() < end:
                pass


def rmsnorm(x: Any, weight: Any) -> Any:
    global _is_broken
    fault = os.environ["FAULT"]
    if fault == "traps on NaN":
        fault = "raises illegal access" if np.isnan(x).any() else "none"
    elif len(weight) % 2 == 0 and fault != "every shape is slow":
        fault = "none"
    _is_broken |= fault == "raises illegal access"
    if _is_broken:
        raise RuntimeError(ILLEGAL_ACCESS)
    prepare(fault, len(weight))
    match fault:
        case "raises out of resources":
            raise RuntimeError("out of resource: shared memory, Required: 9, Hardware limit: 8")
        case "shared memory":
            launch(1 << 20)
            return np.empty_like(x)
        case "trap":
            launch()
            stand_in("libcuda.so.1").stand_in_break_context()
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight
