"""Tells whether an attention implementation is right.

report = attncheck.check(my_function, variant="softmax", dtype="bf16")
assert report.passed, report
"""

from attncheck._cases import compare, run
from attncheck._gate import check, replay
from attncheck._kernel import Unsupported
from attncheck._report import Report
from attncheck._watch import watch

__all__ = ["Report", "Unsupported", "check", "compare", "replay", "run", "watch"]
