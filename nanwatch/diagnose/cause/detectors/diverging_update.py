"""Detects an update that overflows at the end of steady growth."""

from __future__ import annotations

from ..evidence import UpdateEvidence
from ..explanation import CauseKind, Explanation, explain


def detect(evidence: UpdateEvidence) -> Explanation | None:
    if not evidence.incident.run_history.is_growing_steadily:
        return None
    return explain(CauseKind.DIVERGENCE, "diverging_update", subject=evidence.harm.name)
