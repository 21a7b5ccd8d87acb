"""Detects weights whose growth is so clear that it explains more than the batch or any carried state can."""

from __future__ import annotations

from ..evidence import SizeEvidence, WeightGrowth
from ..explanation import CauseKind, Explanation, explain
from . import carried_state

# These are multiples of a layer's first weights. The smaller one counts only if the journal shows growth too.
GROWN = 3.0
SURELY_GROWN = 10.0


def detect(evidence: SizeEvidence) -> Explanation | None:
    growth = evidence.most_grown
    if growth is None or not _is_clear(evidence, growth.factor):
        return None
    return explain_growth(evidence, growth)


def _is_clear(evidence: SizeEvidence, factor: float) -> bool:
    if not evidence.is_sensitive_to_size:
        return factor >= SURELY_GROWN
    if factor >= GROWN and evidence.incident.run_history.is_growing_steadily:
        return True
    # Where both a carried state and the weights have grown far, the weights have made the state grow.
    return factor >= SURELY_GROWN and carried_state.detect(evidence) is not None


def explain_growth(evidence: SizeEvidence, growth: WeightGrowth) -> Explanation:
    """Say how far a weight has grown."""
    peak = growth.weight.peak
    name = evidence.step_inputs.name_of(growth.weight)
    return explain(CauseKind.DIVERGENCE, "divergence", subject=name, peak=peak, first=peak / growth.factor)
