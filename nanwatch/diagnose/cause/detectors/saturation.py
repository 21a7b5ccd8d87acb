"""Detects an op whose result was rounded to its limit, as that of `sigmoid` is to 1."""

from __future__ import annotations

import numpy as np

from ....replay.graph import Value
from ...experiments import SHRINK_FACTORS, Experiments, data_of, rounded_to
from ..evidence import EdgeEvidence, WalkEnd
from ..explanation import CauseKind, Explanation, explain


def detect(evidence: EdgeEvidence) -> Explanation | None:
    if evidence.stop is not WalkEnd.FLAT:
        return None
    source = evidence.source
    assert source is not None and evidence.source_mask is not None
    if not _is_saturated(evidence, source):
        return None
    explanation = explain_saturation(evidence.experiments, evidence.value, evidence.mask, source, evidence.source_mask)
    return explanation.through(evidence.path).unless_too_large([evidence.failing.value])


def _is_saturated(evidence: EdgeEvidence, source: Value) -> bool:
    """Return whether the op leaves its limit sooner in float64, as its input shrinks. An op that clips does not."""
    experiments = evidence.experiments
    op = evidence.op
    call = experiments.call(op)
    output_index = op.outputs.index(evidence.value)
    limits = evidence.elements
    array = experiments.array(source)

    for factor in SHRINK_FACTORS:
        shrunk_call = call.with_input(op.inputs.index(source), rounded_to(array.data * factor, array.dtype))
        narrow = data_of(experiments.run(shrunk_call).outputs[output_index])
        wide = data_of(experiments.run(shrunk_call, is_wide=True).outputs[output_index])
        narrow_is_at_limit = narrow[evidence.mask] == limits
        wide_is_at_limit = wide[evidence.mask] == limits
        if (narrow_is_at_limit & ~wide_is_at_limit).any():
            return True
        if not narrow_is_at_limit.any():
            return False
    return False


def explain_saturation(
    experiments: Experiments, value: Value, mask: np.ndarray, source: Value, source_mask: np.ndarray
) -> Explanation:
    """Say to what the value's op rounded, and at which input."""
    if _broadcasts_to(value, source):  # the largest of a row saturates a cross entropy, although it has no gradient
        source_mask = np.broadcast_to(mask, source.shape)
    given = experiments.at(source, source_mask)
    result = float(experiments.at(value, mask)[0].real)
    largest = float(given[np.abs(given).argmax()].real)
    shown = f"{largest:.3g}"
    if shown == f"{result:.3g}":  # or a cast would seem to round 1 to 1
        shown = f"{largest:.8g}"
    return explain(CauseKind.ROUNDING, "saturated", value.producer, dtype=value.dtype, result=result, input=shown)


def _broadcasts_to(value: Value, source: Value) -> bool:
    """Return whether the value has the source's shape, but for any axes of length 1."""
    if len(source.shape) != len(value.shape):
        return False
    return all(length in (1, whole) for length, whole in zip(value.shape, source.shape))
