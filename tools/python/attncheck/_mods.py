"""score_mod and mask_mod: from the keywords to the parameters and tensors of a case."""

import functools
import importlib
import inspect
import json
import os
import struct
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from attncheck._arrays import pack

NAMES = ("score_mod", "mask_mod")
Functions = Mapping[str, Callable[..., Any]]


@dataclass
class Traced:
    expressions: dict[str, str] = field(default_factory=dict)
    captured: dict[str, Any] = field(default_factory=dict)

    def assignments(self) -> list[str]:
        return [f"{name}={text}" for name, text in self.expressions.items()]

    def write_captured(self, file: BinaryIO) -> None:
        """As safetensors."""
        arrays = {name: pack(tensor) for name, tensor in self.captured.items()}
        header, end = {}, 0
        for name, array in arrays.items():
            begin, end = end, end + array.memory.nbytes
            dtype = array.dtype.upper()
            header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": [begin, end]}
        text = json.dumps(header).encode()
        file.write(struct.pack("<Q", len(text)) + text)
        for array in arrays.values():
            file.write(array.memory)
        file.flush()

    def captured_in_memory(self) -> BinaryIO:
        """A file that cannot be left behind."""
        file = os.fdopen(os.memfd_create("captured"), "wb")
        self.write_captured(file)
        return file


def take_functions(options: MutableMapping[str, Any]) -> Functions:
    given = {name: options.pop(name, None) for name in NAMES}
    for name, function in given.items():
        if function is not None and not callable(function):
            raise TypeError(
                f"{name} is a function, not a {type(function).__name__}. An expression's text "
                f'goes in params={{"{name}": ...}}'
            )
    return {name: function for name, function in given.items() if function is not None}


def trace(functions: Functions) -> Traced:
    traced = Traced()
    for name, function in functions.items():
        tracing = importlib.import_module("attncheck._tracing")
        traced.expressions[name] = tracing.expression_of(name, function, traced.captured)
    return traced


def bind(kernel: Callable[..., Any], functions: Functions) -> tuple[Callable[..., Any], str]:
    """The kernel with those that it needs as arguments, and the keywords that `replay` then takes.

    A default is the kernel's own, and may be the very thing that is wrong.
    """
    if not functions:
        return kernel, ""
    try:
        parameters = inspect.signature(getattr(kernel, "forward", kernel)).parameters
    except ValueError:
        return kernel, ""
    needed = [p.name for p in parameters.values() if p.name in NAMES and p.default is p.empty]
    if not needed:
        return kernel, ""
    bound = functools.partial(kernel, **{name: functions.get(name) for name in needed})
    others = [p for p in parameters.values() if p.name not in needed]
    bound.__signature__ = inspect.Signature(others)  # type: ignore[attr-defined]
    return bound, "".join(f", {name}={_spelled(name, functions[name])}" for name in functions)


def _spelled(name: str, function: Callable[..., Any]) -> str:
    own = getattr(function, "__name__", "")
    return own if own.isidentifier() else name
