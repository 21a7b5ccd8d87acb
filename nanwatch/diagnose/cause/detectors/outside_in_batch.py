"""Detects a small part of the batch that is well outside an op's domain, such as a placeholder of -999."""

from __future__ import annotations

from ...step_inputs import InputKind
from ..evidence import OutsideEvidence
from ..explanation import CauseKind, Explanation

_FEW_ROWS = 0.5
_FEW_ELEMENTS = 0.1


def detect(evidence: OutsideEvidence) -> Explanation | None:
    outside = evidence.all_outside
    if not evidence.step_inputs.depends_only_on(evidence.value, InputKind.BATCH) or outside.size <= 1:
        return None
    rows = outside.reshape(len(outside), -1).any(axis=1)
    if rows.mean() > _FEW_ROWS and outside.mean() > _FEW_ELEMENTS:
        return None
    name = evidence.step_inputs.name_of_batch_behind(evidence.value)
    return evidence.explain(CauseKind.BATCH, "outside_in_batch", evidence.value.producer, name, result=evidence.number)
