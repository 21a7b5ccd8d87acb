"""Detects an overflow on reasonable inputs, whose result is too large for its type."""

from __future__ import annotations

import numpy as np

from ....core.arrays import FLOAT_TYPES
from ...step_inputs import InputKind
from ..evidence import SizeEvidence
from ..explanation import CauseKind, Explanation, explain
from ..failing_input import FailureMode

# This many products in a row are a deep or unrolled network. No single op explains its growth.
_DEEP_CHAIN = 4

# An input of another kind got its size before this step, in a way that is not known.
_MAY_BE_LARGE = (InputKind.WEIGHT, InputKind.GRADIENT, InputKind.TABLE)


def detect(evidence: SizeEvidence) -> Explanation | None:
    largest = evidence.largest_inputs
    if largest is None:
        return None
    step_inputs = evidence.step_inputs
    culprit = evidence.about_op.op
    failing = evidence.about_op.failing
    assert failing is not None
    if largest.start is not None and step_inputs.kind_of(largest.start) not in _MAY_BE_LARGE:
        return None
    if largest.products >= _DEEP_CHAIN or largest.amplifier.name == "rnn":
        return None
    if failing.mode is FailureMode.TINY and step_inputs.kind_of(failing.value) == InputKind.BATCH:
        return None

    dtype = culprit.outputs[0].dtype
    if dtype not in FLOAT_TYPES:
        dtype = failing.value.dtype
    _, limit = FLOAT_TYPES[dtype]
    size = float(np.abs(failing.elements).max())
    explanation = explain(CauseKind.ROUNDING, "too_narrow", culprit, dtype=dtype, size=size, limit=limit)
    if largest.amplifier is culprit:
        return explanation
    return explanation.through([largest.amplifier])
