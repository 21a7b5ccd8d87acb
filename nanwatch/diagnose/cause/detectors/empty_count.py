"""Detects a divisor that counts the elements which a mask picks in the whole batch, when it picks none."""

from __future__ import annotations

import numpy as np

from ....core import traits
from ..evidence import EdgeEvidence
from ..explanation import CauseKind, Explanation, explain


def detect(evidence: EdgeEvidence) -> Explanation | None:
    divisor = evidence.failing
    if evidence.culprit.op.name != "divide" or divisor.elements.any():
        return None
    step_inputs = evidence.step_inputs
    if step_inputs.has_batch_length(divisor.value) and step_inputs.batch_size != 1:
        return None  # each sample has a count of its own
    sums = [op for op in [*evidence.path, evidence.value.producer] if op is not None and op.name == "sum"]
    if not sums or not all(op.name in traits.MOVERS | {"sum", "one_hot"} for op in evidence.path):
        return None
    counted = evidence.experiments.array(sums[-1].inputs[0]).data
    if not np.isin(counted, (0, 1)).all():
        return None
    return explain(CauseKind.TOO_FEW, "empty_count", sums[-1])
