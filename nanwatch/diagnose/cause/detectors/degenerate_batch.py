"""Detects elements that come straight from the batch: a blank sample, or a row that is all padding."""

from __future__ import annotations

import numpy as np

from ...step_inputs import InputKind
from ..evidence import EdgeEvidence
from ..explanation import CauseKind, Explanation


def detect(evidence: EdgeEvidence) -> Explanation | None:
    if not evidence.starts_at(InputKind.BATCH):
        return None
    elements = evidence.elements
    name = evidence.step_inputs.name_of_batch_behind(evidence.value)
    if np.isinf(elements).any():
        return evidence.explain(CauseKind.BATCH, "all_masked", subject=name, result=evidence.number)
    if len(np.unique(elements)) == 1:
        return evidence.explain(CauseKind.BATCH, "constant_batch", subject=name, result=evidence.number)
    return evidence.explain(CauseKind.BATCH, "degenerate_batch", subject=name, result=evidence.number)
