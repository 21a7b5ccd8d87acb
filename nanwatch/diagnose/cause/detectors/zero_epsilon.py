"""Detects an optimizer whose epsilon is 0. It divides 0 by 0 for a weight that has had no gradient yet."""

from __future__ import annotations

from ..evidence import UpdateEvidence
from ..explanation import CauseKind, Explanation


def detect(evidence: UpdateEvidence) -> Explanation | None:
    if evidence.write.epsilon != 0:
        return None
    return evidence.explain(CauseKind.OPTIMIZER, "epsilon_zero")
