"""Works out the answers in testdata/vectors and testdata/gradient_vectors again, without attncheck.

A file keeps its inputs, and its `origin` metadata chooses the code. Needs torch and safetensors,
and onnx for the vectors that came from it. Exits 1 if --compare finds a difference.
"""

import argparse
import importlib.metadata
import json
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import outside_cores
import outside_layers
import outside_libraries
import torch
from outside_cores import Outputs
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

TESTDATA = Path(__file__).parents[2] / "testdata"
# Of a tensor's largest value. The order of f64 sums moves most answers by 1e-15, but the gradient
# of a scalar weight, whose terms cancel, by up to 1e-12.
TOLERANCE = 1e-11
# Such answers are evidence only because other people wrote the code, so they are never replaced.
FROM_A_SOURCE_MODULE = (
    "its answers come from the published PyTorch module that the variant describes, which is not "
    "in this repository. --compare checks them against independent code"
)
OTHER_DATA = {
    "activations": "inputs without answers, from a model's layer and prompt that were not recorded",
    "expressions": "the fuzzer's starting texts, without answers",
    "format-1": "files of the first release, which later ones must open as they are",
    "inputs": "one case in the forms that users save, some of them broken on purpose",
    "regressions": "counterexamples that attncheck wrote, so their answers are not from outside",
}


@dataclass
class Source:
    name: str  # how the origin of its vectors starts
    library: str
    compute: Callable[..., Outputs]


LIBRARIES = [
    Source("scaled_dot_product_attention", "torch", outside_libraries.sdpa),
    Source("index_copy", "torch", outside_libraries.index_copy),
    Source("the reference LinearAttention", "onnx", outside_libraries.onnx_linear_attention),
]


class Vector:
    def __init__(self, path: Path) -> None:
        self.path = path
        with safe_open(path, "pt") as file:
            self.metadata: dict[str, str] = file.metadata() or {}
        if not {"attncheck", "origin"} <= self.metadata.keys():
            raise ValueError(f"{path} is no outside vector: it lacks a case or an origin")
        self.entry = json.loads(self.metadata["attncheck"])
        self.tensors = load_file(path)
        self.is_kept = self.metadata["origin"].startswith("the source module")

    def source(self) -> Source:
        for source in LIBRARIES:
            if source.name in self.metadata["origin"]:
                return source
        variant = self.entry["variant"]
        compute = getattr(outside_layers, variant, None) or getattr(outside_cores, variant)
        return Source("an independent implementation of docs/variants.md", "torch", compute)

    def fresh_answers(self) -> Outputs:
        """Under the names that the file has."""
        inputs = {
            name: x.double() if x.is_floating_point() else x
            for name, x in self.tensors.items()
            if not name.startswith("expected.")
        }
        grad_out = inputs.pop("grad_out", None)
        varied = [name for name in inputs if f"expected.grad.{name}" in self.tensors]
        for name in varied:
            inputs[name].requires_grad_()

        arguments = {name: x for name, x in inputs.items() if "." not in name}
        weights = {name: x for name, x in inputs.items() if "." in name}
        params = self.entry["params"] | ({"weights": weights} if weights else {})
        outputs = self.source().compute(**arguments, **params)
        if varied:
            gradients = torch.autograd.grad(outputs["out"], [inputs[n] for n in varied], grad_out)
            outputs |= {f"grad.{name}": x for name, x in zip(varied, gradients, strict=True)}
        return {
            name: outputs[name.removeprefix("expected.")].detach().contiguous()
            for name in self.tensors
            if name.startswith("expected.")
        }

    def rewrite(self) -> None:
        source = self.source()
        version = importlib.metadata.version(source.library)
        origin = f"{source.name}, by tools/vectors, float64, {source.library} {version}"
        draft = self.path.with_suffix(".new")
        save_file(self.tensors | self.fresh_answers(), draft, self.metadata | {"origin": origin})
        draft.replace(self.path)


def distance(fresh: Tensor, stored: Tensor) -> float:
    """The largest difference, over the largest stored value. NaN and infinities must match."""
    finite = stored.isfinite()
    if fresh.shape != stored.shape or not fresh[finite].isfinite().all():
        return math.inf
    if not torch.allclose(fresh[~finite], stored[~finite], equal_nan=True):
        return math.inf
    if torch.equal(fresh[finite], stored[finite]):
        return 0
    return float((fresh - stored)[finite].abs().max() / stored[finite].abs().max())


def compare(vector: Vector) -> bool:
    distances = {n: distance(x, vector.tensors[n]) for n, x in vector.fresh_answers().items()}
    worst = max(distances, key=distances.__getitem__)
    agrees = distances[worst] <= TOLERANCE
    verdict = "agrees" if agrees else "DIFFERS"
    print(f"{verdict:8} {vector.path.name}: {worst} by {distances[worst]:.1e}")
    return agrees


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--compare", action="store_true", help="compare, and write nothing")
    mode.add_argument("--list", action="store_true", help="say what is never rewritten, and why")
    parser.add_argument("files", nargs="*", type=Path, help="the default is all vectors")
    options = parser.parse_args(arguments)
    try:
        vectors = [Vector(path) for path in options.files or sorted(TESTDATA.glob("*vectors/*"))]
    except (OSError, ValueError) as error:
        parser.error(str(error))

    if options.compare:
        agreeing = sum(map(compare, vectors))
        print(f"{agreeing} of {len(vectors)} agree")
        return 0 if agreeing == len(vectors) else 1
    for vector in vectors:
        if vector.is_kept:
            print(f"kept     {vector.path.name}: {FROM_A_SOURCE_MODULE}")
        elif not options.list:
            vector.rewrite()
            print(f"written  {vector.path.name}")
    if options.list:
        for folder, reason in OTHER_DATA.items():
            print(f"kept     {folder}/: {reason}")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
