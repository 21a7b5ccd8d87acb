"""Detects an overflow on a weight that is large, though it has not grown in this run."""

from __future__ import annotations

from ...step_inputs import InputKind
from ..evidence import SizeEvidence
from ..explanation import CauseKind, Explanation, explain
from ..largest_inputs import VERY_LARGE


def detect(evidence: SizeEvidence) -> Explanation | None:
    if evidence.largest_inputs is None:
        return None
    weight = evidence.largest_inputs.start
    if weight is None or evidence.step_inputs.kind_of(weight) is not InputKind.WEIGHT:
        return None
    if weight.peak <= VERY_LARGE and evidence.about_op.op.outputs[0].dtype == "float16":
        return None  # float16 overflows on weights that are only somewhat large, and then the type is to blame
    return explain(CauseKind.WEIGHTS, "large_weight", subject=evidence.step_inputs.name_of(weight), peak=weight.peak)
