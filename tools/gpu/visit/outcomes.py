"""What became of a step, read from what it left. Exit status 0 alone is never a pass."""

import enum
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

LOG = "log.txt"
REPORT = "report.json"
# How reports name the GPU oracle, and its failures.
GPU_ORACLE = "GPU f64"
ORACLE_FAILED = "the GPU oracle failed"


class Status(str, enum.Enum):
    """From the worst to the best."""

    FAILED = "FAILED"
    MISSED = "target missed"
    OUT_OF_TIME = "out of time"
    NOT_RUN = "not run"
    NO_VERDICT = "no verdict"
    REHEARSED = "rehearsed"
    PASSED = "passed"


@dataclass
class Outcome:
    status: Status
    lines: list[str] = field(default_factory=list)


@dataclass
class Ending:
    folder: Path
    code: int | None  # None if it would not end
    stopped: bool  # at its deadline

    def log(self) -> str:
        return (self.folder / LOG).read_text(errors="replace")

    def report(self) -> Any:
        try:
            return json.loads((self.folder / REPORT).read_text())
        except (OSError, ValueError):
            return None

    def without_result(self) -> Outcome:
        lines = self.log().strip().splitlines()
        if self.stopped:
            return Outcome(Status.OUT_OF_TIME, lines[-1:])
        # That is how attncheck refuses a kernel that does not load.
        if self.code == 2:
            refusals = [line for line in lines if line.startswith("attncheck: ")]
            return Outcome(Status.NOT_RUN, (refusals or lines)[-1:])
        return Outcome(Status.FAILED, [f"no result, and exit status {self.code}", *lines[-3:]])


Reader = Callable[[Ending], Outcome]


def _count(gate: Any, outcome: str) -> int:
    cells = [cell for cell in gate["cells"] if cell["property"] in ("agreement", "gradients")]
    return sum(cell["counts"].get(outcome, 0) for cell in cells)


def read_gate(ending: Ending) -> Outcome:
    if (report := ending.report()) is None:
        return ending.without_result()
    gate = report["gate"]
    counts = ", ".join(f"{_count(gate, name)} {name}" for name in ("pass", "fail", "skipped"))
    line = f"{gate['cases']} of {gate['planned_cases']} cases: {counts}"
    if broken := sorted({f["property"] for f in gate["failures"] if not f["fails_gate"]}):
        line += f"; findings: {', '.join(broken)}"
    if report["verdict"] == "fail":
        failures = [f for f in gate["failures"] if f["fails_gate"]]
        told = [f"{f['property']}, {f['dtype']}, {f['count']}x: {f['message']}" for f in failures]
        return Outcome(Status.FAILED, [line, *told])
    if gate["interrupted"]:
        return Outcome(Status.OUT_OF_TIME, [line])
    if report["verdict"] != "pass":
        return Outcome(Status.NO_VERDICT, [line, report["reason"]])
    return Outcome(Status.PASSED, [line])


def read_gate_on_gpu_oracle(ending: Ending) -> Outcome:
    """The gate would pass on the CPU's oracle too."""
    outcome = read_gate(ending)
    if (report := ending.report()) is None:
        return outcome
    gate = report["gate"]
    if failures := [note for note in gate.get("notes") or [] if ORACLE_FAILED in note]:
        return Outcome(Status.FAILED, outcome.lines + failures)
    judged = sum(count for name, count in gate["oracles"].items() if name.startswith(GPU_ORACLE))
    outcome.lines.append(f"the GPU oracle judged {judged}")
    if judged == 0 and outcome.status == Status.PASSED:
        outcome.status = Status.FAILED
    return outcome


def planted(phrase: str, right_cases: int) -> Reader:
    """For a kernel whose fault the gate must name, and hold against no other case."""

    def read(ending: Ending) -> Outcome:
        if (report := ending.report()) is None or report["gate"]["interrupted"]:
            return read_gate(ending)
        gate = report["gate"]
        messages = [failure["message"] for failure in gate["failures"]]
        named = len(messages) == 1 and phrase in messages[0]
        lines = messages or ["the planted fault was not seen"]
        if named and _count(gate, "skipped") > 0:
            return Outcome(Status.NO_VERDICT, [*lines, gate["skips"][0]["reason"]])
        confined = _count(gate, "pass") == right_cases
        return Outcome(Status.PASSED if named and confined else Status.FAILED, lines)

    return read


def read_tests(ending: Ending) -> Outcome:
    """From GoogleTest's log, which unlike its report is there after a deadline too."""
    log = ending.log()
    passed, failed = (
        re.findall(rf"^\[ +{word} +\] ([^\s,]+).*\(\d+ ms\)$", log, re.MULTILINE)
        for word in ("OK", "FAILED")
    )
    line = f"{len(passed)} tests passed"
    if failed:
        return Outcome(Status.FAILED, [f"{line}, and {len(failed)} failed", *failed])
    if ending.stopped:
        return Outcome(Status.OUT_OF_TIME, [line])
    if ending.code != 0:
        return ending.without_result()
    return Outcome(Status.PASSED, [line]) if passed else Outcome(Status.NOT_RUN, ["no test ran"])


def sanitized(inner: Reader) -> Reader:
    def read(ending: Ending) -> Outcome:
        said = re.findall(r"^========= (\S.*)", ending.log(), re.MULTILINE)
        if unsupported := [line for line in said if "not supported" in line]:
            return Outcome(Status.NOT_RUN, unsupported[:1])
        errors = r"Invalid |Uninitialized |Barrier error|(Error|Warning): .*[Rr]ace"
        totals = [line for line in said if " SUMMARY: " in line]
        found = [line for line in said if re.match(errors, line)]
        if found or (not ending.stopped and any(" SUMMARY: 0 " not in line for line in totals)):
            return Outcome(Status.FAILED, totals + found)
        outcome = inner(ending)
        internal = [line for line in said if line.startswith("Internal Sanitizer Error")]
        if outcome.status == Status.PASSED and (internal or not totals):
            return Outcome(Status.NO_VERDICT, internal or ["compute-sanitizer printed no summary"])
        return Outcome(outcome.status, outcome.lines + totals)

    return read


def read_measurements(ending: Ending) -> Outcome:
    """Of a Ledger in measuring.py."""
    if (report := ending.report()) is None:
        missing = re.search(r"ModuleNotFoundError: .*", ending.log())
        return Outcome(Status.NOT_RUN, [missing[0]]) if missing else ending.without_result()
    results = report["results"]
    statuses = [Status(result["status"]) for result in results]
    lines = [f"{result['name']}: {result['text']}" for result in results]
    if ending.code != 0:
        cut_short = ending.without_result()
        statuses.append(cut_short.status)
        lines += [] if ending.stopped else cut_short.lines
    return Outcome(min(statuses, key=list(Status).index), lines)
