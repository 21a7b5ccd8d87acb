"""Decides who is to blame at the end of the walk, where an infinity may have been written on purpose.

Masks and running minima hold infinities by design. Such an infinity is no cause. The op that misuses it is.
"""

from __future__ import annotations

from typing import Sequence

import numpy as np

from ...core import traits
from ...core.arrays import FLOAT_TYPES
from ...replay.graph import NAN, NEGINF, POSINF, NotKept, Op, Value
from .culprit import Culprit
from .propagation import BadResult

_NEARLY_ALL = 0.999  # of the largest number that a type can hold
_MAX_DISTINCT = 3  # the callers only ask whether a value holds one or two distinct numbers


def culprit_at_leaf(leaf: Value, trail: Sequence[BadResult], is_buffer: bool) -> Culprit:
    """Name the culprit when the walk has reached a value that is older than the trace."""
    if leaf.opaque:
        return Culprit(trail, reason=leaf.opaque)
    if leaf.bad & NAN:
        return Culprit(trail, datum=leaf)
    if not (is_buffer or _is_used_as_mask(leaf, trail) or _is_only_stored(leaf, trail)):
        return Culprit(trail, datum=leaf)
    misuse = _misuse_of_infinity(trail)
    if misuse is not None:
        return misuse
    return Culprit(trail, datum=leaf, is_intended=True)


def culprit_at_op(result: BadResult, trail: Sequence[BadResult]) -> Culprit:
    """Name the culprit when the walk has reached the op that made the non-finite value."""
    op = result.op
    value = result.value
    has_nan = bool(value.bad & NAN)
    if result.run is not None or (has_nan and op.computes_with_infinity):
        return Culprit(trail, result)

    is_from_argument = op.has_non_finite_attribute()
    if is_from_argument and _makes_a_batch(result, trail):
        return Culprit(trail, datum=value)

    to_nan = first_to_make_nan(trail)
    if has_nan or not (is_from_argument or _is_log_of_mask(op)):
        is_intended = to_nan is None and value.bad == NEGINF and _has_finite_mask(op)
        return Culprit(trail, result, is_intended=is_intended)

    fails_in_softmax = to_nan is not None and to_nan.op.name in traits.SOFTMAXES
    if op.name not in traits.MOVERS and not fails_in_softmax:
        is_intended = to_nan is None and (value.bad == NEGINF or _is_a_fill(op))
        return Culprit(trail, result, is_intended=is_intended)

    misuse = _misuse_of_infinity(trail)
    if misuse is not None:
        return misuse
    return Culprit(trail, result, is_intended=True)


def is_written_on_purpose(value: Value) -> bool:
    """Return whether a value's infinities begin in it, as those of a constant or a mask do."""
    op = value.producer
    if op is None:
        return not value.opaque and (value.label is None or value.bad == NEGINF)
    if op.has_non_finite_attribute():
        return True
    return value.bad == NEGINF and (_is_log_of_mask(op) or _has_finite_mask(op))


def first_to_make_nan(trail: Sequence[BadResult]) -> BadResult | None:
    """Find the first op on the trail that turned an infinity into NaN."""
    for result in trail:
        if result.turns_inf_into_nan:
            return result
    return None


def _makes_a_batch(result: BadResult, trail: Sequence[BadResult]) -> bool:
    """Return whether an op that writes a non-finite constant is making input data.

    Outside the model and outside the graph, writing NaN into a tensor is making a batch. An infinity is a constant of
    the formula, unless it is passed to the model or written into an existing tensor.
    """
    op = result.op
    value = result.value
    if op.in_model or op.in_backward or value.hooked:
        return False
    if value.bad & NAN:
        return True
    if not _reaches_an_argument(value, trail) and not op.spec.is_in_place:
        return False
    return not _is_used_as_mask(value, trail)


def _misuse_of_infinity(trail: Sequence[BadResult]) -> Culprit | None:
    """Blame the op that made NaN of an intended infinity, or else the first that computed with it."""
    to_nan = first_to_make_nan(trail)
    if to_nan is not None and to_nan.op.name not in traits.DENSE | traits.NORMS:
        return Culprit(trail, to_nan)
    for result in trail:
        if result.op.name not in traits.MASK_CARRIERS and not result.op.inner:
            return Culprit(trail, result, is_intended=to_nan is None)
    if to_nan is not None:
        return Culprit(trail, to_nan)
    return None


def _is_used_as_mask(value: Value, trail: Sequence[BadResult]) -> bool:
    to_nan = first_to_make_nan(trail)
    if to_nan is not None and to_nan.op.name in traits.SOFTMAXES:
        assert to_nan.source is not None
        if to_nan.source.bad == NEGINF:
            return True
    first_use = _first_computation(trail)
    if value.bad == POSINF:  # as on a table of distances
        return first_use in ("add", "add_n", "subtract") and _distinct_finite_numbers(value) == [0]
    if value.bad != NEGINF or first_use not in (None, "add", "add_n", "maximum"):
        return False
    return len(_distinct_finite_numbers(value)) <= 1


def _is_only_stored(leaf: Value, trail: Sequence[BadResult]) -> bool:
    """Return whether nothing computes with a constant, as when `to_tensor([inf])` resets a running minimum."""
    if _reaches_an_argument(leaf, trail) or _first_computation(trail) is not None:
        return False
    return len(_distinct_finite_numbers(leaf)) <= 1


def _first_computation(trail: Sequence[BadResult]) -> str | None:
    """Name the first op on the trail that does more than move elements."""
    for result in trail:
        if result.op.name not in traits.MOVERS:
            return result.op.name
    return None


def _reaches_an_argument(value: Value, trail: Sequence[BadResult]) -> bool:
    """Return whether the value, or something made from it, is passed to the model."""
    return bool(value.label) or any(result.value.label for result in trail)


def _is_log_of_mask(op: Op) -> bool:
    return op.name == "log" and _distinct_finite_numbers(op.inputs[0]) == [0, 1]


def _has_finite_mask(op: Op) -> bool:
    """Return whether the op computes with logits that are masked with `finfo.min`.

    They overflow under a temperature, and are then still masked.
    """
    if op.name not in traits.ARITHMETIC:
        return False
    return any(is_at_limit_of_type(value) for value in op.inputs if value.dtype in FLOAT_TYPES)


def is_at_limit_of_type(value: Value) -> bool:
    """Return whether a floating-point value holds the largest or the lowest finite number of its type."""
    _, largest = FLOAT_TYPES[value.dtype]
    return value.peak >= _NEARLY_ALL * largest


def _is_a_fill(op: Op) -> bool:
    """Return whether the op only fills a tensor with a constant, as `ones * inf` and `zeros + inf` do."""
    return all(_distinct_finite_numbers(value) in ([0], [1]) for value in op.inputs)


def _distinct_finite_numbers(value: Value) -> list[float]:
    """List the lowest few distinct finite numbers in a value. If it was not kept, the list matches no constant."""
    try:
        array = value.array()
    except NotKept:
        array = None
    if array is None:
        return [np.nan, np.nan]
    finite = array.data[~array.bad()]
    return np.unique(finite)[:_MAX_DISTINCT].tolist()
