"""Detects a state from an earlier step that is exactly on the edge of a domain, such as a running mean of 0."""

from __future__ import annotations

from ...experiments import NoEvidence
from ...step_inputs import InputKind
from ..evidence import EdgeEvidence
from ..explanation import CauseKind, Explanation


def detect(evidence: EdgeEvidence) -> Explanation | None:
    if not evidence.starts_at(InputKind.CARRIED):
        return None
    state = evidence.value
    if not evidence.step_inputs.is_from_earlier_step(state):
        raise NoEvidence  # another rank made it, or an op that the trace did not see
    name = evidence.step_inputs.name_of(state)
    return evidence.explain(CauseKind.CARRIED_STATE, "round_state", subject=name, result=evidence.number)
