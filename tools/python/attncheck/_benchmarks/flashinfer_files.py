"""FlashInfer-Bench's definitions and workloads."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from attncheck._own import limits
from attncheck._own.native import load_tensor, type_name
from attncheck._own.probes import Inputs

_TYPES = {
    name: getattr(torch, name)
    for name in ("float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "bool")
    + ("int64", "int32", "int16", "int8")
}
# An earlier spelling.
_TYPES["float8_e4m3"] = torch.float8_e4m3fn
# The benchmark draws integers and 8-bit floats within these sizes.
LARGEST_INTEGER = 1024
LARGEST_FP8 = 2
# Enough of a UUID to tell a definition's workloads apart.
LABEL_LENGTH = 8
_KINDS = {
    dict: "an object",
    list: "a list",
    str: "text",
    int: "a whole number",
    bool: "true or false",
}


@dataclass
class Spec:
    axes: list[str] | None  # None for a scalar
    dtype: torch.dtype


@dataclass
class Operation:
    """What the benchmark calls a definition."""

    name: str
    constants: dict[str, int]
    inputs: dict[str, Spec]
    outputs: dict[str, Spec]
    reference: str


@dataclass
class Workload:
    label: str
    specs: dict[str, Spec]
    shapes: dict[str, list[int]]
    scalars: dict[str, Any]
    stored: dict[str, tuple[Path, str]]  # a file and a key

    def drawer(self, device: str) -> Callable[[int], Inputs]:
        def draw(_seed: int) -> Inputs:
            elements = sum(math.prod(shape) for shape in self.shapes.values())
            limits.require_memory(limits.BYTES_PER_INPUT_ELEMENT * elements, torch.device(device))
            return {name: self._input(name, device) for name in self.specs}

        return draw

    def _input(self, name: str, device: str) -> Any:
        if name in self.scalars:
            return self.scalars[name]
        spec, shape = self.specs[name], self.shapes[name]
        if name in self.stored:
            tensor = load_tensor(*self.stored[name])
            if list(tensor.shape) != shape or tensor.dtype != spec.dtype:
                raise ValueError(
                    f"{self.stored[name][0]} holds '{name}' as {type_name(tensor.dtype)} "
                    f"{list(tensor.shape)}, and {self.label} needs {type_name(spec.dtype)} {shape}"
                )
        else:
            tensor = _random(shape, spec.dtype)
        return tensor.item() if spec.axes is None else tensor.to(device)


def _random(shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    if dtype == torch.bool:
        return torch.rand(shape) < 0.5
    if not dtype.is_floating_point:
        largest = min(LARGEST_INTEGER, torch.iinfo(dtype).max + 1)
        return torch.randint(-largest, largest, shape, dtype=dtype)
    values = torch.randn(shape)
    return (values.clamp_(-LARGEST_FP8, LARGEST_FP8) if dtype.itemsize == 1 else values).to(dtype)


def read_json_values(path: Path) -> list[tuple[str, Any]]:
    """Each value of a JSON or JSONL file, after the words for its place."""
    data = path.read_bytes()
    if data.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is a pointer of Git LFS. Fetch the file with `git lfs pull`")
    values, decoder, position, line = [], json.JSONDecoder(), 0, 1
    try:
        text = data.decode(json.detect_encoding(data)).rstrip()
        while position < len(text):
            if text[position].isspace():
                end = position + 1
            else:
                value, end = decoder.raw_decode(text, position)
                values.append((f"{path}:{line}", value))
            line += text.count("\n", position, end)
            position = end
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not values:
        raise ValueError(f"{path} is empty")
    return values


def read_json_object(path: Path, what: str, telling_key: str) -> dict[str, Any]:
    (_, value), *others = read_json_values(path)
    if others or not isinstance(value, dict) or telling_key not in value:
        raise ValueError(
            f"{path} is no {what}, which is one object with '{telling_key}'. The order of the "
            "files is DEFINITION WORKLOADS SOLUTION"
        )
    return value


def field(record: Any, key: str, kind: type, place: object) -> Any:
    if not isinstance(record, dict) or type(record.get(key)) is not kind:
        raise ValueError(f"{place}: expected '{key}', as {_KINDS[kind]}")
    return record[key]


def read_definition(path: Path) -> Operation:
    record = read_json_object(path, "definition", "reference")
    axes = field(record, "axes", dict, path)
    constants = {
        name: _size(axis, "value", f"{path}, axis '{name}'")
        for name, axis in axes.items()
        if field(axis, "type", str, f"{path}, axis '{name}'") == "const"
    }
    inputs, outputs = (
        {
            name: _read_spec(spec, axes, f"{path}, '{name}'")
            for name, spec in field(record, side, dict, path).items()
        }
        for side in ("inputs", "outputs")
    )
    if not outputs or inputs.keys() & outputs.keys():
        raise ValueError(f"{path}: expected outputs, with other names than the inputs have")
    name, reference = (field(record, key, str, path) for key in ("name", "reference"))
    return Operation(name, constants, inputs, outputs, reference)


def _size(record: Any, key: str, place: str) -> int:
    size: int = field(record, key, int, place)
    if size < 0:
        raise ValueError(f"{place}: '{key}' is negative")
    return size


def _read_spec(record: Any, axes: dict[str, Any], place: str) -> Spec:
    dtype = field(record, "dtype", str, place)
    if dtype not in _TYPES:
        raise ValueError(f"{place}: {dtype} cannot be judged. Known: {', '.join(_TYPES)}")
    shape = None if record.get("shape") is None else field(record, "shape", list, place)
    for axis in shape or ():
        if not isinstance(axis, str) or axis not in axes:
            raise ValueError(f"{place}: the definition has no axis {axis!r}")
    return Spec(shape, _TYPES[dtype])


def read_workloads(
    path: Path, operation: Operation, root: Path | None, wanted: list[str]
) -> list[Workload]:
    """`wanted` are the starts of UUIDs. A file of traces repeats a workload for each solution."""
    records: dict[str, tuple[str, Any]] = {}
    others = set()
    for place, value in read_json_values(path):
        for trace in value if isinstance(value, list) else [value]:
            record = field(trace, "workload", dict, place)
            if (name := field(trace, "definition", str, place)) != operation.name:
                others.add(name)
                continue
            uuid = field(record, "uuid", str, place)
            if records.setdefault(uuid, (place, record))[1] != record:
                raise ValueError(
                    f"{place}: the workload {uuid} differs from that at {records[uuid][0]}"
                )
    if not records:
        found = ", ".join(sorted(others)) or "nothing"
        raise ValueError(f"{path} has workloads of {found}, and none of {operation.name}")
    for start in wanted:
        if not any(uuid.startswith(start) for uuid in records):
            raise ValueError(f"--workload: {path} has no UUID that starts with '{start}'")
    # A data set keeps its workloads two folders below its root.
    roots = [root] if root else [*path.absolute().parents, Path.cwd()]
    are_distinct = len({uuid[:LABEL_LENGTH] for uuid in records}) == len(records)
    return [
        _read_workload(
            record, uuid[:LABEL_LENGTH] if are_distinct else uuid, operation, roots, place
        )
        for uuid, (place, record) in records.items()
        if not wanted or uuid.startswith(tuple(wanted))
    ]


def _read_workload(
    record: Any, label: str, operation: Operation, roots: list[Path], place: str
) -> Workload:
    axes = field(record, "axes", dict, place)
    for name, size in operation.constants.items():
        if axes.get(name, size) != size:
            raise ValueError(f"{place}: the definition fixes '{name}' at {size}, not {axes[name]}")
    axes = axes | operation.constants
    shapes = {
        name: [_size(axes, axis, f"{place}, axes") for axis in spec.axes or ()]
        for name, spec in operation.inputs.items()
    }
    workload = Workload(label, operation.inputs, shapes, {}, {})
    for name, source in field(record, "inputs", dict, place).items():
        where = f"{place}, input '{name}'"
        kind = field(source, "type", str, where)
        if name not in operation.inputs:
            raise ValueError(f"{where}: the definition has only {', '.join(operation.inputs)}")
        if kind == "scalar":
            if not isinstance(source.get("value"), int | float):
                raise ValueError(f"{where}: expected 'value', as a number or true or false")
            workload.scalars[name] = source["value"]
        elif kind == "safetensors":
            file = _find(field(source, "path", str, where), roots, where)
            workload.stored[name] = (file, field(source, "tensor_key", str, where))
        elif kind != "random":
            raise ValueError(f"{where}: expected random, scalar or safetensors, found '{kind}'")
    return workload


def _find(file: str, roots: list[Path], place: str) -> Path:
    for root in roots:
        if (root / file).is_file():
            return root / file
    raise ValueError(f"{place}: {file} was not found. Name the data set's folder with --root")
