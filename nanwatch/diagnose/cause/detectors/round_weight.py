"""Detects a weight that is exactly on the edge of a domain, such as one that was initialised with zeros."""

from __future__ import annotations

import numpy as np

from ...step_inputs import InputKind
from ..evidence import EdgeEvidence
from ..explanation import CauseKind, Explanation


def detect(evidence: EdgeEvidence) -> Explanation | None:
    if not evidence.starts_at(InputKind.WEIGHT):
        return None
    if evidence.selector_from_batch() is not None:
        weight = evidence.experiments.array(evidence.value).data
        if len(np.unique(weight)) > 1:
            return None  # the batch has picked a special part of it, such as the padding row of an embedding
    name = evidence.step_inputs.name_of_weight_behind(evidence.value)
    return evidence.explain(CauseKind.WEIGHTS, "round_weight", subject=name, result=evidence.number)
