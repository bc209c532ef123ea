"""Threads that a call starts, and that are still there when it returns."""

import time
from pathlib import Path

# Time for a sleeping thread to wake, at a cost of two seconds in a default run.
NAP_SECONDS = 0.001


class Stragglers:
    def __init__(self) -> None:
        self._known: set[str] = set()
        # A pool's threads never end, so each wait in vain halves this.
        self._patience = 1.0

    def before_call(self) -> None:
        self._known = _thread_ids()

    def wait(self) -> None:
        """Gives them, and the threads of a pool, time to do what they were left with."""
        deadline = time.monotonic() + self._patience
        time.sleep(NAP_SECONDS)
        while not _thread_ids() <= self._known:
            if time.monotonic() > deadline:
                self._patience /= 2
                return
            time.sleep(NAP_SECONDS)


def _thread_ids() -> set[str]:
    return {task.name for task in Path("/proc/self/task").iterdir()}
