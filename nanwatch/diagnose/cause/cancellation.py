"""Finds what makes ordinary values cancel exactly: it is whatever ends the cancelling when it is changed a little."""

from __future__ import annotations

import numpy as np

from ...replay.graph import Op, Value
from ..experiments import Experiments, ops_behind
from ..step_inputs import InputKind, StepInputs

SMALL_CHANGE = 0.01  # as a share of each element

_WHOLE_STEP = 200e6  # in elements; the time limit ends a larger experiment sooner
_ABSOLUTE_TOLERANCE = 1e-9
_RELATIVE_TOLERANCE = 1e-6


class Cancellation:
    """The part of a step that computes some elements, ready to run again on changed inputs."""

    def __init__(self, experiments: Experiments, step_inputs: StepInputs, value: Value, mask: np.ndarray) -> None:
        self._experiments = experiments
        self._value = value
        self._mask = mask

        ops = ops_behind(value, _WHOLE_STEP)
        inputs: list[Value] = []
        outputs: set[Value] = set()
        for op in ops:
            inputs.extend(op.inputs)
            outputs.update(op.outputs)
        self._ops = _after_the_batch(ops, step_inputs)

        # What enters these ops from outside, and the batch and the weights that they use.
        self.starts = [each for each in dict.fromkeys(inputs) if each not in outputs]
        self.batch = [each for each in [*self.starts, *outputs] if step_inputs.starts_the_batch(each)]
        self.weights = [each for each in self.starts if step_inputs.kind_of(each) is InputKind.WEIGHT]

    def ends_with_change_of(self, starts: set[Value], share: float = SMALL_CHANGE) -> bool:
        """Return whether any of the elements moves when these inputs are changed by up to that share."""
        before = self._experiments.at(self._value, self._mask)
        after = self._experiments.jittered(self._value, starts, self._ops, share).data[self._mask]
        tolerance = _ABSOLUTE_TOLERANCE + _RELATIVE_TOLERANCE * np.abs(before)
        return bool((np.abs(after - before) > tolerance).any())


def ops_from_batch_to(value: Value, step_inputs: StepInputs) -> list[Op]:
    """List the ops that must run again to compute a value from a changed batch."""
    return _after_the_batch(ops_behind(value, _WHOLE_STEP), step_inputs)


def _after_the_batch(ops: list[Op], step_inputs: StepInputs) -> list[Op]:
    """Leave out the ops that make the batch, since they would overwrite the changed one."""
    later = []
    for op in ops:
        if not any(step_inputs.starts_the_batch(output) for output in op.outputs):
            later.append(op)
    return later
