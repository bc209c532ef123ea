"""What a function returns, as tensors by name."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from attncheck._kernel import BadResult


def named_outputs(result: Any, names: Sequence[str] | None = None) -> dict[str, torch.Tensor]:
    """Without `names`, a tuple's items are called out, out1, out2 and so on."""
    if isinstance(result, Mapping):
        outputs = {str(name): value for name, value in result.items() if value is not None}
        if names is not None and len(outputs) == len(names) and not outputs.keys() & set(names):
            outputs = dict(zip(names, outputs.values(), strict=True))
    else:
        items = _flattened(result)
        if names is not None and len(items) != len(names):
            raise BadResult(f"it returned {len(items)} results, and not {', '.join(names)}")
        numbered = [f"out{position or ''}" for position in range(len(items))]
        outputs = dict(zip(names or numbered, items, strict=True))
    for name, value in outputs.items():
        if isinstance(value, bool | int | float):
            wide = torch.float64 if isinstance(value, float) else None
            outputs[name] = torch.tensor(value, dtype=wide)
        elif not isinstance(value, torch.Tensor):
            raise BadResult(f"'{name}' is a {type(value).__name__}, not a tensor")
    return outputs


def _flattened(result: Any) -> list[Any]:
    if isinstance(result, tuple | list):
        return [leaf for item in result for leaf in _flattened(item)]
    return [] if result is None else [result]
