"""Detects a masking infinity that is used in arithmetic."""

from __future__ import annotations

from ....core import traits
from ..evidence import OpEvidence
from ..explanation import CauseKind, Explanation, explain


def detect(evidence: OpEvidence) -> Explanation | None:
    failing = evidence.failing
    if failing is None or failing.has_nan or failing.is_overflow:
        return None
    if failing.has_infinity and evidence.op.name in traits.ELEMENTWISE | traits.DENSE:
        return explain(CauseKind.FORMULA, "mask_in_arithmetic", evidence.op)
    return None
