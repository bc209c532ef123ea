"""The roundings of one member of an ensemble.

A member really rounds, but to a grid of its own: the format's, stretched by a factor from 1 to 2.
So, as in a kernel, equal values get equal errors, a second rounding changes nothing, and a sum can
stall. Across members each value's error is random.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from attncheck._own.native import cpp, type_name

# Noise must stand clear of f64's own rounding, so an f64 kernel is held to this.
FINEST_UNIT = 2.0**-46
# One step of the function stands for a few of a kernel, some of them library functions.
FEW = 4
# `tiny` has room for 16 underflows, or for 2 where f16 is flushed, as in error_model.h.
UNDERFLOWS_IN_TINY = 16
FLUSHES_IN_TINY = 2
# Only f16 has a range so small that ordinary values leave it.
SMALL_RANGE = 2.0**16
# In units of f64's last bit: keeps a value that is on the grid from being truncated off it.
TRUNCATION_SLACK = 16


@dataclass(frozen=True)
class Format:
    unit: float
    tiny: float
    largest: float
    truncates: bool
    flushes: bool

    def times(self, factor: float) -> Format:
        # With fewer than three bits nothing is informative anyway.
        return replace(self, unit=min(self.unit * max(factor, 1), 0.125))


def coarsest(*formats: Format) -> Format:
    return max(formats, key=lambda one: one.unit)


class Precision:
    """A contract applied to one storage type, with a format for each role."""

    def __init__(self, contract: str, storage: torch.dtype) -> None:
        self.storage = storage
        self._native = cpp.Precision(contract, type_name(storage))
        self._types: dict[torch.dtype, Format] = {}
        self.operand = self._of_role("operand")
        self.query = self._of_role("query")
        self.summand = self._of_role("summand")
        self.score = self._of_role("score")
        self.accumulator = self._of_role("accumulator")
        self.state = self._of_role("state")
        self.tanh = self._of_role("tanh")
        self.intermediate = self._of_role("intermediate")
        self.exp = self._of_role("exp")
        self.values = self._of_role("values")
        self.arithmetic = self.accumulator.times(FEW)

    def of_type(self, dtype: torch.dtype) -> Format:
        if dtype not in self._types:
            self._types[dtype] = _format(self._native.of_type(type_name(dtype)))
        return self._types[dtype]

    def of_sum(self, terms: int) -> Format:
        """Roundings that all lean one way cost half a unit a term, on sums of half the size."""
        return self.accumulator.times(FEW + terms / 2)

    def of_terms(self, terms: int) -> Format:
        """A sum's random errors, as errors of its terms: they remain where the terms cancel."""
        return self.accumulator.times(FEW + math.sqrt(terms))

    def _of_role(self, role: str) -> Format:
        return _format(self._native.of_role(cpp.Role[role]))


def _format(native: Any) -> Format:
    unit = max(native.unit, FINEST_UNIT)
    return Format(unit, native.tiny, native.largest, native.truncates, native.flushes)


@dataclass(frozen=True)
class Rounder:
    precision: Precision
    stretch: float
    gain: float = 1  # on each error
    watches_range: bool = False  # of the wide formats too

    def always(self, x: torch.Tensor, to: Format) -> torch.Tensor:
        """Also a value that the format holds, since a kernel may have scaled it first."""
        dropped = _dropped_bits(to)
        rounded = x * self.stretch
        bits = rounded.view(torch.int64)
        bits += TRUNCATION_SLACK if to.truncates else 1 << (dropped - 1)
        bits &= -1 << dropped
        if self.watches_range or to.largest < SMALL_RANGE:
            _keep_in_range(rounded, x, to)
        rounded /= self.stretch
        if self.gain == 1:
            return rounded
        return torch.where(x.isfinite(), x + self.gain * (rounded - x), x)

    def if_inexact(self, x: torch.Tensor, to: Format) -> torch.Tensor:
        low_bits = x.view(torch.int64) & ((1 << _dropped_bits(to)) - 1)
        return torch.where(low_bits == 0, x, self.always(x, to))


def _dropped_bits(to: Format) -> int:
    """Of an f64. Truncating doubles the unit and keeps the bits."""
    return 53 + round(math.log2(to.unit)) - to.truncates


def _keep_in_range(rounded: torch.Tensor, x: torch.Tensor, to: Format) -> None:
    size = x.abs()
    if to.flushes:
        rounded.masked_fill_(size < to.tiny / FLUSHES_IN_TINY, 0)
    else:
        # Adding this leaves no bits below the smallest subnormal number, which is two underflows.
        shift = 3 * 2.0**52 * to.tiny / UNDERFLOWS_IN_TINY
        rounded.add_(shift).sub_(shift)
    # Within a factor of 2, a kernel's own order of work decides whether it overflows.
    rounded.mul_(torch.where(size > to.largest / 2, math.inf, 1.0))
