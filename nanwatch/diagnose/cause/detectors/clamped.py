"""Detects an op that gives one number for a whole range of inputs, as `clip` and `relu` do."""

from __future__ import annotations

from ...step_inputs import InputKind
from ..evidence import EdgeEvidence, WalkEnd
from ..explanation import CauseKind, Explanation


def detect(evidence: EdgeEvidence) -> Explanation | None:
    if evidence.stop is not WalkEnd.FLAT:
        return None
    step_inputs = evidence.step_inputs
    source = evidence.source
    assert source is not None
    if step_inputs.depends_only_on(source, InputKind.BATCH):
        name = step_inputs.name_of_batch_behind(source)
        explanation = evidence.explain(CauseKind.BATCH, "clamped_batch", evidence.op, name, result=evidence.number)
        return explanation.in_elements(source, evidence.source_mask)
    if step_inputs.depends_only_on(source, InputKind.WEIGHT):
        name = step_inputs.name_of_weight_behind(source)
        return evidence.explain(CauseKind.WEIGHTS, "clamped_weight", evidence.op, name, result=evidence.number)
    return evidence.explain(CauseKind.FORMULA, "clamped", evidence.op, result=evidence.number)
