"""Detects a gradient that is too large for an optimizer that squares it, as Adam does."""

from __future__ import annotations

from ..evidence import UpdateEvidence
from ..explanation import CauseKind, Explanation

_TOO_LARGE_TO_SQUARE = 1e19  # in float32


def detect(evidence: UpdateEvidence) -> Explanation | None:
    keeps_squares = evidence.write.epsilon is not None
    if keeps_squares and evidence.gradient is not None and evidence.gradient > _TOO_LARGE_TO_SQUARE:
        return evidence.explain(CauseKind.OPTIMIZER, "square_overflows")
    return None
