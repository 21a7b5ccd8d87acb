"""Detects weights or optimizer state that were built or loaded non-finite, or set so before any training."""

from __future__ import annotations

from ....capture.record import TensorRole
from ...weight_writes import WriteKind
from ..evidence import WriteEvidence
from ..explanation import CauseKind, Explanation, explain


def detect(evidence: WriteEvidence) -> Explanation | None:
    harm = evidence.harm
    is_built_or_loaded = evidence.write.kind in (WriteKind.BUILT, WriteKind.LOADED)
    if not is_built_or_loaded and evidence.incident.run_history.has_trained(harm):
        return None
    if harm.role is TensorRole.OPTIMIZER:
        return explain(CauseKind.INITIAL, "loaded_moments", subject=harm.name)
    return explain(CauseKind.INITIAL, "non_finite_table", subject=harm.name)
