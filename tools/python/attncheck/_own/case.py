"""One set of inputs with what is expected of it, and its file."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch

from attncheck._own.calls import Request
from attncheck._own.definition import Backward
from attncheck._own.ensemble import Allowance, Allowances
from attncheck._own.header import ENTRY, read_record
from attncheck._own.native import load_tensor, save_tensors, type_name
from attncheck._own.probes import Inputs

FORMAT = 1
_PARTS = ("expected", "budget", "sigma", "magnitude")


class Answers(Protocol):
    def names(self) -> list[str]: ...

    def allowances(self, contract: str, dtypes: dict[str, torch.dtype]) -> Allowances: ...


@dataclass
class Case:
    probe: str
    graded: bool
    storage: torch.dtype
    request: Request
    types: dict[str, list[torch.dtype]]  # that each output may have
    answers: Answers
    label: str = ""  # of its workload
    backward: Backward | None = None
    gradients: Answers | None = None

    def describe(self) -> str:
        words = [self.label] if self.label else []
        for name, value in self.request.inputs.items():
            if isinstance(value, torch.Tensor):
                words.append(f"{name}=[{','.join(map(str, value.shape))}]")
            elif isinstance(value, bool | int | float | str | None):
                words.append(f"{name}={value}")
        return " ".join(words)


@dataclass
class Counterexample:
    case: Case
    violated: str
    contract: str
    # A result may be left from an earlier call, so a replay makes that call first.
    earlier: Request | None
    allowances: Allowances  # under `contract`, of the outputs and any gradients


@dataclass
class StoredAnswers:
    contract: str
    stored: Allowances

    def names(self) -> list[str]:
        return list(self.stored)

    def allowances(self, contract: str, dtypes: dict[str, torch.dtype]) -> Allowances:
        if contract != self.contract:
            raise ValueError(
                f"the file has budgets for {self.contract}. For {contract}, pass reference= too"
            )
        return self.stored


def save(example: Counterexample, folder: Path) -> Path:
    case = example.case
    tensors: dict[str, torch.Tensor] = {}
    record: dict[str, Any] = {
        "format": FORMAT,
        "property": example.violated,
        "contract": example.contract,
        "probe": case.probe,
        "graded": case.graded,
        "storage": _long_name(case.storage),
        "types": {name: list(map(_long_name, types)) for name, types in case.types.items()},
        "request": _store_request(case.request, "", tensors),
        "earlier": example.earlier and _store_request(example.earlier, "earlier.", tensors),
        "rows": {name: one.independent_rows for name, one in example.allowances.items()},
    }
    if case.backward is not None:
        record["differentiated"] = case.backward.names
        tensors["grad_out"] = case.backward.grad_out
    for name, allowance in example.allowances.items():
        tensors |= {f"{part}.{name}": getattr(allowance, part) for part in _PARTS}
    text = json.dumps(record)
    sums = [float(tensor.double().nan_to_num(0, 0, 0).sum()) for tensor in tensors.values()]
    digest = hashlib.sha256(f"{text}{sums}".encode()).hexdigest()[:8]
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"reference-{digest}.safetensors"
    save_tensors(path, tensors, {ENTRY: text})
    return path


def load(path: Path, device: torch.device) -> Counterexample:
    if (text := read_record(path)) is None:
        raise ValueError(f"{path} is no counterexample of reference= or of a benchmark")
    try:
        record = json.loads(text)
        if record["format"] != FORMAT:
            raise ValueError(f"{path}: this release reads format {FORMAT}, not {record['format']}")
        return _from_record(record, path, device)
    except (json.JSONDecodeError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(f"{path}: its replay record is damaged: {error!r}") from None


def _from_record(record: dict[str, Any], path: Path, device: torch.device) -> Counterexample:
    allowances = {
        name: Allowance(
            **{part: load_tensor(path, f"{part}.{name}") for part in _PARTS}, independent_rows=rows
        )
        for name, rows in record["rows"].items()
    }
    gradients = {name: one for name, one in allowances.items() if name.startswith("grad.")}
    outputs = {name: one for name, one in allowances.items() if name not in gradients}
    case = Case(
        probe=record["probe"],
        graded=record["graded"],
        storage=_type_called(record["storage"]),
        request=_load_request(record["request"], "", path, device),
        types={name: list(map(_type_called, types)) for name, types in record["types"].items()},
        answers=StoredAnswers(record["contract"], outputs),
    )
    if "differentiated" in record:
        case.backward = Backward(record["differentiated"], load_tensor(path, "grad_out").to(device))
        case.gradients = StoredAnswers(record["contract"], gradients)
    earlier = record["earlier"] and _load_request(record["earlier"], "earlier.", path, device)
    return Counterexample(case, record["property"], record["contract"], earlier, allowances)


def _long_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _type_called(name: str) -> torch.dtype:
    dtype = getattr(torch, name)
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"{name} is no type")
    return dtype


def _store_request(request: Request, prefix: str, tensors: dict[str, torch.Tensor]) -> Any:
    inputs = {name: _store(value, prefix + name, tensors) for name, value in request.inputs.items()}
    outputs = {name: [shape, _long_name(dtype)] for name, (shape, dtype) in request.outputs.items()}
    plain = {name: getattr(request, name) for name in ("may_write", "may_alias", "turn")}
    return {"inputs": inputs, "outputs": outputs, **plain}


def _load_request(record: Any, prefix: str, path: Path, device: torch.device) -> Request:
    inputs: Inputs = {
        name: _load(value, prefix + name, path, device) for name, value in record["inputs"].items()
    }
    outputs = {
        name: (tuple(shape), _type_called(dtype))
        for name, (shape, dtype) in record["outputs"].items()
    }
    return Request(inputs, outputs, record["may_write"], record["may_alias"], turn=record["turn"])


def _store(value: Any, name: str, tensors: dict[str, torch.Tensor]) -> Any:
    """An argument as JSON, with its tensors put aside. Raises ValueError for what is not data."""
    if isinstance(value, torch.Tensor):
        # As bytes, any of PyTorch's 8-bit floats can be stored.
        tensors[name] = value.view(torch.uint8) if value.element_size() == 1 else value
        order = sorted(range(value.ndim), key=lambda axis: -value.stride(axis))
        return {"tensor": {"dtype": _long_name(value.dtype), "order": order}}
    if isinstance(value, list | tuple):
        items = [_store(item, f"{name}.{at}", tensors) for at, item in enumerate(value)]
        return {"list" if isinstance(value, list) else "tuple": items}
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {
            "dict": {key: _store(item, f"{name}.{key}", tensors) for key, item in value.items()}
        }
    if isinstance(value, torch.dtype):
        return {"dtype": _long_name(value)}
    if isinstance(value, bool | int | float | str | None):
        return {"value": value}
    raise ValueError(f"'{name}' is a {type(value).__name__}, which a file cannot hold")


def _load(record: Any, name: str, path: Path, device: torch.device) -> Any:
    ((kind, value),) = record.items()
    if kind == "tensor":
        tensor = load_tensor(path, name).view(_type_called(value["dtype"]))
        laid_out = torch.empty_permuted(
            tensor.shape, value["order"], dtype=tensor.dtype, device=device
        )
        return laid_out.copy_(tensor)
    if kind in ("list", "tuple"):
        items = [_load(item, f"{name}.{at}", path, device) for at, item in enumerate(value)]
        return items if kind == "list" else tuple(items)
    if kind == "dict":
        return {key: _load(item, f"{name}.{key}", path, device) for key, item in value.items()}
    return _type_called(value) if kind == "dtype" else value


def describe_types(types: list[torch.dtype]) -> str:
    return " or ".join(dict.fromkeys(map(type_name, types)))
