"""A program that follows `causal`, always aligns to the bottom right, and ignores `scale`."""

import json
import sys

import numpy as np
from kernels import attend
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

SKIP = 77


def main(case_file: str, result_file: str) -> int:
    with safe_open(case_file, "numpy") as case:
        params = json.loads(case.metadata()["attncheck"])["params"]
    inputs = load_file(case_file)
    has_window = params["window_left"] is not None or params["window_right"] is not None
    if inputs.keys() != {"q", "k", "v"} or has_window or params["softcap"] > 0:
        return SKIP
    out, _ = attend(*(inputs[name] for name in "qkv"), causal=params["causal"], from_end=True)
    save_file({"out": np.ascontiguousarray(out)}, result_file)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
