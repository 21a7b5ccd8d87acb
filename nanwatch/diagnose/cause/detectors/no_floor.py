"""Detects a loss that has no lower bound, as after a wrong sign. The weights then grow at any learning rate."""

from __future__ import annotations

import numpy as np

from ..evidence import GrowthEvidence
from ..explanation import CauseKind, Explanation

# These are multiples of the size of the first loss. A likelihood that rightly falls below 0 reaches neither.
_LARGE = 10.0
_FAR_BELOW = 100.0
_MIN_LARGE_LOSSES = 2


def detect(evidence: GrowthEvidence) -> Explanation | None:
    losses = evidence.incident.run_history.losses
    if not evidence.has_diverged or not losses.size:
        return None
    first = float(losses[0])
    last = float(losses[-1])
    unit = max(1.0, abs(first))
    large = losses[np.abs(losses) > _LARGE * unit]
    if len(large) < _MIN_LARGE_LOSSES or (large > 0).any() or last > -_FAR_BELOW * unit:
        return None
    return evidence.explain(CauseKind.FORMULA, "no_floor", first=first, last=last)
