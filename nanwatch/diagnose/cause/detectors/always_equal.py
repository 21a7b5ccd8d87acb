"""Detects values that cancel whatever the batch and the weights are, as in a sample's distance to itself."""

from __future__ import annotations

from ...experiments import is_real
from ...step_inputs import InputKind
from ..evidence import EdgeEvidence, WalkEnd
from ..explanation import CauseKind, Explanation
from .too_few_elements import nearby_ops, too_few_in

_LARGE_CHANGE = 1.0  # as a share of each element


def detect(evidence: EdgeEvidence) -> Explanation | None:
    if evidence.stop is not WalkEnd.CANCELLED:
        return None
    cancellation = evidence.cancellation
    for value in cancellation.starts:
        if evidence.step_inputs.kind_of(value) in (InputKind.CARRIED, InputKind.GRADIENT):
            return None  # no experiment has changed these

    too_few = too_few_in(nearby_ops([evidence.value]))
    if too_few is not None:
        return too_few.through(evidence.path)

    inputs = {value for value in [*cancellation.batch, *cancellation.weights] if is_real(value)}
    if cancellation.ends_with_change_of(inputs, _LARGE_CHANGE):
        return None  # they cancel near these inputs, but not everywhere
    return evidence.explain(CauseKind.FORMULA, "always_equal", evidence.op)
