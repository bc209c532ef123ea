"""A solution of FlashInfer-Bench: its sources are written to a folder, and loaded or compiled."""

from __future__ import annotations

import importlib
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from attncheck._benchmarks.flashinfer_files import Operation, field, read_json_object
from attncheck._own.calls import Entry
from attncheck._own.isolation import NotLoaded
from attncheck._own.probes import Inputs

_PACKAGE = "flashinfer_solution"
_IN_PYTHON = ("python", "triton", "tilelang")
_COMPILED = ("cpp", "cuda")
_BINDINGS = ("tvm-ffi", "torch")
_HOST_SUFFIXES = (".c", ".cc", ".cpp", ".cxx")


@dataclass
class Solution:
    """Plain data, since the solution's process gets it."""

    folder: str  # of its sources
    file: str
    function: str
    language: str
    binding: str
    takes_outputs: bool | None  # None where its file does not say
    inputs: list[str]
    outputs: list[str]


def unpack_solution(path: Path, operation: Operation, folder: Path) -> Solution:
    spec: dict[str, Any]
    if path.suffix == ".py":
        spec = {"language": "python", "entry_point": "main.py::run"}
        sources = {"main.py": path.read_bytes()}
    else:
        record = read_json_object(path, "solution", "sources")
        if (name := field(record, "definition", str, path)) != operation.name:
            raise ValueError(f"{path} solves {name}, and not {operation.name}")
        spec, sources = field(record, "spec", dict, path), _read_sources(record, path)
    language, binding = field(spec, "language", str, path).lower(), spec.get("binding") or "tvm-ffi"
    for value, known in ((language, _IN_PYTHON + _COMPILED), (binding, _BINDINGS)):
        if value not in known:
            raise ValueError(f"{path}: expected one of {', '.join(known)}, found '{value}'")
    file, _, function = field(spec, "entry_point", str, path).partition("::")
    if not function or str(Path(file)) not in sources:
        raise ValueError(f"{path}: expected 'entry_point' as FILE::FUNCTION, in one of its sources")
    takes_outputs = None
    if "destination_passing_style" in spec:
        takes_outputs = field(spec, "destination_passing_style", bool, path)

    package = folder / _PACKAGE
    for name, content in sources.items():
        (package / name).parent.mkdir(parents=True, exist_ok=True)
        (package / name).write_bytes(content)
    names = (list(operation.inputs), list(operation.outputs))
    return Solution(str(package), file, function, language, binding, takes_outputs, *names)


def _read_sources(record: dict[str, Any], path: Path) -> dict[str, bytes]:
    sources = {}
    for source in field(record, "sources", list, path):
        name = Path(field(source, "path", str, f"{path}, sources"))
        if name.is_absolute() or ".." in name.parts or not name.parts:
            raise ValueError(f"{path}: the source '{name}' lies outside the solution's folder")
        if str(name) in sources:
            raise ValueError(f"{path} has two sources called '{name}'")
        sources[str(name)] = field(source, "content", str, f"{path}, '{name}'").encode()
    return sources


def load_solution(fields: dict[str, Any]) -> Entry:
    """In the solution's own process."""
    solution = Solution(**fields)
    module = _import(solution) if solution.language in _IN_PYTHON else _compile(solution)
    if not callable(function := getattr(module, solution.function, None)):
        raise NotLoaded(f"{solution.file} has no function '{solution.function}'")
    written = solution.outputs if _takes_outputs(solution, function) else []

    def call(inputs: Inputs, outputs: dict[str, torch.Tensor]) -> Any:
        return function(*inputs.values(), *(outputs[name] for name in written))

    return Entry(call, written)


def _import(solution: Solution) -> Any:
    # Its files import each other as parts of a package, or by their own names.
    sys.path[:0] = [str(Path(solution.folder).parent), solution.folder]
    parts = Path(solution.file).with_suffix("").parts
    return importlib.import_module(".".join([_PACKAGE, *parts]))


def _compile(solution: Solution) -> Any:
    folder = Path(solution.folder)
    host = [str(path) for path in sorted(folder.rglob("*")) if path.suffix in _HOST_SUFFIXES]
    cuda = [str(path) for path in sorted(folder.rglob("*.cu"))]
    if (cuda or solution.language == "cuda") and not torch.cuda.is_available():
        raise NotLoaded("it needs a GPU, and there is none")
    # A process that replaces a crashed one finds the library there.
    build = folder.parent / "build"
    build.mkdir(exist_ok=True)
    common = {"extra_include_paths": [str(folder)], "build_directory": str(build)}
    if solution.binding == "torch":
        extensions = importlib.import_module("torch.utils.cpp_extension")
        return extensions.load(
            _PACKAGE, host + cuda, with_cuda=solution.language == "cuda", **common
        )
    builder = importlib.import_module("tvm_ffi.cpp")
    return builder.load(_PACKAGE, cpp_files=host, cuda_files=cuda, **common)


def _takes_outputs(solution: Solution, function: Callable[..., Any]) -> bool:
    """Solutions that are older than `destination_passing_style` return their outputs."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return solution.takes_outputs is not False
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    if any(p.kind is p.VAR_POSITIONAL for p in parameters):
        return solution.takes_outputs is not False
    needed = sum(p.default is p.empty for p in positional)
    takes_outputs = solution.takes_outputs
    if takes_outputs is None:
        takes_outputs = needed > len(solution.inputs)
    passed = solution.inputs + (solution.outputs if takes_outputs else [])
    if not needed <= len(passed) <= len(positional):
        raise NotLoaded(
            f"{solution.function} takes {len(positional)} arguments, but would get "
            f"{', '.join(passed)}. See destination_passing_style"
        )
    return takes_outputs
