"""Sums of attention weights, as in differential attention's (softmax₁ − λ·softmax₂)·v.

A kernel is likely to run two attentions, and to round each output before it subtracts them. Where
they cancel, that error is far larger than any of the definition's own order of work.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from attncheck._own.operations import Kind
from attncheck._own.tape import Step, Tape, View

_BY_ELEMENT = (Kind.EXACT, Kind.CAST, Kind.POINTWISE)
# What may come between the sum and its product: casts, copies and masks.
_KEEPING = ("_to_copy", "clone", "tril", "masked_fill")


class Mixtures:
    """Follows one run of a tape."""

    def __init__(self, tape: Tape, read: Callable[[View], torch.Tensor]) -> None:
        self._tape = tape
        self._read = read
        self._exponentials: set[int] = set()
        self._weights: set[int] = set()
        # By buffer, and laid out like it.
        self._second_terms: dict[int, torch.Tensor] = {}

    def second_term(self, view: View) -> torch.Tensor | None:
        """With its sign, if the view holds a sum of weights."""
        flat = self._second_terms.get(view.buffer)
        return None if flat is None else flat.as_strided(view.shape, view.strides, view.offset)

    def follow(self, step: Step) -> None:
        """After the step has run."""
        result = step.results[0]
        if result is None or not self._tape.is_float(result):
            return
        are_weights = [view.buffer in self._weights for view in step.reads]
        if step.name in ("add", "sub") and are_weights == [True, True]:
            factor = step.kwargs.get("alpha", 1) * (1 if step.name == "add" else -1)
            self._keep(result, factor * self._read(step.reads[1]))
        elif step.name in _KEEPING and (term := self.second_term(step.reads[0])) is not None:
            self._keep(result, term.masked_fill(self._read(result) == 0, 0))
        if step.name in ("exp", "exp2"):
            self._exponentials.add(result.buffer)
        normalizes = step.name == "div" and step.reads[0].buffer in self._exponentials
        if (
            step.kind is Kind.SOFTMAX
            or normalizes
            or (step.kind in _BY_ELEMENT and any(are_weights))
        ):
            self._weights.add(result.buffer)

    def forget(self, buffer: int) -> None:
        self._second_terms.pop(buffer, None)

    def _keep(self, view: View, term: torch.Tensor) -> None:
        flat = term.new_zeros(self._tape.buffers[view.buffer].size)
        flat.as_strided(view.shape, view.strides, view.offset).copy_(term)
        self._second_terms[view.buffer] = flat
