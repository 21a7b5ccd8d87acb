"""Detects inputs or targets of a huge scale, which make the gradients too large for an ordinary learning rate."""

from __future__ import annotations

import contextlib

import numpy as np

from ....core import traits
from ....messages import say
from ....replay.graph import Op, Value
from ...ancestry import ancestor_values
from ...experiments import NoEvidence, is_real
from ...step_inputs import InputKind, StepInputs
from ..evidence import GrowthEvidence, OpEvidence
from ..explanation import CauseKind, Explanation
from .outlier import usual_peak

_HUGE = 30.0  # for the largest element of a usual sample
_PLAUSIBLE_DATA = 1e6
_MIN_GRADIENT = 0.01  # as a share of that element
_SQUARES = ("square", "pow", "multiply")


def detect(evidence: GrowthEvidence) -> Explanation | None:
    step = evidence.step
    if step is None or not evidence.has_diverged or evidence.incident.run_history.has_rate_risen:
        return None
    for op in step.traced_ops:
        message_id = _use_of_batch(op, step)
        if message_id is None:
            continue
        for value in op.inputs:
            with contextlib.suppress(NoEvidence):
                usual = _huge_size(value, op, step)
                if usual is not None and not (message_id == "huge_target" and _was_met_at_once(usual, step)):
                    name = step.step_inputs.name_of_batch_behind(value)
                    return evidence.explain(
                        CauseKind.BATCH, message_id, op, name, target=name or say("a_target"), usual=usual
                    )
    return None


def _use_of_batch(op: Op, step: OpEvidence) -> str | None:
    """Return the id of the sentences, if the size of the op's inputs decides the size of the updates."""
    if not any(step.step_inputs.depends_on(value, InputKind.WEIGHT) for value in op.inputs):
        return None
    if op.name == "subtract" and any(_is_square(each) for each in op.outputs[0].consumers):
        return "huge_target"
    is_product = op.name in traits.DENSE or op.name == "multiply"
    if is_product and not step.incident.run_history.has_adaptive_optimizer and not _is_normalized(op):
        return "huge_input"
    return None


def _was_met_at_once(target: float, step: OpEvidence) -> bool:
    """Return whether the model gave outputs of the targets' size at once, as with a bias set to their mean."""
    points = step.incident.run_history.points
    return bool(points) and points[0].output > target / 2 and abs(points[0].loss) < target


def _is_square(op: Op) -> bool:
    return op.name in _SQUARES and len(op.inputs) == 1


def _is_normalized(op: Op) -> bool:
    """Return whether the op's result goes straight into a normalization, perhaps after a bias or an activation."""
    value = op.outputs[0]
    while len(value.consumers) == 1 and value.consumers[0].outputs:
        (consumer,) = value.consumers
        if consumer.name in traits.NORMS:
            return True
        if consumer.name not in traits.MOVERS | {"add", "relu"}:
            return False
        value = consumer.outputs[0]
    return False


def _huge_size(value: Value, op: Op, step: OpEvidence) -> float | None:
    """Return the usual size of a sample, if the value is data and that size is huge."""
    step_inputs = step.step_inputs
    kind = step_inputs.kind_of(value) & ~(InputKind.TABLE | InputKind.RANDOM)
    if kind != InputKind.BATCH or not is_real(value) or value.peak < _HUGE or value.bad:
        return None
    usual = usual_peak(np.abs(step.experiments.array(value).data))
    if usual < _HUGE:
        return None
    # What the program computes from the model's outputs with NumPy looks like the batch, and grows with the weights.
    was_huge_at_first = step.incident.run_history.first_gradient >= _MIN_GRADIENT * usual
    if was_huge_at_first:
        return usual
    # The scale may also have changed during the run. An elementwise product may have been scaled down again.
    if op.name != "multiply" and usual <= _PLAUSIBLE_DATA and _is_surely_data(value, step_inputs):
        return usual
    return None


def _is_surely_data(value: Value, step_inputs: StepInputs) -> bool:
    return any(step_inputs.is_surely_batch(each) for each in ancestor_values([value]))
