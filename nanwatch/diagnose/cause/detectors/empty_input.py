"""Detects elements that an op made from an empty input, such as the sum of nothing."""

from __future__ import annotations

from ..evidence import EdgeEvidence, WalkEnd
from ..explanation import Explanation
from .too_few_elements import too_few_in


def detect(evidence: EdgeEvidence) -> Explanation | None:
    if evidence.stop is not WalkEnd.EMPTY:
        return None
    explanation = too_few_in([evidence.op])
    assert explanation is not None
    return explanation.through(evidence.path)
