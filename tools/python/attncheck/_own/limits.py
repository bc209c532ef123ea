"""What is too large to judge on this machine. It is refused before it is allocated."""

import functools
import os
from pathlib import Path

import torch

from attncheck._own.tape import Tape

# Work is counted in passes over one element in f64, of which a core makes about 10⁹ a second.
# The 13 runs of a case of this size then take a few minutes.
MOST_WORK = 1e10
# One step of a tape costs as much in Python as this many.
WORK_PER_STEP = 30_000
# Rounding a result takes this many passes, and as many temporaries.
PASSES_PER_ROUNDING = 6
# A vectorized product makes this many multiply-adds in the time of one.
PRODUCTS_PER_PASS = 8
# An input is held in f64, and in up to eight copies of its own type by the probes and the calls.
BYTES_PER_INPUT_ELEMENT = 40
# An output's answer, budget, expected error and size, their temporaries, and its 12 members.
BYTES_PER_OUTPUT_ELEMENT = 176

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


class TooLarge(ValueError):
    """A case does not fit this machine's memory, or would take too long."""


@functools.cache
def _memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
    return min(total, int(limit)) if limit.isdigit() else total


def bytes_to_run(tape: Tape) -> float:
    """Beside its inputs."""
    outputs = sum(view.size for view in tape.outputs.values())
    return float(
        torch.float64.itemsize * tape.most_live_elements() + BYTES_PER_OUTPUT_ELEMENT * outputs
    )


def fits(needed: float, device: torch.device) -> bool:
    # The other half is for the kernel, and for whatever else runs.
    return needed <= _memory_of(device) / 2


def require_memory(needed: float, device: torch.device) -> None:
    if not fits(needed, device):
        raise TooLarge(
            f"one case needs at least {needed / 2**30:.3g} GiB, and the limit is half of the "
            f"memory, {_memory_of(device) / 2**31:.3g} GiB"
        )


def require_time(work: float, device: torch.device) -> None:
    if device.type == "cpu" and work > MOST_WORK:
        raise TooLarge(
            f"one run of the reference takes at least {work:.2g} steps, and the limit on a CPU is "
            f"{MOST_WORK:.0e}"
        )
