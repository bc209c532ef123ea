#!/usr/bin/env python3
"""Checks that each C++ file compiles by itself, without the others of its folder's unit.

Usage: tools/compile_alone.py BUILD_FOLDER [PATH_PREFIX ...]

It only parses. A file gets precompiled headers only if it includes all of them anyway, so they
hide no missing include.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
INCLUDE = re.compile(r'^#include [<"](.+?)[>"]', re.MULTILINE)
# Warnings and optimization are the real build's business.
KEPT_FLAGS = re.compile(r"(?<= )(?:-isystem \S+|-[ID]\S+|-std=\S+|-fopenmp)")

# Each takes about 3 s to compile and saves a file about 1 s. The first that fits is used.
PRECOMPILED = [
    ("core/problem.h", "gtest/gtest.h"),
    ("core/problem.h", "nlohmann/json.hpp"),
    ("core/problem.h", "Eigen/Core"),
    ("properties/variants/suite.h",),
    ("properties/checks/trial.h",),
    ("core/problem.h", "cmath"),
    ("core/problem.h",),
    ("core/tensor.h",),
]


@cache
def includes_of(path: Path) -> frozenset[str]:
    """The headers that a file names, and those that the project's headers among them name."""
    found = set(INCLUDE.findall(path.read_text()))
    for name in list(found):
        if (ROOT / name).is_file():
            found |= includes_of(ROOT / name)
    return frozenset(found)


def read_build(build: Path) -> tuple[list[str], list[Path]]:
    """One command that suits every united source, as precompiled headers need, and the sources."""
    entries = json.loads((build / "compile_commands.json").read_text())
    units = [entry for entry in entries if entry["file"].endswith(".cxx")]
    if not units:
        sys.exit(f"{build} has no united sources: configure it with -DATTNCHECK_UNITY=ON")
    flags = dict.fromkeys(flag for unit in units for flag in KEPT_FLAGS.findall(unit["command"]))
    command = [shlex.split(units[0]["command"])[0], "-w", *shlex.split(" ".join(flags))]
    names = {name for unit in units for name in INCLUDE.findall(Path(unit["file"]).read_text())}
    sources = [Path(name).resolve() for name in sorted(names)]
    return command, [path for path in sources if not path.is_relative_to(build.resolve())]


def precompiled_for(source: Path) -> tuple[str, ...]:
    return next((names for names in PRECOMPILED if includes_of(source).issuperset(names)), ())


def precompile(command: list[str], names: tuple[str, ...], header: Path) -> list[str]:
    """Returns the command that uses them."""
    header.write_text("".join(f"#include <{name}>\n" for name in names))
    subprocess.run([*command, "-x", "c++-header", header, "-o", f"{header}.gch"], check=True)
    return [*command, "-include", str(header)]


def compiles(command: list[str], source: Path) -> bool:
    result = subprocess.run(
        [*command, "-fsyntax-only", source], capture_output=True, text=True, check=False
    )
    sys.stderr.write(result.stderr)
    return result.returncode == 0


def main(build: Path, prefixes: list[str]) -> int:
    command, sources = read_build(build)
    wanted = tuple(str(ROOT / prefix) for prefix in prefixes or [""])
    sources = [source for source in sources if str(source).startswith(wanted)]
    if not sources:
        sys.exit(f"no united source starts with {' or '.join(wanted)}")
    cores = len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(cores) as pool:
        commands = {
            names: pool.submit(precompile, command, names, Path(folder, f"{number}.h"))
            for number, names in enumerate({precompiled_for(source) for source in sources})
        }
        results = pool.map(
            lambda source: compiles(commands[precompiled_for(source)].result(), source), sources
        )
        failed = [source for source, passed in zip(sources, results, strict=True) if not passed]
    for source in failed:
        print(f"does not compile by itself: {source.relative_to(ROOT)}", file=sys.stderr)
    print(f"{len(sources) - len(failed)} of {len(sources)} files compile by themselves")
    return 1 if failed else 0


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
