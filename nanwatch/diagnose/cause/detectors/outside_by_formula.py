"""Detects a formula that gives an op values well outside its domain, such as the log of a logit."""

from __future__ import annotations

from ...step_inputs import InputKind
from ..evidence import OutsideEvidence
from ..explanation import CauseKind, Explanation


def detect(evidence: OutsideEvidence) -> Explanation | None:
    value = evidence.value
    if value.producer is None and evidence.step_inputs.depends_on(value, InputKind.CARRIED):
        return None  # an earlier step made it
    maker = value.producer
    if evidence.turned_by is not None:
        maker = evidence.turned_by
    elif evidence.path:
        maker = evidence.path[0]
    outside = evidence.all_outside
    count = int(outside.sum())
    if maker is None:
        name = evidence.step_inputs.name_of(value)
        fields = {"result": evidence.number, "count": count, "size": outside.size}
        return evidence.explain(CauseKind.FORMULA, "holds_outside", None, name, **fields)
    return evidence.explain(CauseKind.FORMULA, "outside", maker, result=evidence.number, count=count, size=outside.size)
