"""The C++ side: contracts, the judge, the report and tensor files."""

import importlib
from pathlib import Path
from typing import Any

import torch

from attncheck._arrays import SHORT_NAMES
from attncheck._cases import _array_like, _lend
from attncheck._program import find_program

# It explains a missing system library, which the import would only name.
find_program()
cpp: Any = importlib.import_module("attncheck._native")


def type_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    return SHORT_NAMES.get(name, name)


def verdict(outcome: str, reason: str = "", symptom: str = "") -> Any:
    """A judgement that needs no scores."""
    return cpp.Judgement(outcome, as_text(reason), as_text(symptom))


def as_text(message: str) -> str:
    """Without the lone surrogates that stand for a file name's stray bytes."""
    return message.encode(errors="replace").decode()


def save_tensors(path: Path, tensors: dict[str, torch.Tensor], metadata: dict[str, str]) -> None:
    cpp.save_tensors(str(path), _lend(tensors), metadata)


def load_tensor(path: Path, name: str) -> torch.Tensor:
    return _array_like(torch.empty(0), *cpp.load_tensor(str(path), name))
