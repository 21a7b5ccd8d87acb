"""Detects a state that is carried from step to step and has grown, such as a hidden state that is never reset."""

from __future__ import annotations

from ....core import traits
from ....replay.graph import Value
from ...step_inputs import InputKind, StepInputs
from ..evidence import SizeEvidence
from ..explanation import CauseKind, Explanation, explain
from ..largest_inputs import LARGE, VERY_LARGE


def detect(evidence: SizeEvidence) -> Explanation | None:
    history = evidence.incident.run_history
    if not evidence.is_overflow or not history.updates:
        return None
    is_steady = history.is_growing_steadily
    kinds = [InputKind.CARRIED]
    if is_steady:  # a state that has passed through NumPy looks like the batch
        kinds.append(InputKind.BATCH)
    candidates = [leaf for leaf in evidence.leaves if evidence.step_inputs.kind_of(leaf) in kinds]
    if not candidates:
        return None

    state = max(candidates, key=lambda leaf: leaf.peak)
    if state.peak < LARGE or history.was_received(state.original):
        return None
    if state.peak < max(leaf.peak for leaf in evidence.leaves):
        return None
    if not is_steady and state.peak <= VERY_LARGE:
        return None
    name = _name_of_state(state, evidence.step_inputs)
    return explain(CauseKind.CARRIED_STATE, "carried_state", subject=name, peak=state.peak)


def _name_of_state(state: Value, step_inputs: StepInputs) -> str | None:
    """Prefer its name as an argument of the model. A state is often detached or cast on its way there."""
    if state.label:
        return state.label
    for op in state.consumers:
        if op.name not in traits.MOVERS:
            continue
        for output in op.outputs:
            if output.label:
                return output.label
    return step_inputs.name_of(state)
