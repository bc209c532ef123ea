"""A kernel in a process of its own: both ends of the connection."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import io
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from attncheck._channel import COMPILING, Channel
from attncheck._garbage import NO_GLIBC_CACHE
from attncheck._kernel import describe_exception
from attncheck._overseer import Overseer, interval_for, seconds_for_compiling
from attncheck._own.absent import what_is_absent
from attncheck._own.calls import Entry, LocalKernel, Reply, Request, hang

PR_SET_PDEATHSIG = 1
# For a process that has closed its socket to end, so that its own status can be told.
SECONDS_TO_END = 2
# Loading may compile an extension, which takes minutes.
SECONDS_TO_LOAD = 300
STANDARD_ERROR = 2


class NotLoaded(Exception):
    """The kernel's process could not make a function of it."""


class IsolatedKernel:
    """`load(*arguments)` runs in the new process, which never learns the seed or the reference."""

    def __init__(self, load: Callable[..., Entry], arguments: list[Any], untrusted: bool) -> None:
        self._setup = {
            "module": load.__module__,
            "load": load.__name__,
            "arguments": arguments,
            "untrusted": untrusted,
            "threads": torch.get_num_threads(),
        }
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> IsolatedKernel:
        return self

    def __exit__(self, *_details: object) -> None:
        self._stop()

    def call(self, request: Request, seconds: float) -> Reply:
        """Raises NotLoaded."""
        try:
            message = _saved(request)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise ValueError(f"the inputs cannot be sent to another process: {error}") from None
        if self._process is None:
            self._start(seconds)
        try:
            header, payload = self._ask({"interval": interval_for(seconds)}, message, seconds)
            outputs = torch.load(io.BytesIO(payload), weights_only=True)
            if header["status"] == "lost":
                # The next call gets a new process, and so a new context.
                self._stop()
            return Reply(outputs=outputs, **header)
        except TimeoutError:
            self._stop()
            return hang(seconds)
        except ConnectionError:
            how = self._ending()
        except Exception as error:
            self._stop()
            how = f"it damaged its process's reply: {error}"
        return Reply("lost", kind=how, message=how)

    def _start(self, seconds: float) -> None:
        self._socket, theirs = socket.socketpair()
        variables = {"OMP_WAIT_POLICY": "passive", **os.environ}
        # The kernel's file imports what it would here.
        variables["PYTHONPATH"] = os.pathsep.join(sys.path)
        variables["GLIBC_TUNABLES"] = NO_GLIBC_CACHE
        variables["PYTHONDONTWRITEBYTECODE"] = "1"
        code = f"from {__name__} import serve; serve({theirs.fileno()})"
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", code],
                stdin=subprocess.DEVNULL,
                stdout=STANDARD_ERROR,
                pass_fds=[theirs.fileno()],
                env=variables,
                start_new_session=True,
            )
        try:
            greeting, _ = self._ask(self._setup, b"", max(seconds, SECONDS_TO_LOAD))
        except TimeoutError:
            self._stop()
            raise NotLoaded(f"it did not load in {max(seconds, SECONDS_TO_LOAD):g} s") from None
        except ConnectionError:
            raise NotLoaded(f"it did not load: {self._ending()}") from None
        if "error" in greeting:
            self._stop()
            raise NotLoaded(greeting["error"])

    def _ask(self, header: dict[str, Any], payload: bytes, seconds: float) -> tuple[Any, Any]:
        self._socket.settimeout(seconds)
        channel = Channel(self._socket)
        channel.send(header, [memoryview(payload)])
        begun = time.monotonic()
        while (message := channel.receive())[0] == COMPILING:
            if time.monotonic() - begun > seconds_for_compiling(seconds):
                raise TimeoutError
        return message

    def _ending(self) -> str:
        assert self._process is not None
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(SECONDS_TO_END)
        status = self._process.returncode
        self._stop()
        if status is None:
            return "it closed its process's connection"
        if status < 0:
            return f"it crashed with signal {-status} ({signal.strsignal(-status)})"
        return f"it exited with status {status}"

    def _stop(self) -> None:
        if self._process is not None:
            # With whatever it has started.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._socket.close()
            self._process = None


def _saved(value: Any) -> bytes:
    stream = io.BytesIO()
    torch.save(value, stream)
    return stream.getvalue()


def serve(descriptor: int) -> None:
    """The main function of the kernel's process."""
    # It must not outlive a judge that is killed.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    os.set_inheritable(descriptor, False)
    channel = Channel(socket.socket(fileno=descriptor))
    with contextlib.suppress(ConnectionError):
        setup, _ = channel.receive()
        torch.set_num_threads(setup["threads"])
        # Starts those threads, which would else be taken for the first call's own.
        torch.ones(1 << 20).exp_()
        try:
            load = getattr(importlib.import_module(setup["module"]), setup["load"])
            kernel = LocalKernel(load(*setup["arguments"]), setup["untrusted"])
        except (Exception, SystemExit) as error:
            channel.send({"error": _why_not_loaded(error)})
            return
        channel.send({})
        _answer_requests(channel, kernel)


def _answer_requests(channel: Channel, kernel: LocalKernel) -> None:
    def look(compiling: bool) -> bool:
        if compiling:
            channel.send(COMPILING)
        return False

    with Overseer() as overseer:
        while True:
            header, payload = channel.receive()
            request = torch.load(io.BytesIO(payload), weights_only=False)
            with overseer.over_call(look, header["interval"]):
                reply = vars(kernel.answer(request))
            outputs = _saved(reply.pop("outputs"))
            channel.send(reply, [memoryview(outputs)])


def _why_not_loaded(error: BaseException) -> str:
    if isinstance(error, NotLoaded):
        return str(error)
    return f"{what_is_absent(error) or 'it did not load'}: {describe_exception(error)[1]}"
