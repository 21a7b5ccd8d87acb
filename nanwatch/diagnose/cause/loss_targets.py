"""Checks the targets of a loss against what Paddle's documentation asks of them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...core import traits
from ...replay.graph import Op, Value
from ..ancestry import ancestor_values
from ..experiments import Experiments, is_real
from ..step_inputs import InputKind, StepInputs

_RANGE_TOLERANCE = 0.01
_SUM_TOLERANCE = 0.1
_SLIGHT = 0.5  # resizing a mask can take its values this far outside 0 to 1
_VALUES_BEHIND_COMPLEMENT = 5
_LOGARITHMS = ("log", "logsigmoid", "log1p")


class BrokenTarget(NamedTuple):
    """Describes targets that a loss is not defined for."""

    op: Op
    target: Value
    rule: str  # the id of the sentences
    number: float  # the worst element, or the worst sum
    mask: np.ndarray  # the elements of the op's result that such targets enter
    is_slight: bool = False


def broken_target_of(op: Op, experiments: Experiments, step_inputs: StepInputs) -> BrokenTarget | None:
    """Check the targets of an op, if it is a loss or a term of a binary cross entropy that is written out."""
    if op.name == "multiply":
        target = _target_of_written_out_term(op, experiments, step_inputs)
        if target is None:
            return None
        return _outside_range(op, target, experiments)
    if len(op.inputs) < 2 or not is_real(op.inputs[1]):
        return None
    target = op.inputs[1]
    if op.name in traits.LOSSES_OF_PROBABILITIES and not _has_log_target(op):
        return _outside_range(op, target, experiments)
    if op.name in traits.LOSSES_OF_DISTRIBUTIONS:
        return _outside_range(op, target, experiments) or _wrong_sum(op, target, experiments)
    return None


def _has_log_target(op: Op) -> bool:
    args, _ = op.arguments
    return op.name == "kldiv_loss" and args[-1] is True


def _target_of_written_out_term(op: Op, experiments: Experiments, step_inputs: StepInputs) -> Value | None:
    """Return `y` if the op computes `(1 - y) * log(...)`."""
    logarithms = [value for value in op.inputs if value.producer is not None and value.producer.name in _LOGARITHMS]
    factors = [value for value in op.inputs if not step_inputs.depends_on(value, InputKind.WEIGHT)]
    if len(logarithms) != 1 or len(factors) != 1 or factors == logarithms:
        return None
    (factor,) = factors
    for value in ancestor_values([factor])[1:_VALUES_BEHIND_COMPLEMENT]:
        if value.shape == factor.shape and np.allclose(
            1 - experiments.array(value).data, experiments.array(factor).data
        ):
            return value
    return None


def _outside_range(op: Op, target: Value, experiments: Experiments) -> BrokenTarget | None:
    data = experiments.array(target).data
    excess = np.where(np.isfinite(data), np.maximum(data - 1, -data), 0)
    if op.name == "sigmoid_cross_entropy_with_logits":
        args, _ = op.arguments
        ignore_index = args[-1]
        excess = np.where(data == ignore_index, 0, excess)
    mask = excess > _RANGE_TOLERANCE
    if not mask.any():
        return None
    number = float(data.ravel()[excess.argmax()])
    return BrokenTarget(op, target, "target_range", number, mask, is_slight=bool(excess.max() < _SLIGHT))


def _wrong_sum(op: Op, target: Value, experiments: Experiments) -> BrokenTarget | None:
    args, _ = op.arguments
    axis = args[-1]
    sums = experiments.array(target).data.sum(axis=axis, keepdims=True, dtype="float64")
    errors = np.where(np.isfinite(sums) & (sums != 0), np.abs(sums - 1), 0)  # a row of zeros is padding
    mask = errors > _SUM_TOLERANCE
    if not mask.any():
        return None
    return BrokenTarget(op, target, "target_sum", float(sums.ravel()[errors.argmax()]), mask)
