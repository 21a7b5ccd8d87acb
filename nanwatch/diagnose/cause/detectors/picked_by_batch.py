"""Detects ids, lengths or masks in the batch that pick nothing but a constant."""

from __future__ import annotations

import numpy as np

from ...ancestry import ancestor_ops
from ..evidence import EdgeEvidence, WalkEnd
from ..explanation import CauseKind, Explanation


def detect(evidence: EdgeEvidence) -> Explanation | None:
    if evidence.stop not in (WalkEnd.START, WalkEnd.CONSTANT):
        return None
    selector = evidence.selector_from_batch()
    if selector is None or _is_by_design(evidence):
        return None
    name = evidence.step_inputs.name_of_batch_behind(selector)
    number = evidence.number
    if np.isinf(number):
        return evidence.explain(CauseKind.BATCH, "all_masked", evidence.constant_op, name, result=number)
    return evidence.explain(CauseKind.BATCH, "picked_by_batch", evidence.constant_op, name, result=number)


def _is_by_design(evidence: EdgeEvidence) -> bool:
    """Return whether the elements are those of one-hot rows, which every sample has."""
    mask = evidence.failing.mask
    if mask.ndim < 2 or len(mask) < 2 or len(mask) != evidence.step_inputs.batch_size:
        return False
    is_in_every_sample = mask.reshape(len(mask), -1).any(axis=1).all()
    return bool(is_in_every_sample) and any(op.name == "one_hot" for op in ancestor_ops([evidence.value]))
