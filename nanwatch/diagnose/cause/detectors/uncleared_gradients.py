"""Detects a loop that does not clear the gradients, so that each update applies all the earlier ones again."""

from __future__ import annotations

from ..evidence import GrowthEvidence
from ..explanation import CauseKind, Explanation

# A GradScaler divides what is left in a gradient by its scale at each update. From this scale on, that hardly counts.
_LARGE_SCALE = 8.0


def detect(evidence: GrowthEvidence) -> Explanation | None:
    if not evidence.has_diverged or evidence.incident.run_history.loss_scale >= _LARGE_SCALE:
        return None
    kept = evidence.incident.run_history.kept_gradient
    if kept is None:
        return None
    return evidence.explain(CauseKind.OPTIMIZER, "not_cleared", None, kept.name, count=kept.times, total=kept.total)
