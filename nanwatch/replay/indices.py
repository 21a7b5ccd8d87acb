"""Keeps an experiment inside its memory.

Many kernels take indices, lengths and counts on trust, and with them the sizes of their other inputs. One that is
given what the program never gave it can corrupt the heap, or end the process's use of a GPU.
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
    """Those of its inputs that its kernel may use to address memory."""
    if op.name in traits.COMPUTES_WITH_INTEGERS:
        return []
    first = 1 if op.name in traits.PICKERS | traits.MOVERS else 0  # their first input is what they move
    return [position for position, value in enumerate(op.inputs) if position >= first and is_integer(value)]


class Precedent:
    """The shapes and integers that an op ran on in the real step. It outlives the trace."""

    def __init__(self, op: Op) -> None:
        self._name, self._shapes = op.name, [value.shape for value in op.inputs]
        self._indices = {position: op.inputs[position].kept for position in index_positions(op)}

    def covers(self, shapes: Sequence[list[int]], made_up: Mapping[int, np.ndarray]) -> bool:
        """Whether the op is as safe on inputs of these shapes, with these integers by position."""
        if len(shapes) != len(self._shapes) or not self._covers_shapes(shapes):
            return False
        return all(self._covers_integers(position, made_up[position]) for position in self._indices.keys() & made_up)

    def _covers_shapes(self, shapes: Sequence[list[int]]) -> bool:
        changed = {position for position, shape in enumerate(shapes) if shape != self._shapes[position]}
        if self._name in traits.PICKERS | {"embedding"} and changed <= self._indices.keys():
            return True  # fewer elements from the same table
        return not changed or self._name in traits.INDEXES_WITHIN_ROWS

    def _covers_integers(self, position: int, integers: np.ndarray) -> bool:
        if self._indices[position] is None:
            return False
        known = tensors.to_host(self._indices[position]).data
        if self._name not in traits.INDEXERS:  # counts and offsets must also agree with each other
            return np.array_equal(known, integers)
        new = np.setdiff1d(integers, known)  # a negative one, such as a label to ignore, vouches for no other
        return bool(((new >= 0) & (new < known.max(initial=0))).all())
