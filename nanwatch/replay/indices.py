"""Keeps an experiment from making a kernel read or write outside its memory.

Many kernels do not check the indices, lengths and counts that they are given, nor the sizes of their other inputs.
A kernel that gets values which the program never gave it can corrupt the heap, or make the GPU unusable for the rest
of the process.
"""

from __future__ import annotations

from typing import Mapping, Sequence

import numpy as np

from ..core import traits
from ..framework import tensors
from .graph import Op, Value


def is_integer(value: Value) -> bool:
    return value.dtype.startswith(("int", "uint"))


def index_positions(op: Op) -> list[int]:
    """List the positions of the inputs that the op's kernel may use to address memory."""
    if op.name in traits.COMPUTES_WITH_INTEGERS:
        return []
    first = 0
    if op.name in traits.PICKERS or op.name in traits.MOVERS:
        first = 1  # their first input is the data that they move
    return [position for position in range(first, len(op.inputs)) if is_integer(op.inputs[position])]


class Precedent:
    """Remembers the shapes and integers that an op ran on in the real step. It stays valid after the trace closes."""

    def __init__(self, op: Op) -> None:
        self._name = op.name
        self._shapes = [value.shape for value in op.inputs]
        self._indices = {position: op.inputs[position].kept for position in index_positions(op)}

    def covers(self, shapes: Sequence[list[int]], new_integers: Mapping[int, np.ndarray]) -> bool:
        """Return whether the op is as safe on inputs of these shapes, with these integers by input position."""
        if len(shapes) != len(self._shapes) or not self._covers_shapes(shapes):
            return False
        for position in self._indices:
            if position in new_integers and not self._covers_integers(position, new_integers[position]):
                return False
        return True

    def _covers_shapes(self, shapes: Sequence[list[int]]) -> bool:
        changed = {position for position, shape in enumerate(shapes) if shape != self._shapes[position]}
        if not changed or self._name in traits.INDEXES_WITHIN_ROWS:
            return True
        # It is safe to take another number of elements from the same table.
        reads_a_table = self._name in traits.PICKERS or self._name == "embedding"
        return reads_a_table and changed.issubset(self._indices)

    def _covers_integers(self, position: int, integers: np.ndarray) -> bool:
        kept = self._indices[position]
        if kept is None:
            return False
        known = tensors.to_host(kept).data
        if self._name not in traits.INDEXERS:  # counts and offsets must also agree with each other
            return np.array_equal(known, integers)
        # A known negative index, such as a label to ignore, does not show that any other negative one is safe.
        unknown = np.setdiff1d(integers, known)
        is_in_range = (unknown >= 0) & (unknown < known.max(initial=0))
        return bool(is_in_range.all())
