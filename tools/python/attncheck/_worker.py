"""Answers the program's calls with a Python function, in its own process or in the caller's."""

import contextlib
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from attncheck._arrays import LIBRARIES, Arrays
from attncheck._channel import PROTOCOL, Channel, Header, inherited_channel
from attncheck._kernel import Kernel
from attncheck._loading import load_function


class TimedOut(BaseException):
    """Not an Exception, so that a kernel's own handlers let it through."""


def serve(
    channel: Channel,
    load: Callable[[], Callable[..., Any]],
    *,
    in_caller: bool = False,
    replay_function: str = "",
) -> None:
    """Returns when the program has finished with the kernel."""
    with contextlib.suppress(ConnectionError):
        setup, _ = channel.receive()
        device = setup["device"] or "cpu"
        try:
            # The function's file first: it may set variables that its library reads on import.
            kernel = Kernel(load(), _open_arrays(setup["arrays"] or "torch", device), setup)
        except ValueError as error:
            channel.send({"protocol": PROTOCOL, "error": str(error)})
            return
        greeting = {"protocol": PROTOCOL, "device": device, "replay": replay_function}
        channel.send(greeting | kernel.declaration())
        while True:
            request, memory = channel.receive()
            answer = _answer_in_time if in_caller else Kernel.answer
            channel.send(*answer(kernel, request, memory))


def _open_arrays(library: str, device: str) -> Arrays:
    try:
        return LIBRARIES[library](device)
    except ImportError as error:
        raise ValueError(
            f"it is to get {library} arrays, but {sys.executable} says: {error}. Choose others "
            "with --arrays, or another Python with ATTNCHECK_PYTHON"
        ) from None
    except (RuntimeError, AssertionError, IndexError) as error:
        raise ValueError(f"{library} cannot use the device '{device}': {error}") from None


def _answer_in_time(
    kernel: Kernel, request: Header, memory: memoryview
) -> tuple[Header, list[memoryview]]:
    try:
        with alarm_after(request["timeout"]):
            return kernel.answer(request, memory)
    except TimedOut:
        return {"status": "timed out"}, []


@contextlib.contextmanager
def alarm_after(seconds: float) -> Iterator[None]:
    """Leaves an alarm that would ring sooner, such as pytest-timeout's, as it is."""
    outer, interval = signal.getitimer(signal.ITIMER_REAL)
    if threading.current_thread() is not threading.main_thread() or 0 < outer < seconds:
        yield
        return

    def ring(_number: int, _frame: object) -> None:
        raise TimedOut

    start = time.monotonic()
    previous = signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
        if outer > 0:
            left = max(outer - (time.monotonic() - start), sys.float_info.epsilon)
            signal.setitimer(signal.ITIMER_REAL, left, interval)


def main() -> None:
    target = sys.argv[1]
    serve(inherited_channel(), lambda: load_function(target))
