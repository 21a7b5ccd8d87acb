"""Detects a weight that training has moved out of an op's domain, such as a learned variance below 0."""

from __future__ import annotations

from ....core import traits
from ....replay.graph import Value
from ...step_inputs import InputKind
from ..evidence import OutsideEvidence
from ..explanation import CauseKind, Explanation

_FEW_NEGATIVE = 0.3  # as a share of a weight's elements


def detect(evidence: OutsideEvidence) -> Explanation | None:
    weight: Value | None
    if evidence.step_inputs.depends_only_on(evidence.value, InputKind.WEIGHT):
        weight = evidence.value
    else:
        weight = _weight_that_went_negative(evidence)
    if weight is None or not evidence.incident.run_history.updates:
        return None
    name = evidence.step_inputs.name_of_weight_behind(weight)
    return evidence.explain(CauseKind.WEIGHTS, "stepped_outside", subject=name, result=evidence.number)


def _weight_that_went_negative(evidence: OutsideEvidence) -> Value | None:
    """Find a weight with only a few negative entries, in a negative product with inputs that are never negative."""
    op = evidence.value.producer
    if op is None or op.name not in traits.DENSE or len(op.inputs) < 2 or (evidence.elements >= 0).any():
        return None
    weight = op.inputs[1]
    input_data = evidence.experiments.array(op.inputs[0]).data
    weight_data = evidence.experiments.array(weight).data
    if not evidence.step_inputs.depends_only_on(weight, InputKind.WEIGHT):
        return None
    if input_data.min() >= 0 and 0 < (weight_data < 0).mean() < _FEW_NEGATIVE:
        return weight
    return None
