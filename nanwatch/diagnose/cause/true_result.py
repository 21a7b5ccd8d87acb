"""Tells a wrong kernel from a true singularity: whether the true result is well defined where Paddle gave none."""

from __future__ import annotations

import dataclasses
from typing import Callable, Sequence

import numpy as np

from ...core import traits
from ...core.api_calls import outermost
from ...core.arrays import FLOAT_TYPES, Array
from ...core.calls import OpCall
from ...replay.graph import NAN, Op, Value
from ..blame.propagation import BadResult
from ..experiments import Experiments, can_rerun, is_real, narrowed

_ORDINARY = 1e6  # beyond this, or below its inverse, the input is to blame and not the kernel
_FAR = 1e30  # stands in for an infinity
_DIRECTIONS = 12
_RELATIVE, _ABSOLUTE = 1e-2, 1e-4  # slopes this close agree


def true_result(experiments: Experiments, hop: BadResult, ops: Sequence[Op]) -> float | None:
    """At one of the elements where the op failed. None if it has none that its type could hold."""
    op = hop.op
    if hop.result.dtype not in ("float32", "float64") or op.execution_state.amp or op.in_backward or not can_rerun(op):
        return None
    if op.name in traits.REMAINDERS:
        return None
    if hop.run is not None:
        result = None if op.name in traits.ARITHMETIC else _slope(experiments, hop)
    else:
        result = _value(experiments, hop, _same_call(op, ops))
    return result if result is not None and (np.isinf(result) or abs(result) < _ORDINARY) else None


def _is_ordinary(elements: np.ndarray) -> bool:
    sizes = np.abs(elements[np.isfinite(elements) & (elements != 0)])
    return not sizes.size or 1 / _ORDINARY < sizes.max() < _ORDINARY


def _slope(experiments: Experiments, hop: BadResult) -> float | None:
    """At the first bad element, if the op is differentiable there."""
    op = hop.op
    call, bad = experiments.call(op, hop.run), hop.target.bad_in(experiments.array(hop.result))
    given = experiments.array(op.inputs[hop.target.index]).data.astype("float64")
    first = np.arange(bad.size).reshape(bad.shape) == bad.argmax()
    if any(value.bad or value.peak > _ORDINARY for value in op.inputs) or not _is_ordinary(given[first]):
        return None
    if any(seed.bad().any() or op.outputs[output].bad for output, seed in call.seeds.items()):
        return None

    sizes = np.maximum(1.0, np.abs(given))
    slopes = _Slopes(experiments, call, hop.target.index, given)
    slope = slopes.along(first * sizes)
    if slope is None or not (op.name in traits.ELEMENTWISE or slopes.add_up(bad * sizes)):
        return None
    return slope / sizes[first].item()


class _Slopes:
    """Finite differences in float64, as input `index` of a call moves away from `given`."""

    def __init__(self, experiments: Experiments, call: OpCall, index: int, given: np.ndarray) -> None:
        self._experiments, self._index, self._given = experiments, index, given
        self._forward, self._seeds = dataclasses.replace(call, seeds={}), call.seeds
        self._here = self._results_at(given)

    def along(self, direction: np.ndarray) -> float | None:
        """None at a kink or a jump, where the two sides do not close in on one slope."""
        rough, wide_gaps = self._slopes_and_gaps(direction, 1e-5)
        slopes, gaps = self._slopes_and_gaps(direction, 1e-7)
        is_closing = gaps <= wide_gaps / 10 + _RELATIVE * np.abs(slopes) + _ABSOLUTE
        if not (is_closing.all() and np.allclose(rough, slopes, _RELATIVE, _ABSOLUTE)):
            return None
        return float((slopes * np.concatenate([seed.data.ravel() for seed in self._seeds.values()])).sum().real)

    def add_up(self, reach: np.ndarray) -> bool:
        """As a gradient's do. Equal eigenvalues have a slope along some axes, and no gradient."""
        one, other = (reach * self._experiments.random.uniform(-1, 1, reach.shape) for _ in range(2))
        slopes = [slope for slope in map(self.along, (one, other, one + other)) if slope is not None]
        return len(slopes) == 3 and bool(np.isclose(slopes[0] + slopes[1], slopes[2], _RELATIVE, _ABSOLUTE))

    def _slopes_and_gaps(self, direction: np.ndarray, step: float) -> tuple[np.ndarray, np.ndarray]:
        ahead = (self._results_at(self._given + step * direction) - self._here) / step
        behind = (self._here - self._results_at(self._given - step * direction)) / step
        return (ahead + behind) / 2, np.abs(ahead - behind)

    def _results_at(self, point: np.ndarray) -> np.ndarray:
        moved = self._forward.with_input(self._index, Array(np.array(point), "float64"))
        outputs = self._experiments.run(moved, is_wide=True).outputs
        return np.concatenate([(outputs[output] or Array.empty()).data.ravel() for output in self._seeds])


