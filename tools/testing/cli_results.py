"""What tests read from a run of the program."""

import json
import re
from pathlib import Path
from subprocess import CompletedProcess


def assert_exit(result: CompletedProcess[str], status: int, pattern: str = "") -> None:
    assert result.returncode == status, result.stdout + result.stderr
    assert re.search(pattern, result.stdout + result.stderr), result.stdout + result.stderr


def judged_features() -> set[str]:
    coverage = json.loads(Path("attncheck-report.json").read_text())["gate"]["coverage"]
    topics = [topic for entry in coverage for topic in entry["topics"]]
    return {t["name"] for t in topics if t["kind"] == "feature" and t["cases"]["judged"]}
