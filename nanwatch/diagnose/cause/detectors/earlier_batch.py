"""Detects growth that one odd batch set off in a calm run. The fault itself comes some steps later."""

from __future__ import annotations

from ..evidence import GrowthEvidence
from ..explanation import CauseKind, Explanation


def detect(evidence: GrowthEvidence) -> Explanation | None:
    if not evidence.has_diverged:
        return None
    jump = evidence.incident.run_history.first_jump
    if jump is None:
        return None
    message_id = "earlier_loss_jump"
    if jump.is_of_outputs:
        message_id = "earlier_output_jump"
    return evidence.explain(CauseKind.BATCH, message_id, step=jump.step, before=jump.before, after=jump.after)
