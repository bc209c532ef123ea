"""python -m attncheck flashinfer-bench: a definition's `run` judges a solution on its workloads."""

from __future__ import annotations

import argparse
import contextlib
import linecache
import sys
import tempfile
from pathlib import Path
from typing import Any

from attncheck._benchmarks.flashinfer_files import Operation, read_definition, read_workloads
from attncheck._benchmarks.flashinfer_solution import load_solution, unpack_solution
from attncheck._benchmarks.judging import Benchmark, benchmark_parser, judge, open_gate
from attncheck._kernel import describe_exception
from attncheck._own.command import publish
from attncheck._own.definition import Definition
from attncheck._own.drawing import Source
from attncheck._report import Report


def main(arguments: list[str]) -> int:
    parser = benchmark_parser("flashinfer-bench", "Judge a solution of FlashInfer-Bench.")
    add = parser.add_argument
    add("definition", type=Path, metavar="DEFINITION", help="its JSON file")
    add("workloads", type=Path, metavar="WORKLOADS", help="a JSONL file of workloads or traces")
    add("solution", type=Path, metavar="SOLUTION", help="its JSON file, or Python that has run")
    add("--workload", action="append", default=[], metavar="UUID", help="or its start; only these")
    add("--root", type=Path, metavar="FOLDER", help="of the data set; default: above WORKLOADS")
    asked = parser.parse_args(arguments)
    return publish(lambda: _judge(asked, ["flashinfer-bench", *arguments]))


def _judge(asked: argparse.Namespace, typed: list[str]) -> Report:
    operation = read_definition(asked.definition)
    workloads = read_workloads(asked.workloads, operation, asked.root, asked.workload)
    inputs = [asked.definition, asked.workloads, asked.solution]
    inputs += [path for workload in workloads for path, _ in workload.stored.values()]
    gate = open_gate(typed, asked, operation.name, "fused", inputs)
    if not asked.replay:
        gate.notes.append(f"workloads: {', '.join(workload.label for workload in workloads)}")
    sources = [Source(workload.drawer(asked.device), workload.label) for workload in workloads]
    with tempfile.TemporaryDirectory(prefix="attncheck-") as folder:
        solution = unpack_solution(asked.solution, operation, Path(folder))
        benchmark = Benchmark(_definition_of(operation), sources, load_solution, [vars(solution)])
        return judge(gate, benchmark, asked)


def _definition_of(operation: Operation) -> Definition:
    file = f"{operation.name}.reference"
    # So that an error shows its line.
    linecache.cache[file] = (0, None, operation.reference.splitlines(keepends=True), file)
    names: dict[str, Any] = {"__name__": "flashinfer_reference"}
    try:
        with contextlib.redirect_stdout(sys.stderr):
            exec(compile(operation.reference, file, "exec", dont_inherit=True), names)
    except (Exception, SystemExit) as error:
        raise ValueError(f"the reference did not load: {describe_exception(error)[1]}") from None
    if not callable(run := names.get("run")):
        raise ValueError("the reference defines no function 'run'")
    return Definition(
        lambda inputs: run(*inputs.values()),
        output_types={name: spec.dtype for name, spec in operation.outputs.items()},
        judges_writes=False,
        loose_types=False,
    )
