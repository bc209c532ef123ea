"""Where a test runner takes part in check, replay and compare."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from attncheck._report import Report

# Takes the implementations and the keywords.
Check = Callable[[Any, dict[str, Any]], Report]


class Runner:
    """This one adds nothing. The pytest plugin puts its own in `current`."""

    def check(self, run: Check, impl: Any, options: dict[str, Any]) -> Report:
        return run(impl, options)

    def note(self, report: Report) -> Report:
        return report


current = Runner()
