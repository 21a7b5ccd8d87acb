"""Detects an op that fails for any values because it ran over too few elements, as the mean of none does."""

from __future__ import annotations

import itertools
from math import prod

from ....core import traits
from ....replay.graph import Op, Value
from ...ancestry import ancestor_ops
from ..evidence import OpEvidence
from ..explanation import CauseKind, Explanation, explain

_NEARBY_OPS = 6
_NEARBY_OPS_OF_A_WALK = 12


def detect(evidence: OpEvidence) -> Explanation | None:
    if not evidence.fails_for_any_values:
        return None
    op = evidence.op
    nearby = itertools.islice(ancestor_ops(op.inputs), _NEARBY_OPS)
    related = [each for each in nearby if each.site == op.site or op.name == "divide"]
    explanation = too_few_in([op, *related])
    if explanation is None and op.name in traits.IGNORERS:  # it has ignored every element
        return explain(CauseKind.TOO_FEW, "no_elements", op)
    return explanation


def too_few_in(ops: list[Op]) -> Explanation | None:
    """Find a reduction with at most one element for each of its results, or else an op with an empty input."""
    for op in ops:
        if op.name not in traits.REDUCTIONS or not op.inputs:
            continue
        count = prod(op.inputs[0].shape)
        if count == 0:
            return explain(CauseKind.TOO_FEW, "no_elements", op)
        if count <= prod(op.outputs[0].shape):
            return explain(CauseKind.TOO_FEW, "one_element", op)
    for op in ops:
        if any(0 in value.shape for value in op.inputs):
            return explain(CauseKind.TOO_FEW, "no_elements", op)
    return None


def nearby_ops(values: list[Value]) -> list[Op]:
    """List the ops in which to look for too few elements at the end of a walk."""
    return list(itertools.islice(ancestor_ops(values), _NEARBY_OPS_OF_A_WALK))
