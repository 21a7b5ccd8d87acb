"""Detects a program that computes with a gradient which is exactly on the edge of a domain, such as 0."""

from __future__ import annotations

from ...step_inputs import InputKind
from ..evidence import EdgeEvidence
from ..explanation import CauseKind, Explanation


def detect(evidence: EdgeEvidence) -> Explanation | None:
    if not evidence.starts_at(InputKind.GRADIENT):
        return None
    name = evidence.step_inputs.name_of(evidence.value)
    return evidence.explain(CauseKind.FORMULA, "round_gradient", subject=name, result=evidence.number)
