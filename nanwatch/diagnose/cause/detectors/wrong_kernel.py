"""Detects a kernel that gives NaN or Inf, on the CPU too, where the true result is well defined."""

from __future__ import annotations

import numpy as np

from ....core import traits
from ...experiments import NoEvidence, can_rerun
from ..evidence import OpEvidence
from ..explanation import CauseKind, Explanation, explain
from ..true_gradient import true_gradient
from ..true_output import ORDINARY, true_output
from .too_few_elements import too_few_in


def detect(evidence: OpEvidence) -> Explanation | None:
    if not _can_be_checked(evidence):
        return None
    try:
        number = _true_result(evidence)
    except NoEvidence:  # this only leaves the kernel unchecked, so the search goes on
        return None
    if number is None or not (np.isinf(number) or abs(number) < ORDINARY):
        return None

    if evidence.result.run is None:
        explanation = explain(CauseKind.KERNEL, "wrong_value", evidence.op, result=number)
    else:
        explanation = explain(CauseKind.KERNEL, "wrong_slope", evidence.op, result=number)
    # Weights that have grown far give a kernel inputs that it was never meant for.
    return explanation.unless_too_large(evidence.op.inputs)


def _can_be_checked(evidence: OpEvidence) -> bool:
    op = evidence.op
    if not evidence.fails_on_cpu or too_few_in([op]) is not None:
        return False
    if evidence.result.value.dtype not in ("float32", "float64") or op.execution_state.amp:
        return False
    return not op.in_backward and can_rerun(op) and op.name not in traits.REMAINDERS


def _true_result(evidence: OpEvidence) -> float | None:
    """Compute the true result at one of the elements where the op failed, if it has one."""
    if evidence.result.run is None:
        return true_output(evidence.experiments, evidence.result, evidence.traced_ops)
    if evidence.op.name in traits.ARITHMETIC:
        return None
    return true_gradient(evidence.experiments, evidence.result)
