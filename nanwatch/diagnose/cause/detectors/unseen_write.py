"""Takes back the claim that a weight was non-finite from the start, if raw memory was written after the first call.

That call may have used the weight while it was still finite.
"""

from __future__ import annotations

from ..evidence import InitialValueEvidence
from ..explanation import CauseKind, Explanation


def detect(evidence: InitialValueEvidence) -> Explanation | None:
    registry = evidence.incident.registry
    written_at = registry.provenance.raw_write_at
    if registry.slot_of(evidence.tensor) is None or written_at is None:
        return None
    if written_at > evidence.incident.run_history.first_call_at:
        return Explanation(CauseKind.UNKNOWN, subject=evidence.name)
    return None
