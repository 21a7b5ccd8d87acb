"""Blames the optimizer when nothing more exact is known: it made the value from finite gradients."""

from __future__ import annotations

from ..evidence import UpdateEvidence
from ..explanation import CauseKind, Explanation


def detect(evidence: UpdateEvidence) -> Explanation | None:
    return evidence.explain(CauseKind.OPTIMIZER, "update")
