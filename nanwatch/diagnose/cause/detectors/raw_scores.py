"""Detects raw scores that are given to a loss which needs log-probabilities. Such a loss has no lower bound."""

from __future__ import annotations

import contextlib

from ....core import traits
from ...experiments import NoEvidence
from ..evidence import GrowthEvidence
from ..explanation import CauseKind, Explanation

_SURELY_POSITIVE = 1.0  # a probability is the wrong input too, but it cannot make the weights grow without end


def detect(evidence: GrowthEvidence) -> Explanation | None:
    step = evidence.step
    if step is None or not evidence.has_diverged or not evidence.has_negative_loss:
        return None
    for op in step.traced_ops:
        if op.name not in traits.LOSSES_OF_LOG_PROBABILITIES:
            continue
        with contextlib.suppress(NoEvidence):  # the detectors after this one need no experiment
            scores = step.experiments.array(op.inputs[0]).data
            positive = scores[scores > _SURELY_POSITIVE]
            if positive.size:
                return evidence.explain(CauseKind.FORMULA, "raw_scores", op, result=float(positive.min()))
    return None
