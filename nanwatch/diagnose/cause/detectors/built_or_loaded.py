"""Detects a weight or a buffer that was already non-finite when the watch began."""

from __future__ import annotations

from ..evidence import InitialValueEvidence
from ..explanation import CauseKind, Explanation, explain


def detect(evidence: InitialValueEvidence) -> Explanation | None:
    registry = evidence.incident.registry
    slot = registry.slot_of(evidence.tensor)
    if slot is None or registry.provenance.raw_write_at is not None:
        return None
    if slot.is_buffer and not slot.is_state:  # no checkpoint holds it, so it cannot have been loaded
        return explain(CauseKind.INITIAL, "built_somewhere", subject=evidence.name)
    return explain(CauseKind.INITIAL, "built_or_loaded", subject=evidence.name)
