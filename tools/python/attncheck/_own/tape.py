"""One call of the user's function, as a list of steps on flat buffers.

The function runs in its own types, so it may test them, and its casts show. A tensor is a view of
a buffer, so views need no steps, and aliases stay aliases.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any

import torch

from attncheck._own.operations import Kind


@dataclass(frozen=True)
class View:
    buffer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @property
    def size(self) -> int:
        return prod(self.shape)


@dataclass
class Buffer:
    dtype: torch.dtype  # as the function has it
    size: int
    device: torch.device
    contents: torch.Tensor | None = None  # at the start, of an input or a captured tensor
    # It depends on an input of the storage type. Tables, angles and f32 gates do not, and no
    # kernel is expected to round those to 16 bits.
    narrow: bool = False
    computed: bool = False  # by arithmetic, and not just moved or widened
    written: bool = False  # in place


@dataclass
class Step:
    operation: Any
    name: str
    kind: Kind
    args: Any  # with a View for each tensor
    kwargs: dict[str, Any]
    reads: list[View]
    results: list[View | None]
    in_place: bool
    narrow: bool
    computed_reads: list[bool]
    terms: int  # in each of its sums


@dataclass
class Tape:
    buffers: list[Buffer] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    inputs: dict[str, View] = field(default_factory=dict)
    outputs: dict[str, View] = field(default_factory=dict)
    work: float = 0

    def dtype_of(self, view: View) -> torch.dtype:
        return self.buffers[view.buffer].dtype

    def is_float(self, view: View) -> bool:
        return bool(self.dtype_of(view).is_floating_point)

    @cached_property
    def last_uses(self) -> dict[int, list[int]]:
        """By step, the buffers that nothing needs after it. Only for a finished tape."""
        last: dict[int, int] = {}
        for index, step in enumerate(self.steps):
            last |= {view.buffer: index for view in (*step.reads, *step.results) if view}
        for view in self.outputs.values():
            last.pop(view.buffer, None)
        uses: dict[int, list[int]] = {}
        for buffer, index in last.items():
            uses.setdefault(index, []).append(buffer)
        return uses

    @cached_property
    def decisions(self) -> dict[int, list[int]]:
        """By step, the results that a rounding can make jump, such as a comparison or a top-k."""
        used = {view.buffer for step in self.steps for view in step.reads}
        used |= {view.buffer for view in self.outputs.values()}
        found = {}
        for index, step in enumerate(self.steps):
            reads = zip(step.reads, step.computed_reads, strict=True)
            if not any(computed and self.is_float(view) for view, computed in reads):
                continue
            jumping = [
                position
                for position, view in enumerate(step.results)
                if view and view.buffer in used
                if step.kind is Kind.STEPWISE or not self.is_float(view)
            ]
            if jumping:
                found[index] = jumping
        return found

    def most_live_elements(self) -> int:
        live: set[int] = set()
        size = most = 0
        for index, step in enumerate(self.steps):
            new = {view.buffer for view in step.results if view} - live
            live |= new
            size += sum(self.buffers[buffer].size for buffer in new)
            most = max(most, size)
            size -= sum(self.buffers[b].size for b in self.last_uses.get(index, ()) if b in live)
        return most


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Over an operation's arguments."""
    if isinstance(value, list | tuple):
        return [map_leaves(function, item) for item in value]
    if isinstance(value, dict):
        return {key: map_leaves(function, item) for key, item in value.items()}
    return function(value)


def tensors_in(value: Any) -> list[torch.Tensor]:
    leaves: list[Any] = []
    map_leaves(leaves.append, value)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def is_outer_product(step: Step) -> bool:
    """As in `k[..., None] * v[..., None, :]`, which a chunked kernel forms in a matrix product."""
    result = step.results[0]
    if step.name != "mul" or len(step.reads) != 2 or result is None:
        return False
    return all(view.size < result.size for view in step.reads)
