"""Detects NaN or Inf that stays in gradients which are never cleared, as after one overflow under a GradScaler."""

from __future__ import annotations

from ..evidence import UnreproducedEvidence
from ..explanation import CauseKind, Explanation, explain


def detect(evidence: UnreproducedEvidence) -> Explanation | None:
    incident = evidence.incident
    if not all(harm.is_from_backward for harm in incident.harms) or not incident.run_history.had_bad_gradients:
        return None
    kept = incident.run_history.kept_gradient
    if kept is None:
        return None
    return explain(CauseKind.OPTIMIZER, "kept_overflow", subject=kept.name, count=kept.times, total=kept.total)
