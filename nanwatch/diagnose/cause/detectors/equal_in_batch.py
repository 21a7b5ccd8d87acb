"""Detects values in the batch that cancel exactly, such as two equal samples or a constant feature."""

from __future__ import annotations

from ....replay.graph import Value
from ...experiments import NoEvidence, is_real
from ...step_inputs import InputKind
from ..cancellation import SMALL_CHANGE, ops_from_batch_to
from ..element_walk import is_round
from ..evidence import EdgeEvidence, WalkEnd
from ..explanation import CauseKind, Explanation
from ..failing_input import still_fails

_MAX_INPUTS_TRIED = 6


def detect(evidence: EdgeEvidence) -> Explanation | None:
    if evidence.stop is not WalkEnd.CANCELLED:
        return None
    cancellation = evidence.cancellation
    floats_first = sorted(cancellation.batch, key=lambda value: (not is_real(value), value.time))
    for start in floats_first[:_MAX_INPUTS_TRIED]:
        if cancellation.ends_with_change_of({start}):
            return _blame_input(evidence, start)

    for value in cancellation.starts:
        is_computed = value.producer is not None and value not in cancellation.batch
        if is_computed and evidence.step_inputs.depends_on(value, InputKind.BATCH):
            raise NoEvidence  # part of the way from the batch could not run again, so the batch is not ruled out
    return None


def _blame_input(evidence: EdgeEvidence, start: Value) -> Explanation:
    name = evidence.step_inputs.name_of_batch_behind(start)
    if is_round(evidence.elements):
        return evidence.explain(CauseKind.BATCH, "equal_in_batch", evidence.op, name, result=evidence.number)

    # The elements are ordinary numbers, as those of a singular matrix are. Any change moves them, so also check
    # that the change ends the fault.
    value = evidence.failing.value
    ops = ops_from_batch_to(value, evidence.step_inputs)
    changed = evidence.experiments.jittered(value, {start}, ops, SMALL_CHANGE)
    if still_fails(evidence.experiments, evidence.culprit, value, changed):
        raise NoEvidence
    return evidence.explain(CauseKind.BATCH, "singular_batch", evidence.culprit.op, name, result=evidence.number)
