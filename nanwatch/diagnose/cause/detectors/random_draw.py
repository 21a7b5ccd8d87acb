"""Detects elements that a random op drew, such as the zeros of a dropout."""

from __future__ import annotations

from ..evidence import EdgeEvidence, WalkEnd
from ..explanation import CauseKind, Explanation


def detect(evidence: EdgeEvidence) -> Explanation | None:
    if evidence.stop is not WalkEnd.RANDOM:
        return None
    return evidence.explain(CauseKind.FORMULA, "drawn", evidence.op)
