"""Reads a .pt file for the program, which starts this module."""

import importlib
import pickle
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from attncheck._arrays import LONG_NAMES, is_torch, pack
from attncheck._channel import Parcel, inherited_channel


def _tensors_in(saved: Any, name: str, torch: Any) -> Iterator[tuple[str, Any]]:
    """Under the names that np.savez would give them, dotted where nested."""
    if is_torch(saved):
        yield name, saved
    elif isinstance(saved, bool | int | float):
        yield name, torch.tensor(saved, dtype=torch.float64 if type(saved) is float else None)
    elif isinstance(saved, Mapping):
        for key, item in saved.items():
            yield from _tensors_in(item, f"{name}.{key}" if name else str(key), torch)
    elif isinstance(saved, list | tuple):
        for index, item in enumerate(saved):
            yield from _tensors_in(item, f"{name}.{index}" if name else f"arr_{index}", torch)


def _read(path: str) -> Parcel:
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        raise ValueError(f"reading it needs PyTorch, which {sys.executable} lacks") from None
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        # PyTorch's own message advises turning the protection off.
        culprit = re.search(r"GLOBAL (\S+)", str(error))
        raise ValueError(
            f"it holds {culprit[1] if culprit else 'something'}, which weights_only=True does "
            "not load. Save only tensors, as with torch.save(module.state_dict(), FILE)"
        ) from None
    except Exception as error:
        raise ValueError(f"truncated, damaged, or not from torch.save: {error}") from None
    parcel = Parcel(memoryview(b""))
    for name, tensor in _tensors_in(saved, "", torch):
        packed = pack(tensor)
        if packed.dtype not in LONG_NAMES:
            raise ValueError(f"tensor '{name}': dtype {packed.dtype} is not supported")
        parcel.add(name, packed)
    return parcel


def main() -> None:
    channel = inherited_channel()
    channel.receive()
    try:
        parcel = _read(sys.argv[1])
    except ValueError as error:
        channel.send({"error": str(error)})
    else:
        channel.send({"tensors": parcel.entries}, parcel.parts)
