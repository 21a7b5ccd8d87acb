"""Detects added noise that has pushed a few elements out of an op's domain, as in an augmentation."""

from __future__ import annotations

from ....core import traits
from ...step_inputs import InputKind
from ..evidence import OutsideEvidence
from ..explanation import CauseKind, Explanation

_FEW_ELEMENTS = 0.25  # as a share of all


def detect(evidence: OutsideEvidence) -> Explanation | None:
    source = evidence.value.producer
    if source is None or source.name not in traits.RANDOM:
        return None
    is_noise = evidence.step_inputs.depends_only_on(evidence.value, InputKind.RANDOM)
    is_added = any(op.name in ("add", "subtract") for op in evidence.path)
    outside = evidence.all_outside
    if not is_noise or not is_added or outside.mean() > _FEW_ELEMENTS:
        return None
    count = int(outside.sum())
    return evidence.explain(
        CauseKind.FORMULA, "outside_by_noise", source, result=evidence.number, count=count, size=outside.size
    )
