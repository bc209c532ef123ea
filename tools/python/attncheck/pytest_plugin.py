"""The pytest plugin: options for the gate, a summary, and saved counterexamples first."""

from __future__ import annotations

import argparse
import re
import secrets
from collections import Counter
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from attncheck import _runner
from attncheck._gate import rerun
from attncheck._options import ReplayOptions
from attncheck._pytest_summary import Entry, entry_for, summary_lines
from attncheck._report import Report
from attncheck._saved_cases import SavedCases, name_of_call

__all__: list[str] = []

REPLAYED = (
    "This counterexample was saved when the test last failed, and it still fails, so no new cases "
    "were drawn. --attncheck-no-replay runs the whole check."
)


def _seed(text: str) -> int:
    if text == "random":
        return secrets.randbits(32)
    if not text.isdecimal() or int(text) >= 2**64:
        raise argparse.ArgumentTypeError(f"expected a whole number or 'random', found {text!r}")
    return int(text)


def _cases(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 on, found {text!r}")
    return int(text)


def _shard(text: str) -> str:
    sides = re.fullmatch(r"([0-9]+)/([0-9]+)", text)
    if not sides or not 1 <= int(sides[1]) <= int(sides[2]):
        raise argparse.ArgumentTypeError(f"expected I/N with I from 1 to N, found {text!r}")
    return text


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("attncheck", "attncheck (a keyword of attncheck.check wins)").addoption
    add("--attncheck-seed", type=_seed, metavar="N", help="the seed of the cases, or 'random'")
    add("--attncheck-cases", type=_cases, metavar="N", help="cases for each variant and type")
    add("--attncheck-shard", type=_shard, metavar="I/N", help="run one of N shares of the cases")
    add("--attncheck-no-replay", action="store_true", help="do not replay saved counterexamples")


def pytest_configure(config: pytest.Config) -> None:
    plugin = _Plugin(config)
    config.pluginmanager.register(plugin)
    outer, _runner.current = _runner.current, plugin
    config.add_cleanup(lambda: setattr(_runner, "current", outer))


class _Plugin(_runner.Runner):
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        given = {name: config.getoption(f"attncheck_{name}") for name in ("seed", "cases", "shard")}
        # A worker would draw a random seed of its own.
        given = getattr(config, "workerinput", {}).get("attncheck", given)
        self._defaults = {name: value for name, value in given.items() if value is not None}
        self._told: list[tuple[str, Entry]] = []
        # Of the test that is running.
        self._test = ""
        self._entries: list[Entry] = []
        self._calls: Counter[str] = Counter()
        self._found: list[tuple[str, Path]] = []

    def check(self, run: _runner.Check, impl: Any, options: dict[str, Any]) -> Report:
        impl = impl if isinstance(impl, str) or callable(impl) else list(impl)
        name = name_of_call(impl, options)
        self._calls[name] += 1
        call = f"{name}-{self._calls[name]}"
        mended = 0
        for file in self._saved_for(call):
            replayed = _replay(file, impl, options)
            if replayed is not None and replayed.verdict == "fail":
                entry = entry_for(replayed)
                entry["details"].append(f"saved as {file}")
                self._entries.append(entry)
                return _with_last_words(replayed, REPLAYED)
            mended += bool(replayed)

        report = run(impl, self._with_defaults(options))
        if report.verdict == "inconclusive" and _is_sharded(report) and not options.get("shard"):
            # The share of a short check may hold too little to judge.
            report = run(impl, self._with_defaults(options) | {"shard": None})
        failures = report.data["gate"]["failures"]
        files = [failure["file"] for failure in failures if failure["fails_gate"]]
        self._found += [(call, Path(file).absolute()) for file in files if file]
        self._entries.append(entry_for(report, mended))
        return report

    def note(self, report: Report) -> Report:
        self._entries.append(entry_for(report))
        return report

    def _with_defaults(self, options: dict[str, Any]) -> dict[str, Any]:
        defaults = dict(self._defaults)
        if options.get("reference") is not None:
            # Such a check has no shards, so each runs all of it.
            defaults.pop("shard", None)
        return options | {name: v for name, v in defaults.items() if options.get(name) is None}

    def _saved_cases(self) -> SavedCases | None:
        cache = getattr(self._config, "cache", None)
        if cache is None or not self._test:
            return None
        try:
            return SavedCases(cache.mkdir("attncheck"), self._test)
        except OSError:
            # pytest itself warns of a cache that cannot be written.
            return None

    def _saved_for(self, call: str) -> list[Path]:
        saved = None if self._config.getoption("attncheck_no_replay") else self._saved_cases()
        return saved.of_call(call) if saved else []

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._test, self._calls, self._found = nodeid, Counter(), []

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, None]:
        result = (yield).get_result()
        if self._entries:
            result.attncheck, self._entries = self._entries, []
        saved = self._saved_cases() if self._calls else None
        # A test that expects its check to fail must get the same report in every run.
        if saved and result.failed:
            for call, file in self._found:
                saved.keep(call, file)
        elif saved and result.when == "call" and not self._config.getoption("attncheck_no_replay"):
            saved.forget()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._told += [(report.nodeid, entry) for entry in getattr(report, "attncheck", [])]

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["attncheck"] = self._defaults

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not self._told:
            return
        terminalreporter.section("attncheck")
        for line in summary_lines(self._told, verbose=self._config.getoption("verbose") > 0):
            terminalreporter.write_line(line)
        if self._defaults:
            options = (f"--attncheck-{name}={value}" for name, value in self._defaults.items())
            terminalreporter.write_line(f"with {' '.join(options)}")


def _replay(file: Path, impl: Any, options: dict[str, Any]) -> Report | None:
    """None if the case cannot be run any more, as when the file is damaged."""
    known = {name: v for name, v in options.items() if name in ReplayOptions.__annotations__}
    try:
        return rerun(file, impl, known)
    except ValueError:
        return None


def _is_sharded(report: Report) -> bool:
    gate = report.data["gate"]
    return bool(gate["shards"] > 1 and not gate["interrupted"])


def _with_last_words(report: Report, words: str) -> Report:
    longer = Report(f"{report}\n\n{words}")
    longer.data = report.data
    return longer
