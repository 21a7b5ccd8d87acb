"""Detects an op that was given a non-finite Python or NumPy value. What that was computed from cannot be seen."""

from __future__ import annotations

from ..evidence import OpEvidence
from ..explanation import CauseKind, Explanation, explain


def detect(evidence: OpEvidence) -> Explanation | None:
    if evidence.fails_for_any_values and evidence.op.has_non_finite_attribute():
        return explain(CauseKind.UNKNOWN, "bad_number", evidence.op)
    return None
