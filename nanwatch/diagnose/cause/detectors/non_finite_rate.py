"""Detects a learning rate that is itself NaN or Inf."""

from __future__ import annotations

import math

from ..evidence import UpdateEvidence
from ..explanation import CauseKind, Explanation


def detect(evidence: UpdateEvidence) -> Explanation | None:
    rate = evidence.write.learning_rate
    if rate is None or math.isfinite(rate):
        return None
    return evidence.explain(CauseKind.OPTIMIZER, "rate_not_finite")
