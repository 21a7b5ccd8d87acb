"""Finds the op whose result training has moved to its limit, as a likelihood moves `softplus` towards 0."""

from __future__ import annotations

import contextlib
import itertools

import numpy as np

from ..core import traits
from ..replay.graph import Op
from .ancestry import ancestor_ops
from .cause.evidence import OpEvidence
from .cause.failing_input import FailureMode
from .experiments import NoEvidence
from .step_inputs import InputKind

_NEARBY_OPS = 8
_AT_LIMIT = 1e-6
_DRIFTERS = traits.SATURATORS | traits.CROSS_ENTROPIES
_WITHOUT_UPPER_LIMIT = traits.CROSS_ENTROPIES | {"softplus", "exp"}


def find_drifter(evidence: OpEvidence) -> Op | None:
    """Find an `exp` that overflowed, or a saturated op just before the culprit, whose input is being trained."""
    failing = evidence.failing
    if failing is None or not evidence.incident.run_history.updates:
        return None
    nearby = list(itertools.islice(ancestor_ops([failing.value]), _NEARBY_OPS))
    if failing.mode is FailureMode.HUGE:
        ops = [op for op in [evidence.op, *nearby] if op.name == "exp" and _is_huge(op, evidence)]
    else:
        ops = [op for op in nearby if op.name in _DRIFTERS and _is_at_limit(op, evidence)]
    for op in ops:
        if evidence.step_inputs.depends_on(op.inputs[0], InputKind.WEIGHT):
            return op
    return None


def _is_huge(op: Op, evidence: OpEvidence) -> bool:
    return op is evidence.op or op.outputs[0].peak > 1 / _AT_LIMIT


def _is_at_limit(op: Op, evidence: OpEvidence) -> bool:
    with contextlib.suppress(NoEvidence):
        sizes = np.abs(evidence.experiments.array(op.outputs[-1]).data)  # a cross entropy gives its softmax first
        is_near_zero = op.name != "tanh" and (sizes < _AT_LIMIT).any()
        is_near_one = op.name not in _WITHOUT_UPPER_LIMIT and (sizes > 1 - _AT_LIMIT).any()
        return bool(is_near_zero or is_near_one)
    return False
