"""Holds what the walk back from a harmful value has found."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

from ...capture.registry import Registry
from ...framework.tensors import Tensor
from ...replay.graph import Value
from .derivatives import Derivative
from .propagation import BadResult


@dataclass(frozen=True, eq=False)
class Culprit:
    """What a non-finite value came from: an op, a datum or another rank. With none of these, `reason` says why."""

    trail: Sequence[BadResult]  # the ops that passed the value on, from its origin to the harm
    result: BadResult | None = None  # the op, with its output or gradient
    derivative: Derivative | None = None  # the op, if one of its higher derivatives failed
    datum: Value | None = None  # a value that no op computed: part of the batch, a weight or a table
    received: Value | None = None  # the result of a collective
    reason: str | None = None
    suspects: Sequence[BadResult] = ()  # with a `reason`, the ops that are still worth a test
    is_intended: bool = False  # an infinity that the program wrote on purpose, and that has not become NaN


def tensor_of_datum(datum: Value, registry: Registry) -> Tensor | None:
    """Find the program's tensor that holds a datum. If an op wrote the datum into a weight or buffer, it is that."""
    if datum.written_to is not None:
        target = datum.written_to()
        if registry.slot_of(target) is not None:
            return target
    return datum.original
