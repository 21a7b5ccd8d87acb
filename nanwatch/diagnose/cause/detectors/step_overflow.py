"""Detects a gradient whose product with the learning rate is too large for the weight's type."""

from __future__ import annotations

from ....capture.record import TensorRole
from ....core.arrays import FLOAT_TYPES
from ....framework import tensors
from ..evidence import UpdateEvidence
from ..explanation import CauseKind, Explanation


def detect(evidence: UpdateEvidence) -> Explanation | None:
    if evidence.write.epsilon is not None and evidence.harm.role is TensorRole.OPTIMIZER:
        return None  # the learning rate has no part in the moments of such an optimizer
    rate = evidence.write.learning_rate
    if rate is None or evidence.gradient is None:
        return None
    _, largest = FLOAT_TYPES[tensors.name_of_dtype(evidence.harm.tensor.dtype)]
    if abs(rate) * evidence.gradient > largest:
        return evidence.explain(CauseKind.OPTIMIZER, "step_overflows")
    return None
