"""Detects an overflow at a huge number that an earlier op put in place of NaN or Inf.

Some pooling ops turn NaN into the lowest number of its type, and `nan_to_num` turns Inf into the largest.
"""

from __future__ import annotations

import numpy as np

from ...blame.infinities import is_at_limit_of_type
from ...experiments import is_real
from ..evidence import OpEvidence
from ..explanation import Explanation
from .hidden_nan import explain_hidden


def detect(evidence: OpEvidence) -> Explanation | None:
    failing = evidence.failing
    if failing is None or failing.has_nan or not failing.is_overflow:
        return None
    value = failing.value
    while value.producer is not None and not value.bad and is_real(value):
        inputs = [each for each in value.producer.inputs if is_real(each)]
        if not inputs:
            return None
        bad_inputs = [each for each in inputs if each.bad]
        if bad_inputs and is_at_limit_of_type(value):
            data = evidence.experiments.array(value).data.ravel()
            number = float(data[np.abs(data).argmax()])
            explanation = explain_hidden(evidence, value.producer, bad_inputs[0], number)
            return explanation.unless_too_large(evidence.values_given())
        value = max(inputs, key=lambda each: each.peak)
    return None
