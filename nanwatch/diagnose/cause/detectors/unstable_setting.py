"""Detects a setting of the optimizer under which the weights grow at any learning rate that is of use."""

from __future__ import annotations

from ..evidence import GrowthEvidence
from ..explanation import CauseKind, Explanation

# Decay multiplies a weight by 1 - rate * decay. That overshoots from 2 on, and with momentum from at most 4 on.
_UNSTABLE_PRODUCT = 4.0
_LARGEST_USUAL_DECAY = 1.0  # with a smaller decay, it is the rate that makes the product large
_NOTABLE_GROWTH = 1.0  # the logarithm of what a negative decay alone has multiplied the weights by


def detect(evidence: GrowthEvidence) -> Explanation | None:
    if not evidence.has_diverged:
        return None
    history = evidence.incident.run_history
    for rate, momentum, decay in history.optimizer_settings:
        if rate is None:
            continue
        if rate < 0:
            return evidence.explain(CauseKind.OPTIMIZER, "negative_rate", rate=rate)
        if momentum is not None and momentum >= 1:
            return evidence.explain(CauseKind.OPTIMIZER, "momentum_too_high", momentum=momentum)
        if decay is not None and decay > _LARGEST_USUAL_DECAY and rate * decay > _UNSTABLE_PRODUCT:
            return evidence.explain(CauseKind.OPTIMIZER, "decay_too_high", rate=rate, decay=decay)
        if decay is not None and -decay * rate * history.updates > _NOTABLE_GROWTH:
            return evidence.explain(CauseKind.OPTIMIZER, "negative_decay", decay=decay)
    return None
