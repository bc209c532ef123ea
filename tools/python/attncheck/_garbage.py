"""Fills new host memory with NaN, so that an element left unwritten is not right by luck."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator
from typing import Any

M_PERTURB = -6
# glibc fills new memory with the complement of the low byte: all ones, a NaN in every type.
PERTURB_WITH_NAN = 0x100
# Two caches hand small blocks out again as they are: glibc's, for each thread, and NumPy's. Each
# keeps up to 7 blocks of each size.
CACHE_DEPTH = 7
GLIBC_CACHED_SIZES = range(24, 1033, 16)
NUMPY_CACHED_SIZES = range(2, 1024, 2)
# The program starts its own workers with this, but cannot change the process that called it.
NO_GLIBC_CACHE = "glibc.malloc.tcache_count=0"


class Garbage:
    def __init__(self, in_numpy: bool) -> None:
        self._libc = ctypes.CDLL(None)
        self._libc.strdup.restype = ctypes.c_void_p
        self._libc.free.argtypes = [ctypes.c_void_p]
        has_cache = NO_GLIBC_CACHE not in os.environ.get("GLIBC_TUNABLES", "")
        sizes = GLIBC_CACHED_SIZES if has_cache else ()
        self._texts = [b"\xff" * (size - 1) for size in sizes] * CACHE_DEPTH
        self._arrays: list[Any] = []
        if in_numpy:
            ones = sys.modules["numpy"].full(NUMPY_CACHED_SIZES.stop, 0xFF, "uint8")
            # The last blocks to go in are the first to come out, and few kernels need more.
            self._arrays = [ones[:size] for size in NUMPY_CACHED_SIZES] * 3

    @contextlib.contextmanager
    def in_new_memory(self) -> Iterator[None]:
        if not hasattr(self._libc, "mallopt"):
            yield
            return
        self._fill_caches()
        self._libc.mallopt(M_PERTURB, PERTURB_WITH_NAN)
        try:
            yield
        finally:
            self._libc.mallopt(M_PERTURB, 0)

    def _fill_caches(self) -> None:
        """Takes the cached blocks out, writes to them, and gives them back."""
        copies = [array.copy() for array in self._arrays]
        del copies
        for block in [self._libc.strdup(text) for text in self._texts]:
            self._libc.free(block)
