"""A report in Python."""

import json
from typing import Any, Literal

EXIT_STATUSES = {"pass": 0, "fail": 1, "inconclusive": 2}


# It is a str because pytest cuts any other message of an assertion down to three lines.
class Report(str):
    """What the command line would print, with the JSON report as `data`. True only if it passed."""

    data: dict[str, Any]

    @property
    def verdict(self) -> Literal["pass", "fail", "inconclusive"]:
        verdict: Literal["pass", "fail", "inconclusive"] = self.data["verdict"]
        return verdict

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return f"<attncheck.Report: {self.verdict}>"

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        """How a notebook shows it."""
        printer.text(str(self))


def make_report(text: str, json_text: str | bytes) -> Report:
    # The first line of an assertion's message follows pytest's own words, so a table cannot.
    data = json.loads(json_text)
    report = Report(f"attncheck {data['command']}: {data['verdict']}\n\n{text.rstrip()}")
    report.data = data
    return report
