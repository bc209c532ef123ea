"""Follows a page of the manual as a reader would, block by block, in the current folder."""

import contextlib
import io
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import attncheck
from manual_pages import Block

# What a gate is cut to where the page shows none of its output. It has to give a verdict.
FEW_CASES = 3
PYTEST = re.compile(r"^(python -m )?pytest\b", re.MULTILINE)


class Reader:
    def __init__(self, checkout: Path) -> None:
        self._checkout = checkout
        self._names: dict[str, Any] = {"__name__": "manual"}

    def follow(self, block: Block) -> None:
        if "file" in block.marks:
            Path(block.marks["file"]).write_text(block.text)
        if "excerpt" in block.marks:
            source = (self._checkout / block.marks["excerpt"]).read_text()
            assert_shown(block.text.splitlines(), source, block.place)
        if "edit" in block.marks:
            _apply(block, Path(block.marks["edit"]))
        if block.is_code and block.language == "python":
            self._run_python(block)
        elif block.is_code:
            *earlier, (last, shown) = commands_in(block)
            for command, its_output in earlier:
                self._run_shell(block, command, its_output, 0)
            self._run_shell(block, last, shown, int(block.marks.get("exit", 0)))

    def _run_shell(self, block: Block, command: str, shown: list[str], status: int) -> None:
        # The package is not installed here, so pytest would not find its plugin.
        command = re.sub(PYTEST, r"\g<0> -p attncheck.pytest_plugin", command)
        if not shown:
            command = _shortened(command)
        result = subprocess.run(
            ["bash", "-e", "-o", "pipefail", "-c", command],
            cwd=self._checkout if "checkout" in block.marks else None,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        complaint = f"{block.place}: {command}\nexited with {result.returncode}\n{result.stdout}"
        assert result.returncode == status, complaint
        assert_shown(shown, result.stdout, block.place)

    def _run_python(self, block: Block) -> None:
        printed = io.StringIO()
        gates = contextlib.nullcontext() if block.shown else _short_gates()
        with gates, contextlib.redirect_stdout(printed):
            exec(compile(block.text, block.place, "exec"), self._names)
            for test in re.findall(r"^def (test_\w+)\(\)", block.text, re.MULTILINE):
                self._names[test]()
        assert_shown(block.shown, printed.getvalue(), block.place)


def commands_in(block: Block) -> list[tuple[str, list[str]]]:
    """Each with the lines that it is shown to print. An `sh` block is one command."""
    if block.language == "sh":
        return [(block.text, block.shown)]
    parts = re.split(r"^\$ ((?:.*\\\n)*.*)\n", block.text, flags=re.MULTILINE)
    assert parts[0] == "", f"{block.place}: a console block starts with '$ '"
    return list(zip(parts[1::2], map(str.splitlines, parts[2::2]), strict=True))


def assert_shown(shown: list[str], output: str, place: str) -> None:
    """Each line must be a whole line of the output, in this order. `…` stands for anything."""
    rest = iter(" ".join(line.split()) for line in output.splitlines())
    for line in shown:
        pieces = re.split(r" ?(?:…|(?<!\.)\.\.\.(?!\.)) ?", " ".join(line.split()))
        if any(pieces):
            pattern = re.compile(".*".join(map(re.escape, pieces)))
            assert any(map(pattern.fullmatch, rest)), f"{place}: no line\n{line}\nin\n{output}"


def _apply(diff: Block, file: Path) -> None:
    lines = diff.text.splitlines(keepends=True)
    old = "".join(line[1:] for line in lines if not line.startswith("+"))
    new = "".join(line[1:] for line in lines if not line.startswith("-"))
    text = file.read_text()
    assert text.count(old) == 1, f"{diff.place}: this does not fit one place in {file}"
    file.write_text(text.replace(old, new))


def _shortened(script: str) -> str:
    def shorten(gate: re.Match[str]) -> str:
        return f"attncheck check --cases {FEW_CASES}" + re.sub(r"--cases \d+", "", gate[1])

    script = re.sub(PYTEST, rf"\g<0> --attncheck-cases {FEW_CASES}", script)
    return re.sub(r"attncheck check\b((?:.*\\\n)*.*)", shorten, script)


@contextlib.contextmanager
def _short_gates() -> Iterator[None]:
    check = attncheck.check

    def short_check(*arguments: Any, **options: Any) -> attncheck.Report:
        options["cases"] = FEW_CASES
        return check(*arguments, **options)

    with mock.patch.object(attncheck, "check", short_check):
        yield
