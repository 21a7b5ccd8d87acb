"""Detects an overflow on values that are already large when they come in with the batch."""

from __future__ import annotations

from ..evidence import SizeEvidence
from ..explanation import CauseKind, Explanation, explain


def detect(evidence: SizeEvidence) -> Explanation | None:
    if evidence.largest_inputs is None:
        return None
    start = evidence.largest_inputs.start
    if start is None or not evidence.step_inputs.starts_the_batch(start):
        return None
    return explain(CauseKind.BATCH, "large_batch", subject=evidence.step_inputs.name_of(start), peak=start.peak)
