"""Detects that rounding made the failing elements: they are not there when the ops behind them run in float64."""

from __future__ import annotations

import contextlib

import numpy as np

from ....core import traits
from ....core.arrays import Array
from ....replay.graph import Op, Value
from ...experiments import Experiments, NoEvidence, can_rerun, is_real, ops_behind
from ..element_walk import is_round
from ..evidence import OpEvidence
from ..explanation import CauseKind, Explanation, explain
from ..failing_input import FailingInput, still_fails
from .saturation import explain_saturation

_MAX_ELEMENTS = 20e6
_MAX_OPS = 60
_MAX_OPS_TRIED = 12
_WRONG = 0.5  # a relative error from which an element has no correct digit
_MUCH_CLOSER = 1e-3  # as a share of an element's distance from the edge
_STABLE = 0.1  # the same
_TINY_SHARE = 3e-13


def detect(evidence: OpEvidence) -> Explanation | None:
    failing = evidence.failing
    if failing is None or failing.has_nan or failing.has_infinity or failing.is_overflow:
        return None
    if failing.value.dtype == "float64":
        return None
    ops = ops_behind(failing.value, _MAX_ELEMENTS)[:_MAX_OPS]
    try:
        if not ops or not _is_from_rounding(evidence, failing, ops):
            return None
        explanation = _find_rounding_op(evidence.experiments, failing, ops)
    except NoEvidence:  # the walk through the elements needs less, and may still find the cause
        return None
    if explanation is None:
        return None
    lost_in = []
    with contextlib.suppress(NoEvidence):  # the cause is sure without them
        lost_in = _ops_that_lose_precision(evidence.experiments, failing, ops)
    return explanation.with_precision_lost_in(lost_in).unless_too_large([failing.value])


def _ops_that_lose_precision(experiments: Experiments, failing: FailingInput, ops: list[Op]) -> list[Op]:
    """Find the fewest of the nearest ops that, in float64, give the failing elements nearly their true values."""
    true = experiments.in_float64(failing.value, ops).data[failing.mask]
    tolerance = _MUCH_CLOSER * np.abs(true - failing.elements)
    needed = ops
    for count in range(1, min(len(ops), _MAX_OPS_TRIED)):
        errors = np.abs(experiments.in_float64(failing.value, ops[:count]).data[failing.mask] - true)
        if (errors <= tolerance).all():
            needed = ops[:count]
            break
    return sorted(needed, key=lambda op: op.time)


def _is_from_rounding(evidence: OpEvidence, failing: FailingInput, ops: list[Op]) -> bool:
    experiments = evidence.experiments
    wide = experiments.in_float64(failing.value, ops)
    wide_elements = wide.data[failing.mask]
    edges = np.round(failing.elements)
    narrow_gaps = np.abs(failing.elements - edges)
    wide_gaps = np.abs(wide_elements - edges)

    # Rounding may have carried elements over the edge that are on it in float64.
    is_much_closer = wide_gaps <= _MUCH_CLOSER * narrow_gaps
    if narrow_gaps.any() and is_much_closer[narrow_gaps > 0].all():
        return True
    if still_fails(experiments, evidence.result, failing.value, wide):
        return False
    # If the true value is on the edge, float64 misses it only by its own noise, which any small change alters.
    again = experiments.in_float64(failing.value, ops, _scaled_a_little)
    movements = np.abs(again.data[failing.mask] - wide_elements)
    return bool((movements < _STABLE * wide_gaps).any())


def _scaled_a_little(value: Value, array: Array) -> Array:
    """Change floating-point values very slightly. An input of whole numbers is exact, and stays as it is."""
    if is_real(value) and (value.producer is not None or (array.data % 1).any()):
        return Array(array.data * (1 + _TINY_SHARE), "float64")
    return array


def _find_rounding_op(experiments: Experiments, failing: FailingInput, ops: list[Op]) -> Explanation | None:
    """Go back through round numbers and wrong ones, to the op that first made one."""
    value = failing.value
    mask = failing.mask
    path: list[Op] = []
    while value.producer is not None:
        op = value.producer
        if value in op.inner:
            value = op.inner[value]
            continue
        supports = {}
        if can_rerun(op):
            supports = experiments.supports(value, mask)
        computed = [source for source in supports if source.producer in ops and is_real(source)]
        earlier = [source for source in computed if is_round(experiments.at(source, supports[source]))]
        if op.name in traits.MOVERS | traits.PICKERS and op.name != "cast":  # it cannot round
            earlier = computed
        if not earlier and not is_round(experiments.at(value, mask)):
            earlier = [source for source in computed if _is_already_wrong(experiments, source, supports[source], ops)]
        if not earlier:
            explanation = _explain_at(experiments, value, mask, supports, ops)
            if explanation is None:
                return None
            return explanation.through(path)
        path.insert(0, op)
        value = earlier[0]
        mask = supports[value]
    return None


def _is_already_wrong(experiments: Experiments, value: Value, mask: np.ndarray, ops: list[Op]) -> bool:
    """Return whether all the masked elements are far from what float64 gives."""
    earlier_ops = [op for op in ops if op.time <= value.time]
    wide = experiments.in_float64(value, earlier_ops).data[mask]
    return bool((np.abs(experiments.at(value, mask) - wide) > _WRONG * np.abs(wide)).all())


def _explain_at(
    experiments: Experiments, value: Value, mask: np.ndarray, supports: dict[Value, np.ndarray], ops: list[Op]
) -> Explanation | None:
    """Say how the value's op rounded. Return None if float64 gives the same elements."""
    narrow = experiments.at(value, mask)
    if len(supports) == 1 and is_round(narrow):
        (source,) = supports
        return explain_saturation(experiments, value, mask, source, supports[source])

    earlier_ops = [op for op in ops if op.time <= value.time]
    wide = experiments.in_float64(value, earlier_ops).data[mask]
    differing = np.flatnonzero(np.isfinite(wide) & (wide != narrow))
    if not differing.size:
        return None
    first = differing[0]
    return explain(
        CauseKind.ROUNDING,
        "cancelled",
        value.producer,
        dtype=value.dtype,
        narrow=f"{narrow[first]:.9g}",
        wide=f"{wide[first]:.12g}",
    )
