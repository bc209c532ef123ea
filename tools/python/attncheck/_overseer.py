"""A thread that looks at a kernel's call while it runs: to tell compiling from hanging, and to
stop it."""

import contextlib
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

# Functions that are on the stack only while something is compiled or tuned, by module. Their
# neighbours also run the compiled code, so a module's name alone is not enough.
COMPILERS = {
    "torch._dynamo.convert_frame": {"_compile"},
    "torch._inductor.compile_fx": {"compile_fx", "compile_fx_inner"},
    "torch._inductor.runtime.triton_heuristics": {
        "precompile",
        "autotune_to_one_config",
        "coordinate_descent_tuning",
    },
    "torch.utils.cpp_extension": {"_run_ninja_build"},
    "triton.compiler.compiler": {"compile"},
    "triton.runtime.autotuner": {"_bench"},
    "jax._src.compiler": {"compile_or_get_cached"},
    "jax._src.interpreters.mlir": {"lower_jaxpr_to_module"},
    "jax._src.interpreters.partial_eval": {"trace_to_jaxpr", "trace_to_jaxpr_dynamic"},
}
# Ignored by default, so a late one does no harm. pytest-timeout keeps SIGALRM.
STOP_SIGNAL = signal.SIGURG
# In seconds. Each look takes the GIL from the kernel.
SHORTEST_INTERVAL = 0.02
LONGEST_INTERVAL = 0.5
# As in tools/adapters/time_limits.cpp: a compiler can hang too.
TIMEOUTS_FOR_COMPILING = 20
LEAST_FOR_COMPILING = 120

# Is told whether the call is compiling, and says whether to stop it.
Look = Callable[[bool], bool]


class TimedOut(BaseException):
    """Not an Exception, so that a kernel's own handlers let it through."""


def is_compiling(frame: FrameType | None) -> bool:
    # An autotuner runs what it has compiled, and that can hang on the GPU.
    if frame is not None and frame.f_code.co_name == "synchronize":
        return False
    while frame is not None:
        if frame.f_code.co_name in COMPILERS.get(frame.f_globals.get("__name__", ""), ()):
            return True
        frame = frame.f_back
    return False


def seconds_for_compiling(timeout: float) -> float:
    return max(TIMEOUTS_FOR_COMPILING * timeout, LEAST_FOR_COMPILING)


def interval_for(timeout: float) -> float:
    return min(timeout / 10, LONGEST_INTERVAL)


def stop_after(seconds: float) -> Look:
    """Each sign of a compiler starts the time afresh."""
    begun = last_sign = time.monotonic()

    def look(compiling: bool) -> bool:
        nonlocal last_sign
        now = time.monotonic()
        if compiling and now - begun < seconds_for_compiling(seconds):
            last_sign = now
        return now - last_sign > seconds

    return look


class Overseer:
    """Of the thread that enters it. Python can stop a call only on the main thread."""

    def __init__(self) -> None:
        self._worker = threading.get_ident()
        self._can_stop = threading.current_thread() is threading.main_thread()
        self._changed = threading.Condition()
        self._look: Look | None = None
        self._interval = LONGEST_INTERVAL
        self._stopping = self._closed = False
        self._thread = threading.Thread(target=self._keep_looking, daemon=True)

    def __enter__(self) -> "Overseer":
        if self._can_stop:
            self._previous = signal.signal(STOP_SIGNAL, self._stop_call)
        self._thread.start()
        return self

    def __exit__(self, *_details: object) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()
        if self._can_stop:
            signal.signal(STOP_SIGNAL, self._previous or signal.SIG_DFL)

    @contextlib.contextmanager
    def over_call(self, look: Look, interval: float) -> Iterator[None]:
        """Raises TimedOut. No look is under way once this has ended."""
        interval = max(interval, SHORTEST_INTERVAL)
        with self._changed:
            if interval < self._interval:
                self._changed.notify()
            self._look, self._interval, self._stopping = look, interval, False
        try:
            yield
        finally:
            self._stopping, self._look = False, None
            with self._changed:
                self._stopping = False

    def _keep_looking(self) -> None:
        with self._changed:
            while not self._closed:
                self._changed.wait(self._interval)
                look = self._look
                if look is None or self._stopping:
                    continue
                compiling = is_compiling(sys._current_frames().get(self._worker))
                if look(compiling) and self._can_stop:
                    self._stopping = True
                    signal.pthread_kill(self._worker, STOP_SIGNAL)

    def _stop_call(self, _number: int, _frame: object) -> None:
        if self._stopping and self._look is not None:
            self._look = None
            raise TimedOut
