"""Reads a .pt file for the program, which starts this module."""

import importlib
import pickle
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from attncheck._arrays import LONG_NAMES, is_torch, pack
from attncheck._channel import Header, Parcel, inherited_channel

# Earlier ones let a crafted file corrupt memory even under weights_only (CVE-2026-24747).
FIRST_SAFE_PYTORCH = (2, 10)


def _entries_in(saved: Any, name: str, torch: Any) -> Iterator[tuple[str, Any]]:
    """Tensors and strings, under the names that np.savez would give them, dotted where nested."""
    is_list = isinstance(saved, list | tuple)
    if is_torch(saved):
        yield name, saved
    elif isinstance(saved, bool | int | float):
        yield name, torch.tensor(saved, dtype=torch.float64 if type(saved) is float else None)
    elif is_list and name and all(type(item) is int for item in saved):
        yield name, torch.tensor(saved, dtype=torch.int64)
    elif isinstance(saved, Mapping):
        for key, item in saved.items():
            yield from _entries_in(item, f"{name}.{key}" if name else str(key), torch)
    elif is_list:
        for index, item in enumerate(saved):
            yield from _entries_in(item, f"{name}.{index}" if name else f"arr_{index}", torch)
    elif saved is not None:
        yield name, saved.decode(errors="replace") if isinstance(saved, bytes) else str(saved)


def _import_torch() -> Any:
    try:
        return importlib.import_module("torch")
    except ImportError:
        raise ValueError(f"reading it needs PyTorch, which {sys.executable} lacks") from None


def _is_unsafe(version: str) -> bool:
    return tuple(map(int, re.findall(r"\d+", version)[:2])) < FIRST_SAFE_PYTORCH


def _read(path: str, torch: Any, parcel: Parcel) -> dict[str, str]:
    """Adds the tensors to the parcel, and returns the strings."""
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
    texts = {}
    for name, entry in _entries_in(saved, "", torch):
        if isinstance(entry, str):
            texts[name] = entry
            continue
        packed = pack(entry)
        if packed.dtype not in LONG_NAMES:
            raise ValueError(f"tensor '{name}': dtype {packed.dtype} is not supported")
        parcel.add(name, packed)
    return texts


def main() -> None:
    channel = inherited_channel()
    channel.receive()
    parcel = Parcel(memoryview(b""))
    reply: Header = {}
    try:
        torch = _import_torch()
        if _is_unsafe(str(torch.__version__)):
            reply["warning"] = (
                f"it is loaded by PyTorch {torch.__version__}. Before 2.10, a crafted file can run "
                "code even with weights_only=True. Upgrade, or open only files that you trust"
            )
        reply["texts"] = _read(sys.argv[1], torch, parcel)
    except ValueError as error:
        channel.send(reply | {"error": str(error)})
    else:
        channel.send(reply | {"tensors": parcel.entries}, parcel.parts)
