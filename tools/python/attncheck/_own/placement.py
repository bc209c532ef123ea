"""A tensor in memory of its own, between guard zones."""

from __future__ import annotations

from collections.abc import Sequence

import torch

# Bound before a kernel loads, which may patch the module.
from torch import equal

from attncheck._pages import new_pages

# As wide as an allocator's alignment, so that the tensor keeps that.
GUARD_BYTES = 256
# All ones: a NaN in every floating type.
MARK = 0xFF
# Rows of a sliced view still start on 16 bytes, as vector loads need.
PADDING_BYTES = 16


class Placed:
    def __init__(
        self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> None:
        steps = zip(shape, strides, strict=True)
        span = 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in steps)
        size = 2 * GUARD_BYTES + span * dtype.itemsize
        if device.type == "cpu":
            self._block = torch.frombuffer(new_pages(size), dtype=torch.uint8)
        else:
            self._block = torch.empty(size, dtype=torch.uint8, device=device)
        self._block.fill_(MARK)
        # Through DLPack it gets a storage of its own, which starts where it does.
        inside = torch.from_dlpack(self._block[GUARD_BYTES:]).view(dtype)
        self.tensor = inside.as_strided(shape, strides)
        self._layout = self._current_layout()
        self._before = self._block.clone()

    @classmethod
    def holding(cls, tensor: torch.Tensor, strides: Sequence[int] | None = None) -> Placed:
        placed = cls(tensor.shape, strides or tensor.stride(), tensor.dtype, tensor.device)
        placed.refill(tensor)
        return placed

    def fits(self, tensor: torch.Tensor) -> bool:
        layout = (tensor.shape, tensor.stride(), tensor.dtype)
        return self._layout == self._current_layout() and layout == self._layout[1:]

    def refill(self, tensor: torch.Tensor) -> None:
        # Of an expanded axis, only one copy is there to write to.
        first = tuple(slice(None if stride else 1) for stride in self.tensor.stride())
        self.tensor.detach()[first].copy_(tensor[first])
        self._before.copy_(self._block)

    def is_unchanged(self) -> bool:
        return self._layout == self._current_layout() and bool(equal(self._block, self._before))

    def guards_are_intact(self) -> bool:
        ends = (slice(GUARD_BYTES), slice(-GUARD_BYTES, None))
        return all(equal(self._block[end], self._before[end]) for end in ends)

    def holds(self, tensor: torch.Tensor) -> bool:
        start = self._block.data_ptr()
        return bool(tensor.numel() > 0 and start <= tensor.data_ptr() < start + len(self._block))

    def _current_layout(self) -> tuple[object, ...]:
        return self.tensor.data_ptr(), self.tensor.shape, self.tensor.stride(), self.tensor.dtype


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(torch.empty(shape, device="meta").stride())


def untidy_strides(tensor: torch.Tensor, turn: int) -> tuple[int, ...]:
    """Rows cut from wider ones, or two leading axes swapped in memory. Channels stay adjacent."""
    shape = list(tensor.shape)
    if not tensor.is_floating_point() or len(shape) < 2:
        return tuple(tensor.stride())
    if turn % 2 == 0 or len(shape) < 3:
        shape[-1] += PADDING_BYTES // tensor.element_size()
        return dense_strides(shape)
    shape[-3], shape[-2] = shape[-2], shape[-3]
    *outer, rows, heads, channels = dense_strides(shape)
    return (*outer, heads, rows, channels)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A copy, in which NaN equals NaN."""
    copy = tensor.detach().resolve_neg().clone(memory_format=torch.contiguous_format)
    return copy.reshape(-1).view(torch.uint8)


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.dtype == b.dtype and a.shape == b.shape and bool(equal(as_bytes(a), as_bytes(b)))
