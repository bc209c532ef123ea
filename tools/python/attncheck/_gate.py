"""check and replay. The program runs the gate, and this process is the worker for a function."""

from __future__ import annotations

import contextlib
import inspect
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import TYPE_CHECKING, Any

from attncheck import _runner
from attncheck._channel import Channel
from attncheck._mods import Functions, bind, take_functions, trace
from attncheck._options import CheckOptions, File, Impl, ReplayOptions, to_words
from attncheck._own.header import read_record
from attncheck._program import environment, find_program
from attncheck._report import Report, make_report
from attncheck._worker import serve

if TYPE_CHECKING:
    from typing_extensions import Unpack

# After Ctrl-C, for the cases in progress and the report.
SECONDS_TO_STOP = 5
# The options that take no value.
FLAGS = ("gradients", "large", "untrusted")


def check(impl: Impl | Iterable[Impl] = (), **options: Unpack[CheckOptions]) -> Report:
    """Runs the gate on a function, or on implementations by their names for --impl.

    The keywords are the options of `attncheck check`. With `reference` and `inputs`, a PyTorch
    function of your own is the definition. Bad usage raises ValueError.
    """
    return _runner.current.check(_run_gate, impl, dict(options))


def _run_gate(impl: Impl | Iterable[Impl], options: dict[str, Any]) -> Report:
    reference, inputs = options.pop("reference", None), options.pop("inputs", None)
    if reference is not None or inputs is not None:
        from attncheck._own import api

        return api.check(impl, reference, inputs, options)
    return _run_command(["check"], impl, options, CheckOptions.__annotations__)


def replay(
    file: File, impl: Impl | Iterable[Impl] = (), **options: Unpack[ReplayOptions]
) -> Report:
    """Reruns a saved counterexample."""
    return _runner.current.note(rerun(file, impl, dict(options)))


def rerun(file: File, impl: Impl | Iterable[Impl], options: dict[str, Any]) -> Report:
    reference = options.pop("reference", None)
    if reference is not None or read_record(Path(file)) is not None:
        from attncheck._own import api

        return api.replay(Path(file), impl, reference, options)
    command = ["replay", str(Path(file).absolute())]
    return _run_command(command, impl, options, ReplayOptions.__annotations__)


class Selection:
    """Implementations by name. The first may be a function, which this process then serves."""

    def __init__(self, impl: Impl | Iterable[Impl], mods: Functions | None = None) -> None:
        chosen = [impl] if isinstance(impl, str) or callable(impl) else list(impl)
        self.names = [item for item in chosen if isinstance(item, str)]
        functions = [item for item in chosen if not isinstance(item, str)]
        if len(functions) > 1 or not all(map(callable, functions)):
            raise TypeError("expected names of implementations, and at most one function")
        self.function = functions[0] if functions else None
        self._replay_function = ""
        if self.function is not None:
            own_name = getattr(self.function, "__name__", type(self.function).__name__)
            self.function, keywords = bind(self.function, mods or {})
            file = _defining_file(self.function, own_name)
            self.names.insert(0, f"py:{file}:{own_name}" if file else f"py:{own_name}")
            if not file:
                self._replay_function = own_name if own_name.isidentifier() else "function"
                self._replay_function += keywords

    def move_to_own_process(self) -> None:
        if self._replay_function:
            raise ValueError(
                "untrusted=True runs a kernel in a process of its own, which cannot load this "
                "function. Define it at the top level of a module other than the main script, or "
                'pass it by name, as "py:FILE:FUNCTION"'
            )
        self.function = None

    def serve(self, connection: socket.socket) -> None:
        if (function := self.function) is not None:
            name = self._replay_function
            serve(Channel(connection), lambda: function, in_caller=True, replay_function=name)


def _defining_file(function: Callable[..., Any], name: str) -> str | None:
    """Where py:FILE:FUNCTION would find this very function, if anywhere."""
    module = inspect.getmodule(function)
    # Loading a script again would run whatever else it does.
    if module is None or module.__name__ == "__main__" or vars(module).get(name) is not function:
        return None
    file = getattr(module, "__file__", None)
    if not file or (module.__package__ and "_pytest" not in repr(module.__loader__)):
        return module.__name__
    path = Path(file)
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _run_command(
    command: list[str],
    impl: Impl | Iterable[Impl],
    options: Mapping[str, Any],
    known: Collection[str],
) -> Report:
    options = dict(options)
    mods = take_functions(options)
    words = to_words(options, known)
    # A counterexample holds its expressions.
    traced = trace(mods if command == ["check"] else {})
    if traced.expressions:
        words["param"] = words.get("param", []) + traced.assignments()
    flags = [f"--{flag}" for flag in FLAGS if words.pop(flag, None) and options[flag]]
    selection = Selection(impl, mods)
    variables = environment()
    if "--untrusted" in flags and selection.function is not None:
        selection.move_to_own_process()
        # Its file imports what it did here.
        variables["PYTHONPATH"] = os.pathsep.join(sys.path)
    program = find_program()
    ours, theirs = socket.socketpair()
    ours.setblocking(True)
    theirs.setblocking(True)
    # Unlike a temporary file, a pipe cannot be left behind.
    read_end, write_end = os.pipe()
    pipe_name = f"/dev/fd/{write_end}"
    words = {"impl": selection.names, "report": [pipe_name]} | words
    with ThreadPoolExecutor(2) as readers, ours, os.fdopen(read_end, "rb") as pipe:
        with (
            theirs,
            os.fdopen(write_end, "wb"),
            os.fdopen(os.dup(2), "wb") as last_resort,
            traced.captured_in_memory() if traced.captured else contextlib.nullcontext() as file,
        ):
            passed = [theirs.fileno(), last_resort.fileno()]
            if selection.function is not None:
                words["caller"] = [str(descriptor) for descriptor in passed]
            if file is not None:
                passed.append(file.fileno())
                words.setdefault("captured", []).append(f"/dev/fd/{file.fileno()}")
            arguments = [
                word for name in words for value in words[name] for word in (f"--{name}", value)
            ]
            process = subprocess.Popen(
                [program, *command, *flags, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[*passed, write_end],
                env=variables,
                encoding="utf-8",
                errors="replace",
            )
        piped = readers.submit(pipe.read)
        streams = readers.submit(process.communicate)
        try:
            selection.serve(ours)
            text, complaints = streams.result()
        except BaseException:
            process.terminate()
            if wait([streams], SECONDS_TO_STOP).not_done:
                process.kill()
            raise
        json_text = piped.result()

    if not text:
        raise _error_of(process.returncode, complaints)
    print(complaints, end="", file=sys.stderr)
    if words["report"] != [pipe_name]:
        json_text = Path(words["report"][0]).read_bytes()
    return make_report(text.replace(f"report: {pipe_name}\n", ""), json_text)


def _error_of(status: int, complaints: str) -> Exception:
    message = complaints.strip().removeprefix("attncheck: ")
    if status < 0:
        return RuntimeError(f"the attncheck program was ended by signal {-status}. {message}")
    return ValueError(message.removesuffix("\nRun with --help for more information."))
