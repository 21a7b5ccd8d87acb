"""Runs a recorded step on the reference, op by op."""

from __future__ import annotations

import dataclasses

import numpy as np

from ..core.arrays import Array
from ..core.calls import OpCall, RerunResult
from ..replay.rerun import rerun, rerun_wide
from .recording import RecordedOp
from .rounding import comparable, wide

FLOAT64 = "float64"  # as a reference, this means the CPU in double precision


class Reference:
    """Holds the reference's own run of the step, in which each op gets the reference's earlier results.

    Where an op was not run, for example because it is random, both sides use the recorded value.
    """

    def __init__(self, against: str) -> None:
        self._against = against
        # Both are by the number of the value.
        self._values: dict[int, Array] = {}
        self._gradient_shifts: dict[int, np.ndarray] = {}  # the reference's gradient minus the recorded one

    def own_call(self, op: RecordedOp, recorded: OpCall) -> OpCall:
        """Return the recorded call of an op, with the reference's own inputs and seeds."""
        inputs = []
        for number, recorded_input in zip(op.node.inputs, recorded.inputs):
            own_input = self._values.get(number)
            if comparable(own_input, recorded_input):
                inputs.append(own_input)
            else:
                inputs.append(recorded_input)
        seeds = {index: self._own_gradient(op.node.outputs[index], seed) for index, seed in recorded.seeds.items()}
        return dataclasses.replace(recorded, inputs=inputs, seeds=seeds)

    def run(self, op: RecordedOp, own_call: OpCall, backward: bool) -> RerunResult:
        """Run one pass of an op, and remember its results for the ops that follow. May raise CannotRerun."""
        if self._against == FLOAT64:
            outcome = rerun_wide(own_call)
        else:
            outcome = rerun(own_call, self._against)
        if backward:
            self._remember_gradients(op, outcome)
        else:
            self._remember_outputs(op, outcome)
        return outcome

    def _own_gradient(self, number: int, recorded: Array) -> Array:
        """Return the reference's gradient of a value. It is the recorded one, if no difference has reached it."""
        shift = self._gradient_shifts.get(number)
        if shift is None or shift.shape != recorded.data.shape:
            return recorded
        data = np.asarray(wide(recorded) + shift)
        gradient = Array(data, data.dtype.name)
        if self._against == FLOAT64:
            return gradient
        return gradient.astype(recorded.dtype)

    def _remember_outputs(self, op: RecordedOp, outcome: RerunResult) -> None:
        for number, own, recorded in zip(op.node.outputs, outcome.outputs, op.outputs):
            if own is not None and recorded is not None:
                self._values[number] = own

    def _remember_gradients(self, op: RecordedOp, outcome: RerunResult) -> None:
        """Add up the differences in each input's gradient. Several ops may each give a value a part of its gradient."""
        for number, own, recorded in zip(op.node.inputs, outcome.gradients, op.gradients):
            if own is None or recorded is None or not comparable(own, recorded):
                continue
            with np.errstate(all="ignore"):
                shift = np.nan_to_num(wide(own) - wide(recorded), nan=0, posinf=0, neginf=0)
            self._gradient_shifts[number] = self._gradient_shifts.get(number, 0) + shift
