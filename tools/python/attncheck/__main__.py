"""The command line, with this interpreter serving for py: kernels and .pt files."""

import importlib
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple, NoReturn

from attncheck._own.header import read_record
from attncheck._program import environment, find_program

NO_VERDICT = 2


class Command(NamedTuple):
    """A command that runs in Python."""

    module: str  # has `main(arguments: list[str]) -> int`, which returns the exit status
    summary: str


COMMANDS: dict[str, Command] = {
    "kernelbench": Command("attncheck._benchmarks.kernelbench", "Judge a KernelBench solution"),
    "flashinfer-bench": Command(
        "attncheck._benchmarks.flashinfer", "Judge a FlashInfer-Bench solution"
    ),
    "trace": Command("attncheck._trace_command", "Print a score_mod and a mask_mod as options"),
    "watch": Command("attncheck._watch_command", "Judge every attention call of a model"),
}


def main() -> NoReturn:
    arguments = sys.argv[1:]
    try:
        program = find_program()
        if arguments and arguments[0] in COMMANDS:
            sys.exit(importlib.import_module(COMMANDS[arguments[0]].module).main(arguments[1:]))
        if arguments[:1] == ["replay"] and any(read_record(Path(word)) for word in arguments[1:]):
            sys.exit(importlib.import_module("attncheck._own.command").main(arguments[1:]))
    except (ImportError, OSError, ValueError) as error:
        print(f"attncheck: {error}", file=sys.stderr)
        sys.exit(NO_VERDICT)
    if COMMANDS and arguments in (["--help"], ["-h"]):
        _help(program)
    os.execve(program, [program, *arguments], environment())


def _help(program: str) -> NoReturn:
    status = subprocess.run([program, "--help"], check=False).returncode
    print("\nCommands of the Python package:")
    for name, command in COMMANDS.items():
        print(f"  {name:<28}{command.summary}")
    sys.exit(status)


if __name__ == "__main__":
    main()
