"""Answers the program's calls with a Python function, in its own process or in the caller's."""

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any

from attncheck._arrays import LIBRARIES, Arrays
from attncheck._channel import COMPILING, PROTOCOL, Channel, inherited_channel
from attncheck._kernel import Kernel
from attncheck._loading import load_function
from attncheck._overseer import LONGEST_INTERVAL, Overseer, TimedOut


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
        channel.send(greeting | {"pid": os.getpid()} | kernel.declaration())
        _answer_requests(channel, kernel, device, in_caller)


def _answer_requests(channel: Channel, kernel: Kernel, device: str, in_caller: bool) -> None:
    """The program keeps the time. It ends a worker that hangs, and asks the caller to stop."""

    def look(compiling: bool) -> bool:
        # The call's own reply will meet the same error.
        with contextlib.suppress(ConnectionError):
            if compiling and reports_compiling:
                channel.send(COMPILING)
        return in_caller and channel.has_message()

    with Overseer() as overseer:
        while True:
            request, memory = channel.receive()
            if "stop" in request:
                continue
            # An earlier release of the program would take that for the reply.
            reports_compiling = "interval" in request
            try:
                with overseer.over_call(look, request.get("interval", LONGEST_INTERVAL)):
                    reply = kernel.answer(request, memory)
            except TimedOut:
                reply = {"status": "timed out", "poisoned": device != "cpu"}, []
            channel.send(*reply)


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


def main() -> None:
    target = sys.argv[1]
    serve(inherited_channel(), lambda: load_function(target))
