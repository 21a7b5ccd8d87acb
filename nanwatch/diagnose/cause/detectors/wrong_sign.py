"""Detects a cross entropy that enters the loss with a negative sign, so that training makes it ever larger.

The loss alone may not show this, since Paddle's kernel limits its result on the CPU and not its gradient.
"""

from __future__ import annotations

import contextlib

import numpy as np

from ....core import traits
from ....replay.graph import Value
from ...experiments import NoEvidence
from ..evidence import GrowthEvidence, OpEvidence
from ..explanation import CauseKind, Explanation
from ..loss_effect import effect_on_loss

_ELEMENTS_TRIED = 8


def detect(evidence: GrowthEvidence) -> Explanation | None:
    step = evidence.step
    if step is None or not evidence.has_diverged or not evidence.has_negative_loss:
        return None
    losses = evidence.incident.run_history.losses
    if losses[-1] >= losses[0]:
        return None
    for op in step.traced_ops:
        with contextlib.suppress(NoEvidence):  # the detectors after this one need no experiment
            if op.name in traits.CROSS_ENTROPIES and _lowers_the_loss(op.outputs[-1], step):
                fields = {"first": float(losses[0]), "last": float(losses[-1])}
                return evidence.explain(CauseKind.FORMULA, "wrong_sign", op, None, **fields)
    return None


def _lowers_the_loss(result: Value, step: OpEvidence) -> bool:
    """Try single elements, since a policy gradient rightly gives a negative sign to some of its samples."""
    positions = np.arange(np.prod(result.shape, dtype=int)).reshape(result.shape)
    is_lowered = False
    for position in step.experiments.random.permutation(positions.size)[:_ELEMENTS_TRIED]:
        effect = effect_on_loss(result, np.asarray(positions == position), step.experiments, step.step_inputs)
        if effect > 0:
            return False
        if effect < 0:
            is_lowered = True
    return is_lowered
