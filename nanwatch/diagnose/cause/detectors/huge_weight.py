"""Detects a huge weight that training does not explain, as after a damaged checkpoint or a stray write."""

from __future__ import annotations

import numpy as np

from ....framework.tensors import Tensor
from ....replay.graph import Value
from ...step_inputs import InputKind
from ..evidence import SizeEvidence
from ..explanation import CauseKind, Explanation, explain
from ..largest_inputs import VERY_LARGE
from .divergence import GROWN

_OTHERS_BELOW = 1e-4  # as a share of the huge element
_FEW = 0.1  # as a share of the weight's elements


def detect(evidence: SizeEvidence) -> Explanation | None:
    step_inputs = evidence.step_inputs
    history = evidence.incident.run_history
    if not evidence.is_sensitive_to_size:
        return None
    weights = _weights_in(evidence)
    if not weights:
        return None
    weight = max(weights, key=lambda leaf: leaf.peak)
    if weight.peak <= VERY_LARGE or weight.peak < max(leaf.peak for leaf in evidence.leaves):
        return None
    others = [leaf for leaf in weights if leaf is not weight and step_inputs.kind_of(leaf) is InputKind.WEIGHT]
    if history.is_growing or any(history.growth_of(weights[leaf], leaf.peak) >= GROWN for leaf in others):
        return None
    if weight not in evidence.huge_sources:
        return None

    slot = evidence.incident.registry.slot_of(weights[weight])
    if slot is None:
        return None
    name = slot.name
    sizes = np.abs(evidence.experiments.array(weight).data)
    is_huge = sizes > _OTHERS_BELOW * weight.peak
    if is_huge.sum() <= max(1, _FEW * sizes.size) and not is_huge.all():
        rest = float(sizes[~is_huge].max())
        count = int(is_huge.sum())
        return explain(
            CauseKind.WEIGHTS, "huge_elements", subject=name, peak=weight.peak, rest=rest, others=sizes.size - count
        )
    if history.growth_of(weights[weight], weight.peak) < GROWN:
        return explain(CauseKind.WEIGHTS, "large_weight", subject=name, peak=weight.peak)
    return None


def _weights_in(evidence: SizeEvidence) -> dict[Value, Tensor]:
    """Map the finite weights and saved buffers to their tensors. A live trace may have seen one being set."""
    weights = {}
    for value in evidence.ancestors:
        tensor = None
        if value.producer is None and evidence.step_inputs.is_saved_with_model(value):
            tensor = value.original
        elif value.written_to is not None and evidence.incident.registry.slot_of(value.written_to()) is not None:
            tensor = value.written_to()
        if tensor is not None and not value.bad:
            weights[value] = tensor
    return weights
