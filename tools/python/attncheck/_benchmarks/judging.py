"""From a benchmark's files to a report."""

from __future__ import annotations

import argparse
import contextlib
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from attncheck._options import ViewOptions, to_words
from attncheck._own import case as files
from attncheck._own.calls import Entry
from attncheck._own.command import make_parser
from attncheck._own.definition import Definition
from attncheck._own.drawing import MOST_DRAWS, Drawing, Source
from attncheck._own.examination import PROPERTIES
from attncheck._own.gate import Gate
from attncheck._own.isolation import IsolatedKernel
from attncheck._own.settings import Settings, usable_device
from attncheck._report import Report

_OPTIONS = [
    *("precision", "timeout", "threads", "seed", "cases", "require", "failures"),
    *ViewOptions.__annotations__,
]
# A benchmark passes dense tensors, and takes no gradients.
_PROPERTIES = [name for name in PROPERTIES if name not in ("strides", "gradients")]


@dataclass
class Benchmark:
    definition: Definition
    sources: list[Source]
    # In the solution's own process, `load(*arguments)` makes a function of it.
    load: Callable[..., Entry]
    arguments: list[Any]


def benchmark_parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = make_parser(command, f"{description} This runs the files' code, and is no sandbox.")
    add = parser.add_argument
    add("--untrusted", action="store_true", help="is always on")
    add("--seed", metavar="N", help="repeats a run; the default is a fresh one")
    add("--cases", metavar="N", help="for each workload")
    add("--require", action="append", choices=["determinism"])
    add("--failures", metavar="FOLDER", help="for counterexamples; default failures")
    add("--replay", type=Path, metavar="FILE", help="judge only this counterexample")
    parser.set_defaults(device="cuda" if torch.cuda.is_available() else "cpu")
    return parser


def open_gate(
    typed: list[str], asked: argparse.Namespace, name: str, contract: str, inputs: list[Path]
) -> Gate:
    """`typed` is the command line, from the command on. No report may overwrite the `inputs`."""
    words = to_words({option: getattr(asked, option) for option in _OPTIONS}, _OPTIONS)
    words |= {
        "untrusted": ["True"],
        "input": [str(path) for path in (*inputs, asked.replay) if path],
    }

    def replay_line(file: str, seed: int) -> str:
        seeded = [] if asked.seed else ["--seed", str(seed)]
        # A replay must not overwrite the report of the run.
        views = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        for view in ViewOptions.__annotations__:
            views.add_argument(f"--{view}")
        kept = views.parse_known_args(typed)[1]
        return shlex.join(["python", "-m", "attncheck", *kept, *seeded, "--replay", file])

    settings = Settings(
        command="replay" if asked.replay else "check",
        arguments=typed,
        words=words,
        variant=name,
        implementation=str(asked.solution),
        default_contract=contract,
        replay_line=replay_line,
        device=str(usable_device(asked.device)),
        properties=_PROPERTIES,
    )
    return Gate(settings)


def judge(gate: Gate, benchmark: Benchmark, asked: argparse.Namespace) -> Report:
    with (
        gate.settings.threads_limited(),
        # What the reference prints stays out of the report.
        contextlib.redirect_stdout(sys.stderr),
        IsolatedKernel(benchmark.load, benchmark.arguments, untrusted=True) as kernel,
    ):
        if asked.replay:
            example = files.load(asked.replay, torch.device(asked.device))
            gate.replay(kernel, example, benchmark.definition)
        else:
            # Many workloads vary the cases as many draws of one would.
            draws = max(1, MOST_DRAWS // len(benchmark.sources))
            drawing = Drawing(benchmark.definition, gate.seed, gate.cases, False, draws)
            gate.run(kernel, drawing, benchmark.sources)
    return gate.finish()
