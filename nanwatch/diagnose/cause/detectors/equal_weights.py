"""Detects weights that are so alike that values cancel exactly, as after an initialisation with a constant."""

from __future__ import annotations

from ..evidence import EdgeEvidence, WalkEnd
from ..explanation import CauseKind, Explanation


def detect(evidence: EdgeEvidence) -> Explanation | None:
    if evidence.stop is not WalkEnd.CANCELLED:
        return None
    weights = evidence.cancellation.weights
    if not weights or not evidence.cancellation.ends_with_change_of(set(weights)):
        return None
    return evidence.explain(CauseKind.WEIGHTS, "equal_weights", evidence.op, evidence.step_inputs.name_of(weights[0]))
