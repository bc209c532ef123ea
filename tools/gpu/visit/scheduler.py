"""Runs steps side by side, then the timed ones alone, and ends in time whatever they do."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .outcomes import LOG, Ending, Outcome, Reader, Status

POLL_SECONDS = 0.05


@dataclass
class Step:
    name: str
    command: Sequence[str | Path]
    read: Reader
    # The most that it may take. For a timed step it is the least that is kept for it.
    seconds: float
    cores: int = 1
    timed: bool = False
    environment: Mapping[str, str] = field(default_factory=dict)
    obstacle: str = ""  # why it cannot run here


class Running:
    def __init__(self, step: Step, folder: Path, deadline: float, grace: float) -> None:
        self.step = step
        self.start = time.monotonic()
        self._folder, self._deadline, self._grace = folder, deadline, grace
        self._stopped = False
        folder.mkdir(parents=True)
        with (folder / LOG).open("wb") as log:
            self._process = subprocess.Popen(
                step.command,
                cwd=folder,
                env={**os.environ, **step.environment},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                preexec_fn=os.setpgrp,
            )

    def ending(self, hurry: bool) -> Ending | None:
        """At the deadline it is asked to stop, on which attncheck reports what it has judged."""
        now = time.monotonic()
        code = self._process.poll()
        if code is None and not self._stopped and (hurry or now >= self._deadline):
            self._stopped, self._deadline = True, now
            self._signal(signal.SIGTERM)
        if code is None and now < self._deadline + self._grace:
            return None
        # Without waiting: a process can be stuck in the GPU's driver.
        self._signal(signal.SIGKILL)
        return Ending(self._folder, code, self._stopped)

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)


@dataclass
class Scheduler:
    folder: Path
    cores: int
    end: float  # by time.monotonic
    grace: float  # for a step to write its report, after its deadline
    record: Callable[[Step, Outcome, float], None]  # with the step's seconds
    interrupted: bool = False

    def run(self, steps: Sequence[Step]) -> None:
        """Earlier steps start first. Time that one does not need goes to the timed ones."""
        for step in steps:
            if step.obstacle:
                self.record(step, Outcome(Status.NOT_RUN, [step.obstacle]), 0)
        possible = [step for step in steps if not step.obstacle]
        timed = [step for step in possible if step.timed]
        self._run_together([step for step in possible if not step.timed], self._before(timed))
        for position, step in enumerate(timed):
            self._run_together([step], self._before(timed[position + 1 :]))

    def _before(self, later: Sequence[Step]) -> float:
        return self.end - self.grace - sum(step.seconds + self.grace for step in later)

    def _run_together(self, waiting: list[Step], deadline: float) -> None:
        running: list[Running] = []
        while waiting or running:
            while waiting and self._has_room(waiting[0], running):
                running += self._start(waiting.pop(0), deadline)
            time.sleep(POLL_SECONDS)
            for one in list(running):
                if (ending := one.ending(self.interrupted)) is not None:
                    running.remove(one)
                    self.record(one.step, _read(one.step, ending), time.monotonic() - one.start)

    def _has_room(self, step: Step, running: Sequence[Running]) -> bool:
        return not running or step.cores + sum(one.step.cores for one in running) <= self.cores

    def _start(self, step: Step, deadline: float) -> list[Running]:
        now = time.monotonic()
        if self.interrupted or now >= deadline:
            reason = "interrupted" if self.interrupted else "there was no time left"
        else:
            own = deadline if step.timed else min(deadline, now + step.seconds)
            try:
                return [Running(step, self.folder / step.name, own, self.grace)]
            except OSError as error:
                reason = f"cannot run {step.command[0]}: {error.strerror}"
        self.record(step, Outcome(Status.NOT_RUN, [reason]), 0)
        return []


def _read(step: Step, ending: Ending) -> Outcome:
    try:
        return step.read(ending)
    except (KeyError, TypeError, ValueError) as error:
        # It must not cost the other steps their visit.
        return Outcome(Status.FAILED, [f"its report cannot be read: {error!r}"])
