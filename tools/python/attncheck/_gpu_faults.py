"""Refused launches and broken CUDA contexts, whichever library a function uses for the GPU.

It asks only the CUDA libraries that the process has loaded already, and starts none of them.
"""

import ctypes
import os
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

DRIVER = "libcuda.so.1"
# PyTorch and its extensions share one of these.
RUNTIMES = ("libcudart.so.13", "libcudart.so.12", "libcudart.so.11.0")
# core/cuda_errors.h says what each one is.
BREAKING_CODES = (226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911)
REFUSING_CODES = (1, 9, 98, 200, 209, 218, 222, 400, 701, 720, 912)

# The same errors in an exception: as the runtime words them, and by their names. Underscores have
# become spaces.
BREAKING_WORDS = re.compile(
    r"illegal memory access|device-side assert|unspecified launch failure"
    r"|(cuda|hip).{0,40}(illegal ?(address|instruction)|misaligned ?address|launch ?fail(ed|ure)\b)"
    r"|cuda ?error ?assert",
    re.IGNORECASE,
)
REFUSING_WORDS = re.compile(
    r"out ?of ?resource|too many resources requested|invalid configuration argument"
    r"|no kernel image is available|too many blocks in cooperative launch"
    r"|shared memory size limit exceeded|triton error \[(cuda|hip)\]:.{0,40}invalid argument",
    re.IGNORECASE,
)


class Fault(NamedTuple):
    # "unavailable" is not this function's fault.
    kind: Literal["refused launch", "broken context", "unavailable"]
    message: str


class GpuFaults:
    def __init__(self) -> None:
        # What the process did before is not held against the function.
        self._earlier_error = _error_of_contexts()
        _take_refusal()

    def after_call(self, exception: str = "", *, skipped: bool = False) -> Fault | None:
        """Waits for the GPU. `exception` is the message of one that the call raised."""
        words = exception.replace("_", " ")
        said_broken = BREAKING_WORDS.search(words) is not None
        if self._earlier_error:
            lack = f"this process's CUDA context was broken before the run: {self._earlier_error}"
            return Fault("unavailable", lack) if said_broken else None
        error = _error_of_contexts()
        if said_broken or error:
            told = exception if said_broken else f"{error}\n{exception}".rstrip()
            return Fault("broken context", f"it broke its CUDA context: {told}")
        # Also after a skip, so that it is not left for the next case.
        refusal = _take_refusal()
        if skipped:
            return None
        if REFUSING_WORDS.search(words):
            return Fault("refused launch", f"a launch was refused: {exception}")
        if refusal:
            told = f"{refusal}\n{exception}".rstrip()
            return Fault("refused launch", f"a launch was refused, and nothing checked it: {told}")
        return None


def _loaded(name: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(name, os.RTLD_NOLOAD | os.RTLD_LAZY)
    except OSError:
        return None


def _devices_in_use(driver: ctypes.CDLL) -> Iterator[ctypes.c_int]:
    count = ctypes.c_int()
    # Before cuInit this fails, and the count stays 0.
    driver.cuDeviceGetCount(ctypes.byref(count))
    for ordinal in range(count.value):
        device, flags, active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
        driver.cuDeviceGet(ctypes.byref(device), ordinal)
        code = driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active))
        if active.value or code in BREAKING_CODES:
            yield device


def _synchronize(driver: ctypes.CDLL, device: ctypes.c_int) -> int:
    """JAX launches from other threads, so this one may have no current context."""
    context = ctypes.c_void_p()
    code: int = driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
    if code == 0:
        code = driver.cuCtxPushCurrent_v2(context)
        if code == 0:
            code = driver.cuCtxSynchronize()
            driver.cuCtxPopCurrent_v2(ctypes.byref(context))
        driver.cuDevicePrimaryCtxRelease_v2(device)
    return code


def _error_of_contexts() -> str:
    if (driver := _loaded(DRIVER)) is None:
        return ""
    for device in _devices_in_use(driver):
        if (code := _synchronize(driver, device)) in BREAKING_CODES:
            text = ctypes.c_char_p()
            driver.cuGetErrorString(code, ctypes.byref(text))
            return _describe(code, text.value)
    return ""


def _take_refusal() -> str:
    """Synchronizing does not report it, and the next launch that is checked would get the blame."""
    driver = _loaded(DRIVER)
    if driver is None or not list(_devices_in_use(driver)):
        return ""
    refusal = ""
    for runtime in filter(None, map(_loaded, RUNTIMES)):
        if (code := runtime.cudaGetLastError()) in REFUSING_CODES:
            runtime.cudaGetErrorString.restype = ctypes.c_char_p
            refusal = _describe(code, runtime.cudaGetErrorString(code))
    return refusal


def _describe(code: int, text: bytes | None) -> str:
    return f"CUDA error {code}: {(text or b'unknown').decode()}"
