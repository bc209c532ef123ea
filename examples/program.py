"""Linear attention as a program. Any language that reads safetensors files can do the same.

attncheck check --impl "exec:python3 program.py" --variant linear --dtype f32 \\
  --param feature_map=elu1 --param normalize=epsilon --param causal=true
"""

import json
import sys

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

SKIP = 77


def main(case_file: str, result_file: str) -> int:
    with safe_open(case_file, "numpy") as case:
        params = json.loads(case.metadata()["attncheck"])["params"]
    inputs = load_file(case_file)
    # A program declares nothing, so it has to turn down what it cannot do.
    if inputs.keys() != {"q", "k", "v"}:
        print("it takes no initial state")
        return SKIP

    a, b = (inputs[name] + np.float32(params["offset"]) for name in "qk")
    a, b = (np.where(x > 0, x + 1, np.exp(np.minimum(x, 0))) for x in (a, b))
    weights = np.tril(params["scale"] * a @ b.swapaxes(-1, -2))
    out = weights @ inputs["v"] / (weights.sum(-1, keepdims=True) + params["epsilon"])
    # The NumPy writer of safetensors scrambles an array that is not contiguous.
    save_file({"out": np.ascontiguousarray(out)}, result_file)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
