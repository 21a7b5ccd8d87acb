"""Follows a huge value back through the largest input of each op, for as long as that input is large."""

from __future__ import annotations

from typing import NamedTuple

from ...core import traits
from ...replay.graph import Op, Value
from ..experiments import is_real
from ..step_inputs import StepInputs
from .failing_input import FailingInput, FailureMode

LARGE = 100.0
VERY_LARGE = 1e4


class LargestInputs(NamedTuple):
    """Where a value got its size."""

    start: Value | None  # the input of the step, if it was already large there
    amplifier: Op  # the earliest op that gave a large result, or else the culprit
    products: int  # how many matrix products and convolutions lie on the way
    ops: list[Op]  # all that gave a large result, the earliest first


def follow_largest_inputs(failing: FailingInput, culprit: Op, step_inputs: StepInputs) -> LargestInputs:
    value = failing.value
    amplifier = culprit
    products = 0
    ops: list[Op] = []
    while failing.mode is FailureMode.HUGE and value.peak >= LARGE:
        if value.producer is None or step_inputs.starts_the_batch(value):
            return LargestInputs(value, amplifier, products, ops)
        amplifier = value.producer
        ops.insert(0, amplifier)
        if amplifier.name in traits.DENSE:
            products += 1
        inputs = [each for each in [*amplifier.inputs, *amplifier.inner.values()] if is_real(each)]
        if not inputs:
            break
        value = max(inputs, key=lambda each: each.peak)
    return LargestInputs(None, amplifier, products, ops)
