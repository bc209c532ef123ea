"""The options of one run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from attncheck._own.examination import PROPERTIES

# Times the number of draws, a seed still fits the 63 bits of PyTorch's.
MOST_SEED = 1 << 44
# As for the program.
MOST_THREADS = 1024


@dataclass
class Settings:
    command: str
    arguments: list[str]
    words: dict[str, list[str]]  # the options, as they would be typed
    variant: str
    implementation: str
    default_contract: str
    # From a counterexample's file and the seed to the line that replays it.
    replay_line: Callable[[str, int], str]
    device: str = "cpu"
    properties: Sequence[str] = PROPERTIES

    def last(self, option: str) -> str | None:
        return self.words[option][-1] if self.words.get(option) else None

    def flag(self, option: str) -> bool:
        return self.last(option) == "True"

    def number(
        self, option: str, parse: Callable[[str], Any], least: float, most: int = MOST_SEED
    ) -> Any:
        text = self.last(option)
        if text is None:
            return None
        with contextlib.suppress(ValueError):
            if least <= parse(text) <= most:
                return parse(text)
        raise ValueError(f"{option}: expected a number from {least:g} to {most}, found '{text}'")

    def choices(self, option: str, known: Sequence[str]) -> list[str]:
        names = self.words.get(option, [])
        for name in names:
            if name not in known:
                raise ValueError(
                    f"{option}: '{name}' does not apply here. Known: {', '.join(known)}"
                )
        return names

    @contextlib.contextmanager
    def threads_limited(self) -> Iterator[None]:
        threads = self.number("threads", int, 1, MOST_THREADS)
        with contextlib.ExitStack() as stack:
            if threads is not None:
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(threads)
            yield


def usable_device(name: str) -> torch.device:
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"PyTorch cannot use the device '{name}': {error}") from None
