"""The three files that a visit leaves. They are brought up to date after every step."""

import json
import textwrap
import zipfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from .outcomes import LOG, REPORT, Outcome, Status
from .scheduler import Step

# Lent machines hand back few files, of 16 MiB at most, and only the end of what was printed.
MOST_DETAIL_BYTES = 15 * 2**20
# So that the first step's counterexamples leave room for the last step's log.
MOST_BYTES_WITH_EXAMPLES = 10 * 2**20
MOST_LOG_BYTES = 2**17
LINES_SHOWN = 3
LINE_WIDTH = 160


class Summary:
    """`machine` is None in a rehearsal, which is never called a pass."""

    def __init__(
        self, folder: Path, work: Path, machine: str | None, steps: Sequence[Step]
    ) -> None:
        self._folder, self._work, self._machine, self._steps = folder, work, machine, steps
        self._outcomes = {s.name: Outcome(Status.NOT_RUN, ["it has not ended"]) for s in steps}
        self._seconds = dict.fromkeys(self._outcomes, 0.0)
        self._details = folder / "details.zip"
        zipfile.ZipFile(self._details, "w").close()
        self._write()

    def record(self, step: Step, outcome: Outcome, seconds: float) -> None:
        if outcome.status == Status.PASSED and self._machine is None:
            outcome = Outcome(Status.REHEARSED, outcome.lines)
        self._outcomes[step.name], self._seconds[step.name] = outcome, seconds
        self._write()
        self._keep_details(step.name)
        print(self._heading(step.name))

    def text(self) -> str:
        lines = [self._machine or "A rehearsal on the CPU. Nothing here ran on a GPU."]
        for step in self._steps:
            told = self._outcomes[step.name].lines
            shown = told if step.timed else told[:LINES_SHOWN]
            lines.append(self._heading(step.name))
            lines += [f"    {textwrap.shorten(line, LINE_WIDTH)}" for line in shown]
        counts = Counter(map(self._word, self._outcomes))
        lines.append(", ".join(f"{count} {word}" for word, count in counts.most_common()))
        return "\n".join(lines) + "\n"

    def exit_status(self) -> int:
        statuses = {outcome.status for outcome in self._outcomes.values()}
        if statuses & {Status.FAILED, Status.MISSED}:
            return 1
        return 0 if statuses <= {Status.PASSED, Status.REHEARSED} else 2

    def _word(self, name: str) -> str:
        return self._outcomes[name].status.value

    def _heading(self, name: str) -> str:
        return f"{name:<24} {self._seconds[name]:3.0f} s  {self._word(name)}"

    def _write(self) -> None:
        steps = {
            name: {"status": self._word(name), "seconds": self._seconds[name], "lines": one.lines}
            for name, one in self._outcomes.items()
        }
        data = json.dumps({"gpu": self._machine, "steps": steps}, indent=2)
        for name, text in (("summary.txt", self.text()), ("summary.json", data)):
            draft = self._folder / f"{name}.new"
            draft.write_text(text, errors="replace")
            draft.replace(self._folder / name)

    def _keep_details(self, name: str) -> None:
        folder = self._work / name
        examples = sorted(folder.glob("failures/*"), key=lambda path: path.stat().st_size)
        for path in filter(Path.is_file, [folder / LOG, folder / REPORT, *examples]):
            limit = MOST_BYTES_WITH_EXAMPLES if path in examples else MOST_DETAIL_BYTES
            room = limit - self._details.stat().st_size
            if path.name != LOG and path.stat().st_size > room:
                continue
            content = _both_ends(path.read_bytes()) if path.name == LOG else path.read_bytes()
            with zipfile.ZipFile(self._details, "a", zipfile.ZIP_DEFLATED) as details:
                details.writestr(str(path.relative_to(self._work)), content)


def _both_ends(log: bytes) -> bytes:
    half = MOST_LOG_BYTES // 2
    return log if len(log) <= MOST_LOG_BYTES else log[:half] + b"\n[cut]\n" + log[-half:]
