"""Measures how some elements of a term act on the loss, by running the ops after the term again."""

from __future__ import annotations

import numpy as np

from ...core.arrays import Array
from ...replay.graph import Op, Value
from ..experiments import Experiments, NoEvidence, is_real
from ..step_inputs import InputKind, StepInputs

_ORDINARY = 0.5


def effect_on_loss(term: Value, mask: np.ndarray, experiments: Experiments, step_inputs: StepInputs) -> float:
    """Return how the loss changes when the masked elements of a term grow by 1.

    What depends on the weights may be huge or NaN by now, so an ordinary number takes its place.
    """
    ops = _ops_after(term)
    if not ops:
        return float(mask.sum())
    loss = max(ops, key=lambda op: op.time).outputs[0]

    def loss_with(extra: float) -> float:
        def change(value: Value, array: Array) -> Array:
            if value is term:
                return Array(np.asarray(_ORDINARY + extra * mask), "float64")
            if is_real(value) and step_inputs.depends_on(value, InputKind.WEIGHT):
                return Array(np.full(array.data.shape, _ORDINARY), "float64")
            return array

        return float(experiments.in_float64(loss, ops, change).data.sum())

    effect = loss_with(1.0) - loss_with(0.0)
    if not np.isfinite(effect):
        raise NoEvidence
    return effect


def _ops_after(value: Value) -> list[Op]:
    """List the ops that use a value, directly or not."""
    ops = list(dict.fromkeys(value.consumers))
    seen = set(ops)
    for op in ops:
        for output in op.outputs:
            new = [each for each in dict.fromkeys(output.consumers) if each not in seen]
            seen.update(new)
            ops.extend(new)
    return [op for op in ops if op.outputs]
