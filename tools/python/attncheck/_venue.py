"""Where arrays are judged, and which of them stay on the device for that."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from attncheck._arrays import is_torch
from attncheck._program import find_program

DLPACK_CUDA = 2
# The other inputs are small, or are read when the case is validated.
LARGE_INPUTS = ("q", "k", "v", "grad_out")


class Venue:
    def __init__(self, oracle: str | None, arrays: Iterable[Any]) -> None:
        self.gpu = next((gpu for array in arrays if (gpu := _gpu_of(array)) is not None), None)
        self._is_imitated = oracle == "gpu-host"
        with keeping_current_gpu():
            self.native = _open(oracle or "auto", self.gpu)

    def lend_in_place(self, array: Any) -> tuple[Any, str] | None:
        """A loan of a PyTorch tensor that is on the oracle's device already."""
        if not self.native.has_device or not is_torch(array):
            return None
        torch = sys.modules["torch"]
        if self._is_imitated:
            is_there = array.device.type == "cpu"
        else:
            is_there = self.gpu is not None and _gpu_of(array) == self.gpu
        is_float = array.dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16)
        if not (is_there and is_float and array.layout == torch.strided):
            return None
        tensor = array.detach().resolve_neg()
        if tensor.is_cuda:
            # The oracle works on a stream of its own.
            torch.cuda.synchronize(tensor.device)
        return torch.utils.dlpack.to_dlpack(tensor), _native().ON_DEVICE


@contextlib.contextmanager
def keeping_current_gpu() -> Iterator[None]:
    """The oracle makes its own GPU the current one of the thread that calls it."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        yield
        return
    before = torch.cuda.current_device()
    try:
        yield
    finally:
        torch.cuda.set_device(before)


def _native() -> Any:
    find_program()
    return importlib.import_module("attncheck._native")


@functools.cache
def _open(oracle: str, gpu: int | None) -> Any:
    return _native().choose_venue(oracle, gpu)


def _gpu_of(array: Any) -> int | None:
    if is_torch(array):
        is_nvidia = array.is_cuda and sys.modules["torch"].version.hip is None
        return array.device.index if is_nvidia else None
    try:
        kind, number = array.__dlpack_device__()
    except (AttributeError, BufferError):
        return None
    return int(number) if kind == DLPACK_CUDA else None
