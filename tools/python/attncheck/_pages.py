"""Memory outside the heap, so that a kernel that strays from its tensors does not reach that."""

import contextlib
import itertools
import mmap

# As in tools/adapters/channel.cpp: no call gets the address of one of the 4,096 before it.
ALIGNMENT = 256
SLACK = 4096 * ALIGNMENT
HUGE_PAGE = 1 << 21
# Linux's value. The mmap module has it only from Python 3.13 on.
MAP_NORESERVE = 0x4000
# An offset that wraps in 32 bits stays inside the mapping, and gives a wrong answer, not a crash.
SPARSE_FRONT = 8 << 31

_shifts = itertools.cycle(range(0, SLACK, ALIGNMENT))


def new_pages(size: int) -> memoryview:
    pages = mmap.mmap(-1, size + SLACK, flags=mmap.MAP_PRIVATE)
    if size >= HUGE_PAGE:
        _advise(pages, mmap.MADV_HUGEPAGE)
    shift = next(_shifts)
    return memoryview(pages)[shift : shift + size]


def sparse_pages(size: int) -> memoryview:
    """Only the pages that are touched exist. Raises OSError if the system refuses."""
    pages = mmap.mmap(-1, SPARSE_FRONT + size, flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
    _advise(pages, mmap.MADV_NOHUGEPAGE)
    return memoryview(pages)[SPARSE_FRONT:]


def _advise(pages: mmap.mmap, advice: int) -> None:
    # A Linux without huge pages refuses either advice.
    with contextlib.suppress(OSError):
        pages.madvise(advice)
