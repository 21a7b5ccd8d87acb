"""Detects a table or a weight that was non-finite before any step used it."""

from __future__ import annotations

from ....messages import say
from ...step_inputs import InputKind
from ..evidence import DatumEvidence
from ..explanation import CauseKind, Explanation, explain


def detect(evidence: DatumEvidence) -> Explanation | None:
    history = evidence.incident.run_history
    kind = evidence.step_inputs.kind_of(evidence.datum)
    is_old_table = kind is InputKind.TABLE and not history.is_new(evidence.tensor)
    is_initial_weight = kind is InputKind.WEIGHT and history.was_bad_from_start(evidence.tensor)
    if is_old_table or is_initial_weight:
        return explain(CauseKind.INITIAL, "non_finite_table", subject=_name(evidence))
    return None


def _name(evidence: DatumEvidence) -> str:
    slot = evidence.incident.registry.slot_of(evidence.tensor)
    if slot is not None:
        return slot.name
    return evidence.step_inputs.name_of(evidence.datum) or say("of_shape", shape=str(evidence.datum.shape))
