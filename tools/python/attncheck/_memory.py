"""Where a function's tensors lie during a call, and what its earlier calls have left behind."""

import itertools
from dataclasses import dataclass, field
from typing import Any

from attncheck._arrays import Arrays, pack
from attncheck._autograd import Tensors
from attncheck._channel import Header


@dataclass
class _Place:
    memory: memoryview
    block: Any  # the same on the CPU, or its copy on the device
    tensors: Tensors = field(default_factory=dict)


@dataclass
class _Scattered:
    """Pieces that follow each other in a request, and lie far apart for the function."""

    block: Any
    pieces: list[tuple[slice, slice]]  # in the request, and in the block


class CallMemory:
    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays
        self._series = 0
        self._places: dict[int, _Place] = {}
        self._results: list[tuple[str, Any]] = []
        self._scattered: list[_Scattered] = []
        self._place: _Place | None = None

    def load(self, request: Header, memory: memoryview) -> Tensors:
        """The tensors of a request, by name."""
        series = request.get("series", 0)
        if series != self._series:
            self._series, self._places, self._results = series, {}, []
        place = self._places.get(request["place"]) if series else None
        if place is None or len(place.memory) != len(memory):
            place = _Place(memory, self._arrays.upload(memory))
        else:
            place.block[:] = self._arrays.upload(memory)
        if series:
            self._places[request["place"]] = place
        self._place, self._scattered = place, []
        for slot in request["inputs"] + request["outputs"]:
            place.tensors[slot["name"]] = self._tensor(place, slot)
        return dict(place.tensors)

    def read(self) -> memoryview:
        """The bytes as they are now, laid out as in the request."""
        assert self._place is not None
        for far in self._scattered:
            for near, apart in far.pieces:
                self._place.block[near] = far.block[apart]
        self._arrays.download(self._place.block, self._place.memory)
        return self._place.memory

    def release(self) -> None:
        self._place, self._scattered = None, []

    def keep(self, results: Tensors) -> None:
        """As a caller may, until the series ends."""
        if self._series:
            self._results += results.items()

    def earlier_calls(self) -> list[tuple[str, bytes]]:
        """What the current call must not change, each with the complaint if it does."""
        held = [
            (
                f"it overwrote the '{name}' that an earlier call returned. Return new memory, or "
                f"take '{name}' as an argument and write to that",
                bytes(pack(array).memory),
            )
            for name, array in self._results
        ]
        for place in self._places.values():
            if place is not self._place:
                self._arrays.download(place.block, place.memory)
                held.append(("it wrote to the tensors of an earlier call", bytes(place.memory)))
        return held

    def _tensor(self, place: _Place, slot: Header) -> Any:
        block = (
            self._scatter(place, slot)
            if "apart" in slot
            else place.block[slot["begin"] : slot["end"]]
        )
        tensor = self._arrays.view(block, slot["dtype"], slot["shape"], slot["strides"])
        earlier = place.tensors.get(slot["name"])
        return tensor if earlier is None else self._arrays.updated_in_place(earlier, tensor)

    def _scatter(self, place: _Place, slot: Header) -> Any:
        size = (slot["end"] - slot["begin"]) // slot["pieces"]
        starts = zip(range(slot["begin"], slot["end"], size), itertools.count(0, slot["apart"]))
        pieces = [(slice(near, near + size), slice(far, far + size)) for near, far in starts]
        block = self._arrays.sparse_block(pieces[-1][1].stop)
        for near, far in pieces:
            block[far] = place.block[near]
        self._scattered.append(_Scattered(block, pieces))
        return block