def _same_call(op: Op, ops: Sequence[Op]) -> list[Op]:
    """The ops of the public function that this one is part of. One that a layer runs stands alone."""
    if op.api is None or not op.api.rpartition(".")[2].islower():
        return [op]
    first = last = list(ops).index(op)

    def belongs(other: Op) -> bool:
        return other.site == op.site and outermost(other.api_call) == outermost(op.api_call)

    while first > 0 and belongs(ops[first - 1]):
        first -= 1
    while last + 1 < len(ops) and belongs(ops[last + 1]):
        last += 1
    return list(ops[first : last + 1])


def _value(experiments: Experiments, hop: BadResult, ops: list[Op]) -> float | None:
    """The limit, as the inputs approach their values from several directions. Every NaN must have one."""
    computing = [op for op in ops if op.inputs and op.name not in traits.MOVERS]
    results = [value for op in ops for value in op.outputs[:1]]
    result = hop.result if len(computing) == 1 else results[-1]
    if not result.bad or not all(map(can_rerun, ops)) or (len(computing) == 1 and hop.op.name in traits.ARITHMETIC):
        return None
    inside = [op for op in ops if op.inputs]
    made = {value for op in ops for value in op.outputs if value.producer is op}
    given = {value for op in inside for value in op.inputs if value not in made and is_real(value)}
    bad = experiments.array(result).bad()
    if any(value.bad & NAN or not _is_ordinary(experiments.at(value, narrowed(bad, value.shape))) for value in given):
        return None
    where = np.unravel_index(
        np.isnan(experiments.array(result).data).argmax() if result.bad & NAN else bad.argmax(), bad.shape
    )
    wide = float(experiments.shadow([result], inside)[0].data[where])
    if np.isfinite(wide):
        return wide if len(computing) == 1 and abs(wide) < FLOAT_TYPES[result.dtype][1] else None
    if not result.bad & NAN:
        return None
    nans = np.isnan(experiments.array(result).data)
    tries = np.array(
        [experiments.shadow([result], inside, _approach(experiments, given))[0].data[nans] for _ in range(_DIRECTIONS)]
    )
    limits = np.where(np.abs(tries) > _FAR / 100, np.sign(tries) * np.inf, tries)
    if np.isinf(limits).any() and not any(value.bad for value in given):  # finite inputs at a true singularity
        return None
    return float(np.round(limits[0, 0], 9)) if np.allclose(limits, limits[0], 1e-5, 1e-9) else None


def _approach(experiments: Experiments, given: set[Value]) -> Callable[[Value, Array], Array]:
    """Zeros become tiny and infinities huge, each by a factor of its own."""

    def change(value: Value, array: Array) -> Array:
        if value not in given:
            return array
        factors, data = 10 ** experiments.random.uniform(-1, 1, array.data.shape), array.data
        moved = np.where(data == 0, factors / _FAR, data * (1 + 1e-12 * factors))
        return Array(np.where(np.isinf(data), np.sign(data) * _FAR * factors, moved), "float64")

    return change
