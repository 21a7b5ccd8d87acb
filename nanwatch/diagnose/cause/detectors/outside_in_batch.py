"""Detects a small part of the batch that is well outside an op's domain, such as a placeholder of -999."""

from __future__ import annotations

import numpy as np

from ....replay.graph import Value
from ...experiments import can_rerun
from ...step_inputs import InputKind
from ..evidence import OutsideEvidence
from ..explanation import CauseKind, Explanation

_FEW_ROWS = 0.5
_FEW_ELEMENTS = 0.1
_MARGIN = 0.25  # as a share of the range of the other elements


def detect(evidence: OutsideEvidence) -> Explanation | None:
    outside = evidence.all_outside
    if not evidence.step_inputs.depends_only_on(evidence.value, InputKind.BATCH) or outside.size <= 1:
        return None
    rows = outside.reshape(len(outside), -1).any(axis=1)
    if rows.mean() > _FEW_ROWS and outside.mean() > _FEW_ELEMENTS:
        return None
    if evidence.turned_by is not None and _comes_from_ordinary_data(evidence):
        return None
    name = evidence.step_inputs.name_of_batch_behind(evidence.value)
    if evidence.step_inputs.starts_the_batch(evidence.value) and evidence.held_number != evidence.number:
        fields = {"held": evidence.held_number, "result": evidence.number}
        return evidence.explain(CauseKind.BATCH, "leads_outside", evidence.value.producer, name, **fields)
    return evidence.explain(CauseKind.BATCH, "outside_in_batch", evidence.value.producer, name, result=evidence.number)


def _comes_from_ordinary_data(evidence: OutsideEvidence) -> bool:
    """Return whether the elements of the batch behind the failing ones lie in the range of its other elements."""
    start = _start_in_batch(evidence)
    if start is None:
        return False
    value, mask = start
    data = evidence.experiments.array(value).data.astype("float64")
    own = data[mask]
    others = data[~mask]
    if not others.size or own.min() < 0 <= others.min():
        return False
    margin = 0.0
    if evidence.step_inputs.depends_on(evidence.failing.value, InputKind.WEIGHT):  # the data alone does not decide
        margin = _MARGIN * np.ptp(others)
    return bool(own.min() >= others.min() - margin and own.max() <= others.max() + margin)


def _start_in_batch(evidence: OutsideEvidence) -> tuple[Value, np.ndarray] | None:
    """Follow the elements on to the batch, if they are computed from only one part of it."""
    step_inputs = evidence.step_inputs
    value = evidence.value
    mask = evidence.mask
    while value.producer is not None and not step_inputs.starts_the_batch(value):
        op = value.producer
        sources = [each for each in op.inputs if step_inputs.depends_on(each, InputKind.BATCH)]
        if len(sources) != 1 or not can_rerun(op):
            return None
        if op.name != "cast":
            supports = evidence.experiments.supports(value, mask)
            if sources[0] not in supports:
                return None
            mask = supports[sources[0]]
        value = sources[0]
    return value, mask
