"""What a wrong result looks like, as far as that can be said without knowing the operation."""

from __future__ import annotations

import math
from typing import Any

import torch

from attncheck._own.ensemble import Allowance
from attncheck._own.native import cpp

# A picture has at most this many cells each way.
MOST_CELLS = 64
# A factor is named if it explains this share of the squared error.
EXPLAINED = 0.9


def describe_errors(name: str, got: torch.Tensor, allowance: Allowance) -> list[str]:
    got, expected = got.double(), allowance.expected
    judged = expected.isfinite() & ~allowance.budget.isnan()
    got, expected = got[judged], expected[judged]
    if missing := int(got.isnan().sum()):
        return [f"{missing} elements of {name} are NaN, as they are if they are never written"]
    if not got.any():
        return [f"{name} is all zeros"]
    factor = float((got * expected).sum() / expected.square().sum())
    left, whole = (got - factor * expected).square().sum(), (got - expected).square().sum()
    # A factor near 0 fits any result that is unrelated to the answer.
    if left < (1 - EXPLAINED) * whole and abs(factor) > 1 - EXPLAINED:
        return [f"{name} is about {factor:.4g} times the reference's"]
    return []


def picture_errors(name: str, got: torch.Tensor, allowance: Allowance) -> list[Any]:
    """Error over budget by row and channel, and the largest over the other axes."""
    if got.ndim < 2 or got.numel() == 0:
        return []
    got, expected = got.double(), allowance.expected
    shares = ((got - expected).abs() / allowance.budget).nan_to_num(math.inf, math.inf)
    shares.masked_fill_((got == expected) | allowance.budget.isnan(), 0)
    plane = shares.reshape(-1, *got.shape[-2:]).amax(0)
    steps = [math.ceil(size / MOST_CELLS) for size in plane.shape]
    cells = torch.nn.functional.max_pool2d(plane[None], steps, ceil_mode=True)[0]
    axes = zip(("row", "channel"), steps, cells.shape, strict=True)
    rows, columns = (cpp.PictureAxis(axis, 0, step, count) for axis, step, count in axes)
    return [cpp.Picture(f"{name}: error over budget", "share", rows, columns, cells.tolist())]
