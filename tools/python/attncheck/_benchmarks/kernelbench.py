"""python -m attncheck kernelbench: a problem's `Model` is the definition of its solution."""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import inspect
import sys
from pathlib import Path
from typing import Any

import torch

from attncheck._arrays import LONG_NAMES
from attncheck._benchmarks.judging import Benchmark, benchmark_parser, judge, open_gate
from attncheck._benchmarks.kernelbench_problem import Problem, Setup, run_module
from attncheck._benchmarks.kernelbench_sizes import require_fit
from attncheck._own.calls import Entry
from attncheck._own.command import publish
from attncheck._own.definition import Definition
from attncheck._own.drawing import Source
from attncheck._own.isolation import NotLoaded
from attncheck._own.probes import Inputs
from attncheck._report import Report

_TYPES = {short: LONG_NAMES[short] for short in ("f32", "f16", "bf16")}
# As KernelBench spells them.
_TYPES |= {"fp32": "float32", "fp16": "float16"}


def main(arguments: list[str]) -> int:
    parser = benchmark_parser("kernelbench", "Judge the solution of a KernelBench problem.")
    add = parser.add_argument
    add("problem", type=Path, metavar="PROBLEM", help="has Model, get_inputs and get_init_inputs")
    add("solution", type=Path, metavar="SOLUTION", help="has ModelNew")
    add("--dtype", choices=_TYPES, help="of inputs and weights; default: the problem's own")
    add(
        "--dim",
        action="append",
        default=[],
        type=_size,
        metavar="NAME=N",
        help="replaces a size of the problem, as in batch_size=2",
    )
    asked = parser.parse_args(arguments)
    return publish(lambda: _judge(asked, ["kernelbench", *arguments]))


def _size(text: str) -> tuple[str, int]:
    name, _, number = text.partition("=")
    if not name.isidentifier() or not number.isdecimal() or int(number) < 1:
        raise argparse.ArgumentTypeError(f"expected a size such as batch_size=2, found '{text}'")
    return name, int(number)


def _judge(asked: argparse.Namespace, typed: list[str]) -> Report:
    for path in (asked.problem, asked.solution):
        if not path.is_file():
            raise ValueError(f"there is no file {path}")
    # The problem's own model runs step by step, so in 16 bits a solution may too.
    gate = open_gate(typed, asked, asked.problem.stem, "eager", [asked.problem, asked.solution])
    setup = Setup(
        problem=str(asked.problem.absolute()),
        sizes=dict(asked.dim),
        dtype=_TYPES.get(asked.dtype),
        device=asked.device,
        # The solution's process needs it, and should not learn the inputs' seed from it.
        weights_seed=int(hashlib.sha256(str(gate.seed).encode()).hexdigest()[:8], 16),
    )
    with contextlib.redirect_stdout(sys.stderr):
        problem = Problem(setup)
        require_fit(problem)
        model = problem.build(problem.model_class)
    if setup.sizes:
        sizes = ", ".join(f"{name}={size}" for name, size in setup.sizes.items())
        gate.notes.append(f"judged with {sizes}, in place of the problem's own sizes")

    def draw(_seed: int) -> Inputs:
        return _by_name(problem.draw_inputs(), model)

    definition = Definition(lambda inputs: model(*inputs.values()), judges_writes=False)
    arguments = [str(asked.solution.absolute()), vars(setup)]
    return judge(gate, Benchmark(definition, [Source(draw)], load_solution, arguments), asked)


def _by_name(values: list[Any], model: Any) -> Inputs:
    """As the model's own signature names them."""
    parameters = inspect.signature(model.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names += [f"input{position}" for position in range(len(names), len(values))]
    return dict(zip(names, values, strict=False))


def load_solution(file: str, setup: dict[str, Any]) -> Entry:
    """In the solution's own process."""
    problem = Problem(Setup(**setup))
    # KernelBench runs both files in one namespace, so a solution may use the problem's names.
    inherited = {name: value for name, value in problem.names.items() if not name.startswith("__")}
    names = run_module(Path(file), "kernelbench_solution", problem.setup.sizes, inherited)
    if "ModelNew" not in names:
        raise NotLoaded("it defines no ModelNew")
    model: torch.nn.Module = problem.build(names["ModelNew"])
    return Entry(lambda inputs, _outputs: model(*inputs.values()))
