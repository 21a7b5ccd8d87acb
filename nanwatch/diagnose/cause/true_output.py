"""Computes what an op should have given where it gave NaN or Inf: its result in float64, or else its limit."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from ...core import traits
from ...core.arrays import FLOAT_TYPES, Array
from ...replay.graph import NAN, Op, Value
from ..ancestry import are_from_same_call
from ..blame.propagation import BadResult
from ..experiments import Experiments, InputChange, before_broadcast, can_rerun, is_real

ORDINARY = 1e6  # beyond this, or below its inverse, the input is to blame and not the kernel

_FAR = 1e30  # stands in for an infinity in an input
_AS_GOOD_AS_INFINITE = _FAR / 100  # in a result
_TINY_SHARE = 1e-12
_DIRECTIONS = 12
_RELATIVE_TOLERANCE = 1e-5
_ABSOLUTE_TOLERANCE = 1e-9
_DECIMALS = 9


def is_ordinary(elements: np.ndarray) -> bool:
    """Return whether the largest of the elements is neither huge nor tiny. Zeros and non-finite ones do not count."""
    sizes = np.abs(elements[np.isfinite(elements) & (elements != 0)])
    return not sizes.size or 1 / ORDINARY < sizes.max() < ORDINARY


def true_output(experiments: Experiments, result: BadResult, traced_ops: Sequence[Op]) -> float | None:
    """Compute the true result of the public function that the op is part of, at one of its non-finite elements.

    Return None if it has none that its type could hold.
    """
    ops = _ops_of_same_function(result.op, traced_ops)
    ops_with_inputs = [op for op in ops if op.inputs]
    is_single_op = len([op for op in ops_with_inputs if op.name not in traits.MOVERS]) == 1
    if is_single_op and result.op.name in traits.ARITHMETIC:
        return None
    output = result.value
    if not is_single_op:
        output = [op.outputs[0] for op in ops if op.outputs][-1]
    if not output.bad or not all(can_rerun(op) for op in ops):
        return None

    arguments = _real_arguments(ops)
    array = experiments.array(output)
    bad = array.bad()
    for value in arguments:
        if value.bad & NAN or not is_ordinary(experiments.at(value, before_broadcast(bad, value.shape))):
            return None

    worst = bad
    if output.bad & NAN:
        worst = np.isnan(array.data)
    position = np.unravel_index(worst.argmax(), bad.shape)
    wide = float(experiments.in_float64(output, ops_with_inputs).data[position])
    if np.isfinite(wide):
        _, largest = FLOAT_TYPES[output.dtype]
        if is_single_op and abs(wide) < largest:
            return wide
        return None
    if not output.bad & NAN:
        return None
    return _limit_at_nans(experiments, output, ops_with_inputs, arguments)


def _ops_of_same_function(op: Op, traced_ops: Sequence[Op]) -> list[Op]:
    """List the ops of the public function that this one is part of. An op that a layer runs stands alone."""
    if op.api is None:
        return [op]
    _, _, function_name = op.api.rpartition(".")
    if not function_name.islower():  # it is the name of a layer's class
        return [op]
    first = traced_ops.index(op)
    last = first
    while first > 0 and are_from_same_call(traced_ops[first - 1], op):
        first -= 1
    while last + 1 < len(traced_ops) and are_from_same_call(traced_ops[last + 1], op):
        last += 1
    return list(traced_ops[first : last + 1])


def _real_arguments(ops: list[Op]) -> set[Value]:
    """Collect the floating-point values that enter these ops from outside."""
    arguments: set[Value] = set()
    for op in ops:
        arguments.update(value for value in op.inputs if is_real(value))
    for op in ops:
        arguments.difference_update(value for value in op.outputs if value.producer is op)
    return arguments


def _limit_at_nans(experiments: Experiments, output: Value, ops: list[Op], arguments: set[Value]) -> float | None:
    """Approach the arguments from several directions. Return the limit at the first NaN, if every NaN has one."""
    nans = np.isnan(experiments.array(output).data)
    approach = _random_approach(experiments, arguments)
    nearby = np.array([experiments.in_float64(output, ops, approach).data[nans] for _ in range(_DIRECTIONS)])
    limits = np.where(np.abs(nearby) > _AS_GOOD_AS_INFINITE, np.sign(nearby) * np.inf, nearby)
    if np.isinf(limits).any() and not any(value.bad for value in arguments):  # finite inputs at a true singularity
        return None
    if not np.allclose(limits, limits[0], _RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE):
        return None
    return float(np.round(limits[0, 0], _DECIMALS))


def _random_approach(experiments: Experiments, arguments: set[Value]) -> InputChange:
    """Return a change that makes zeros tiny and infinities huge, each by a random factor of its own."""

    def change(value: Value, array: Array) -> Array:
        if value not in arguments:
            return array
        data = array.data
        factors = 10 ** experiments.random.uniform(-1, 1, data.shape)
        moved = np.where(data == 0, factors / _FAR, data * (1 + _TINY_SHARE * factors))
        return Array(np.where(np.isinf(data), np.sign(data) * _FAR * factors, moved), "float64")

    return change
