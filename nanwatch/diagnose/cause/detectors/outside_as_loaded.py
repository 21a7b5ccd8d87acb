"""Detects a weight or saved buffer that is outside an op's domain although no update has changed it."""

from __future__ import annotations

import numpy as np

from ....core import traits
from ..evidence import OutsideEvidence
from ..explanation import CauseKind, Explanation

_MOST = 0.4  # where this share of a weight has the wrong sign, it was never meant for the op


def detect(evidence: OutsideEvidence) -> Explanation | None:
    weight = evidence.value
    slot = evidence.incident.registry.slot_of(weight.original)
    if slot is None or not evidence.step_inputs.is_untrained(weight):
        return None
    if evidence.turned_by is not None:
        return None
    data = evidence.experiments.array(weight).data
    is_rare = np.mean(data < 0) < _MOST
    if not is_rare and evidence.culprit.op.name not in traits.NORMS:
        return None
    return evidence.explain(CauseKind.WEIGHTS, "outside_as_loaded", subject=slot.name, result=evidence.held_number)
