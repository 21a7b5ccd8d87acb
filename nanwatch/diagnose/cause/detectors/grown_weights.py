"""Detects divergence from weaker signs than `divergence.py` asks for: weights that have grown, but not steadily."""

from __future__ import annotations

from ..evidence import SizeEvidence
from ..explanation import Explanation
from .divergence import GROWN, SURELY_GROWN, explain_growth


def detect(evidence: SizeEvidence) -> Explanation | None:
    growth = evidence.most_grown
    if growth is None or not evidence.is_sensitive_to_size:
        return None
    history = evidence.incident.run_history
    if history.is_growing or (history.have_weights_shot_up and evidence.is_overflow):
        has_diverged = growth.factor >= GROWN
    else:
        has_diverged = growth.factor >= SURELY_GROWN and evidence.is_overflow
    if has_diverged:
        return explain_growth(evidence, growth)
    return None
