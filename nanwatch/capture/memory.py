"""Finds the weights and buffers whose memory a tensor shares, as `.data`, `detach()` and views do."""

from __future__ import annotations

import bisect
from typing import Iterable, NamedTuple

from ..framework import tensors
from ..framework.tensors import Tensor
from .inventory import TensorSlot, bound_tensors


class _Extent(NamedTuple):
    """The bytes from `start` up to `end`."""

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
    """Where the watched tensors lay when it was made. Paddle may move one, so each hit is checked again."""

    def __init__(self, slots: Iterable[TensorSlot]) -> None:
        placed = [(_Extent.of(tensor), slot) for slot, tensor in zip(*bound_tensors(slots))]
        placed.sort(key=lambda pair: pair[0])
        self._starts = [extent.start for extent, _ in placed]
        self._slots = [slot for _, slot in placed]

    def sharing(self, tensor: Tensor) -> list[TensorSlot]:
        """List the items whose memory the tensor covers, in whole or in part. A fused buffer covers many."""
        extent = _Extent.of(tensor)
        first = max(0, bisect.bisect_right(self._starts, extent.start) - 1)
        end = bisect.bisect_left(self._starts, extent.end)
        slots, found = bound_tensors(self._slots[first:end])
        return [slot for slot, each in zip(slots, found) if _Extent.of(each).overlaps(extent)]
