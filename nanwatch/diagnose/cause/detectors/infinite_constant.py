"""Detects arithmetic with an infinite constant, such as `mask * -inf`."""

from __future__ import annotations

from ..evidence import OpEvidence
from ..explanation import CauseKind, Explanation, explain


def detect(evidence: OpEvidence) -> Explanation | None:
    if evidence.fails_for_any_values and evidence.op.computes_with_infinity:
        return explain(CauseKind.FORMULA, "infinite_constant", evidence.op)
    return None
