"""Detects a constant that an op computed before the model was first called."""

from __future__ import annotations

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
    return explain(CauseKind.INITIAL, "made_before", op)
