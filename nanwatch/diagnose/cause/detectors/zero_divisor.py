"""Detects a division by a Python number that is 0. What that was computed from cannot be seen."""

from __future__ import annotations

from ....core.trees import leaves
from ..evidence import OpEvidence
from ..explanation import CauseKind, Explanation, explain


def detect(evidence: OpEvidence) -> Explanation | None:
    op = evidence.op
    if op.name != "divide" or len(op.inputs) != 1 or not evidence.fails_for_any_values:
        return None
    if 0 in leaves(op.arguments, (int, float)):
        return explain(CauseKind.UNKNOWN, "zero_divisor", op)
    return None
