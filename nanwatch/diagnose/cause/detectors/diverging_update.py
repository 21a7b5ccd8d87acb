"""Detects an update that overflows at the end of steady growth, or after the weights and the outputs have leapt."""

from __future__ import annotations

from ..evidence import UpdateEvidence
from ..explanation import CauseKind, Explanation, explain


def detect(evidence: UpdateEvidence) -> Explanation | None:
    history = evidence.incident.run_history
    has_leapt = history.is_growing and history.have_weights_shot_up
    if not history.is_growing_steadily and not has_leapt:
        return None
    return explain(CauseKind.DIVERGENCE, "diverging_update", subject=evidence.harm.name)
