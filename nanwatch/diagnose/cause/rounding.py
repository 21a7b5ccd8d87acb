"""Whether rounding made the failing value: a float64 shadow of the ops behind it does not have it."""

from __future__ import annotations

import numpy as np

from ...core import traits
from ...core.arrays import Array
from ...replay.graph import Op, Value
from ..blame.propagation import BadResult
from ..experiments import Experiments, can_rerun, is_real, ops_behind
from .explanation import CauseKind, Explanation, explain
from .failing_input import SHRINKS, FailingInput

_SHADOW_ELEMENTS = 20e6
_SHADOW_OPS = 60


def rounding_behind(experiments: Experiments, hop: BadResult, failing: FailingInput) -> Explanation | None:
    value, mask = failing.value, failing.mask
    ops = ops_behind([value], _SHADOW_ELEMENTS)[:_SHADOW_OPS]
    if not ops or value.dtype == "float64" or np.isinf(failing.elements).any():
        return None
    (wide,) = experiments.shadow([value], ops)
    edges = np.round(failing.elements)
    narrow_gap, gap = np.abs(failing.elements - edges), np.abs(wide.data[mask] - edges)
    is_on_edge = bool(narrow_gap.any()) and (gap <= 1e-3 * narrow_gap)[narrow_gap > 0].all()
    if not is_on_edge:
        if still_fails(experiments, hop, value, wide):
            return None
        # Where the true value is on the edge, float64 leaves only its own noise, which any small change reshuffles.
        (again,) = experiments.shadow([value], ops, _scaled_a_little)
        if not (np.abs(again.data[mask] - wide.data[mask]) < 0.1 * gap).any():
            return None
    return _locate(experiments, value, mask, ops)


def _scaled_a_little(value: Value, array: Array) -> Array:
    is_generic = is_real(value) and (value.producer is not None or (array.data % 1).any())
    return Array(array.data * (1 + 3e-13), "float64") if is_generic else array


def still_fails(experiments: Experiments, hop: BadResult, value: Value, wide: Array) -> bool:
    call = experiments.call(hop.op, hop.run).with_input(hop.op.inputs.index(value), wide)
    result = hop.target.of(experiments.run(call, is_wide=True))
    was_bad = hop.target.bad_in(experiments.array(hop.result))
    return result is None or result.data.shape != was_bad.shape or bool((result.bad() & was_bad).sum() == was_bad.sum())


def is_round(elements: np.ndarray) -> bool:
    """Values that ops round or saturate to."""
    return bool(elements.size) and bool(np.isin(np.abs(elements), (0, 1, np.inf)).all())


def _locate(experiments: Experiments, value: Value, mask: np.ndarray, ops: list[Op]) -> Explanation | None:
    """Go back through round values, to the op that first made one."""
    path: list[Op] = []
    while value.producer is not None:
        op = value.producer
        if value in op.inner:
            value = op.inner[value]
            continue
        supports = experiments.supports(value, mask) if can_rerun(op) else {}
        made = {source: support for source, support in supports.items() if source.producer in ops and is_real(source)}
        earlier = [source for source, support in made.items() if is_round(experiments.at(source, support))]
        if op.name in traits.MOVERS | traits.PICKERS and op.name != "cast":
            earlier = list(made)
        if not earlier:
            return _describe(experiments, value, mask, ops, supports, path)
        path.insert(0, op)
        value, mask = earlier[0], supports[earlier[0]]
    return None


def _describe(
    experiments: Experiments,
    value: Value,
    mask: np.ndarray,
    ops: list[Op],
    supports: dict[Value, np.ndarray],
    path: list[Op],
) -> Explanation | None:
    """None unless float64 gives something else at one of the elements."""
    narrow = experiments.at(value, mask)
    if len(supports) == 1 and is_round(narrow):
        finding = saturated(experiments, value, mask, *next(iter(supports.items())))
    else:
        wide = experiments.shadow([value], [op for op in ops if op.time <= value.time])[0].data[mask]
        differing = np.flatnonzero(np.isfinite(wide) & (wide != narrow))
        if not differing.size:
            return None
        numbers = {"narrow": f"{narrow[differing[0]]:.9g}", "wide": f"{wide[differing[0]]:.12g}"}
        finding = explain(CauseKind.ROUNDING, "cancelled", value.producer, dtype=value.dtype, **numbers)
    finding.path = path
    return finding


def saturated(
    experiments: Experiments, value: Value, mask: np.ndarray, source: Value, support: np.ndarray
) -> Explanation:
    given = experiments.at(source, mask if source.shape == value.shape else support)
    result, largest = float(experiments.at(value, mask)[0].real), float(given[np.abs(given).argmax()].real)
    digits = 8 if f"{largest:.3g}" == f"{result:.3g}" else 3  # or a cast would seem to round 1 to 1
    shown = f"{largest:.{digits}g}"
    return explain(CauseKind.ROUNDING, "saturated", value.producer, dtype=value.dtype, result=result, input=shown)


def is_saturated(experiments: Experiments, value: Value, mask: np.ndarray, source: Value) -> bool:
    """An op that saturates lets go of its limit sooner in float64, as its input shrinks. One that clips does not."""
    op = value.producer
    assert op is not None
    call, index, stuck = experiments.call(op), op.outputs.index(value), experiments.at(value, mask)
    array = experiments.array(source)
    for factor in SHRINKS:
        shrunk = Array(np.asarray(array.data * factor), "float64").astype(array.dtype)
        results = (
            experiments.run(call.with_input(op.inputs.index(source), shrunk), is_wide) for is_wide in (False, True)
        )
        narrow, wide = ((each.outputs[index] or Array.empty()).data[mask] == stuck for each in results)
        if (narrow & ~wide).any() or not narrow.any():
            return bool((narrow & ~wide).any())
    return False
