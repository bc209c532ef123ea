"""The plugin's section in pytest's summary."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import TypedDict

from attncheck._report import Report


class Entry(TypedDict):
    """What is told of one report. Plain data, since it travels from a worker of pytest-xdist."""

    verdict: str
    cases: int
    scope: str
    details: list[str]
    mended: int  # saved counterexamples that no longer fail


def entry_for(report: Report, mended: int = 0) -> Entry:
    data = report.data
    gate = data.get("gate") or {}
    scope = data["command"]
    if scope == "check":
        scope += f", {gate['cases']} cases, seed {gate['seed']}"
    if gate.get("shards", 1) > 1:
        scope += f", shard {gate['shard']}/{gate['shards']}"
    return {
        "verdict": report.verdict,
        "cases": gate.get("cases", 1),
        "scope": scope,
        "details": list(_details_of(report)),
        "mended": mended,
    }


def _details_of(report: Report) -> Iterator[str]:
    data = report.data
    for failure in (data.get("gate") or {}).get("failures", []):
        if failure["fails_gate"]:
            what = " · ".join(failure[key] for key in ("variant", "property", "dtype"))
            yield f"{what}: {(failure['diagnosis'] or [failure['message']])[0]}"
            if failure["file"]:
                yield f"saved as {failure['file']}"
    for comparison in data.get("comparisons") or []:
        for result in comparison["results"]:
            if result["outcome"] == "fail":
                yield f"{result['name']}: {result['reason']}"
    if report.verdict == "inconclusive":
        yield data["reason"]


def summary_lines(entries: list[tuple[str, Entry]], verbose: bool) -> Iterator[str]:
    """`entries` has the name of each one's test."""
    for test, entry in sorted(entries, key=lambda item: item[0]):
        if entry["verdict"] != "pass" or verbose:
            yield f"{entry['verdict'].upper()} {test} ({entry['scope']})"
            yield from (f"  {detail}" for detail in entry["details"])
    verdicts = Counter(entry["verdict"] for _, entry in entries)
    counts = ", ".join(f"{count} {verdict}" for verdict, count in sorted(verdicts.items()))
    yield f"verdicts: {counts}; cases: {sum(entry['cases'] for _, entry in entries)}"
    if mended := sum(entry["mended"] for _, entry in entries):
        yield f"saved counterexamples that were replayed first and no longer fail: {mended}"
