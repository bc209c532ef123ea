"""The Δ = grad_out·out of a flash backward pass, which takes it from the rounded output.

The definition sums Δ over the keys, where the terms may cancel though those over the channels do
not. Autograd's gradient of the weights is the product grad_out·vᵀ, so its factors give the output.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from attncheck._own.tape import Step, View

_PRODUCTS = ("mm", "bmm")
# What may come between that product and the softmax's backward step.
_KEEPING = ("_to_copy", "clone")


def _is_row_major(view: View) -> bool:
    return bool(torch.empty_strided(view.shape, view.strides, device="meta").is_contiguous())


class Deltas:
    """Follows one run of a tape."""

    def __init__(self, read: Callable[[View], torch.Tensor]) -> None:
        self._read = read
        # By the buffer that holds their product in row-major order.
        self._factors: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def follow(self, step: Step) -> None:
        """After the step has run."""
        result = step.results[0]
        if result is None:
            return
        self.forget(result.buffer)
        if step.in_place or step.name not in _PRODUCTS + _KEEPING or not _is_row_major(result):
            return
        if step.name in _PRODUCTS:
            self._factors[result.buffer] = (self._read(step.args[0]), self._read(step.args[1]))
        elif factors := self._factors_of(step.reads[0]):
            self._factors[result.buffer] = factors

    def forget(self, buffer: int) -> None:
        self._factors.pop(buffer, None)

    def error(
        self,
        gradient: View,
        weights: torch.Tensor,
        rounded: Callable[[torch.Tensor], torch.Tensor],
    ) -> torch.Tensor | None:
        """For each row of the last axis. None if the weights' gradient is no such product."""
        factors = self._factors_of(gradient)
        if factors is None:
            return None
        grad_out, values = factors[0], factors[1].mT
        out = weights.reshape(*grad_out.shape[:-1], weights.shape[-1]) @ values
        return (grad_out * (rounded(out) - out)).sum(-1).reshape(*weights.shape[:-1], 1)

    def _factors_of(self, view: View) -> tuple[torch.Tensor, torch.Tensor] | None:
        factors = self._factors.get(view.buffer)
        if factors is None or not view.shape or not _is_row_major(view):
            return None
        rows, columns = factors[0].shape[:-1].numel(), factors[1].shape[-1]
        return factors if view.shape[-1] == columns and view.size == rows * columns else None
