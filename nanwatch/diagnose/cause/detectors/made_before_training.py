"""Detects a constant that an op computed before the model was first called."""

from __future__ import annotations

from ...ancestry import ancestor_values
from ...step_inputs import InputKind
from ..evidence import OpEvidence
from ..explanation import CauseKind, Explanation, explain


def detect(evidence: OpEvidence) -> Explanation | None:
    op = evidence.op
    if not evidence.fails_on_cpu or evidence.result.run is not None:
        return None
    if not evidence.step_inputs.depends_only_on(evidence.result.value, InputKind.CONSTANT):
        return None
    if op.taped_at is None or op.taped_at >= evidence.incident.run_history.first_call_at:
        return None
    leaves = [value for value in ancestor_values(op.inputs) if value.producer is None]
    if any(map(evidence.step_inputs.is_saved_with_model, leaves)):  # the fault lies in what the model holds
        return None
    return explain(CauseKind.INITIAL, "made_before", op)
