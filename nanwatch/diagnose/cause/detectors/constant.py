"""Detects a constant of the program that reaches the op, by itself or because something picked it."""

from __future__ import annotations

from ...ancestry import ancestor_values
from ...step_inputs import InputKind
from ..evidence import EdgeEvidence, WalkEnd
from ..explanation import CauseKind, Explanation
from .too_few_elements import nearby_ops, too_few_in


def detect(evidence: EdgeEvidence) -> Explanation | None:
    if evidence.stop not in (WalkEnd.START, WalkEnd.CONSTANT):
        return None
    number = evidence.number
    culprit = evidence.culprit.op
    too_few = too_few_in([op for op in nearby_ops(culprit.inputs) if op.site == culprit.site])
    if too_few is not None:
        return too_few.through(evidence.path)

    selector_kinds = [evidence.step_inputs.kind_of(selector) for selector in evidence.selectors]
    if any(kind & (InputKind.CARRIED | InputKind.GRADIENT) for kind in selector_kinds):
        return None  # it was picked for a reason that lies before this step

    op = evidence.constant_op
    name = evidence.step_inputs.name_of(evidence.value)
    if any(kind & InputKind.RANDOM and not kind & InputKind.WEIGHT for kind in selector_kinds):
        return evidence.explain(CauseKind.FORMULA, "picked_at_random", op, name, result=number)
    if op is None:
        return evidence.explain(CauseKind.FORMULA, "table", subject=name, result=number)
    if any(kind & (InputKind.BATCH | InputKind.WEIGHT) for kind in selector_kinds):
        return evidence.explain(CauseKind.FORMULA, "clamped", op, result=number)
    if _reads_new_tensor(evidence):  # it may be a part of the batch that does not look like one
        return None
    return evidence.explain(CauseKind.FORMULA, "constant", op, result=number)


def _reads_new_tensor(evidence: EdgeEvidence) -> bool:
    """Return whether the value is computed from a table that was made for this step."""
    for value in ancestor_values([evidence.value]):
        is_table = value.producer is None and evidence.step_inputs.kind_of(value) is InputKind.TABLE
        if is_table and not value.is_scalar and evidence.incident.run_history.is_new(value.original):
            return True
    return False
