"""Finds the weights and buffers whose memory a tensor shares, as `.data`, `detach()` and views do."""

from __future__ import annotations

import bisect
from operator import itemgetter
from typing import Iterable, NamedTuple

from ..framework import tensors
from ..framework.tensors import Tensor
from .inventory import TensorSlot, bound_tensors


class _Extent(NamedTuple):
    """Stands for the bytes from `start` up to `end`."""

    start: int
    end: int

    @classmethod
    def of(cls, tensor: Tensor) -> _Extent:
        start = tensors.address(tensor)
        if not start:
            return cls(0, 0)
        return cls(start, start + tensors.size_of(tensor))

    def overlaps(self, other: _Extent) -> bool:
        return self.start < other.end and other.start < self.end


class MemoryMap:
    """Remembers where the watched tensors were when it was made. Paddle may move one, so each hit is checked again."""

    def __init__(self, slots: Iterable[TensorSlot]) -> None:
        bound_slots, found = bound_tensors(slots)
        placed = [(_Extent.of(tensor), slot) for slot, tensor in zip(bound_slots, found)]
        placed.sort(key=itemgetter(0))
        self._starts = [extent.start for extent, _ in placed]
        self._slots = [slot for _, slot in placed]

    def sharing(self, tensor: Tensor) -> list[TensorSlot]:
        """List the slots whose memory overlaps the tensor's. A fused buffer overlaps many."""
        extent = _Extent.of(tensor)
        first = max(0, bisect.bisect_right(self._starts, extent.start) - 1)
        end = bisect.bisect_left(self._starts, extent.end)
        slots, candidates = bound_tensors(self._slots[first:end])
        return [slot for slot, candidate in zip(slots, candidates) if _Extent.of(candidate).overlaps(extent)]
