"""Computes what an op's gradient should have been where it was NaN or Inf, by finite differences in float64."""

from __future__ import annotations

import dataclasses

import numpy as np

from ...core import traits
from ...core.arrays import Array
from ...core.calls import OpCall
from ..blame.propagation import BadResult
from ..experiments import Experiments, data_of
from .true_output import ORDINARY, is_ordinary

_COARSE_STEP = 1e-5
_FINE_STEP = 1e-7
_CLOSING_FACTOR = 10  # with the fine step, the slopes on the two sides must be this many times closer

# Slopes that are this close agree.
_RELATIVE_TOLERANCE = 1e-2
_ABSOLUTE_TOLERANCE = 1e-4


def true_gradient(experiments: Experiments, result: BadResult) -> float | None:
    """Compute the gradient at the first non-finite element. Return None if the op is not differentiable there."""
    op = result.op
    target = result.target
    call = experiments.call(op, result.run)
    bad = target.bad_in(experiments.array(result.value))
    point = experiments.array(op.inputs[target.index]).data.astype("float64")
    first_bad = np.arange(bad.size).reshape(bad.shape) == bad.argmax()
    if any(value.bad or value.peak > ORDINARY for value in op.inputs) or not is_ordinary(point[first_bad]):
        return None
    if any(seed.bad().any() or op.outputs[index].bad for index, seed in call.seeds.items()):
        return None

    scales = np.maximum(1.0, np.abs(point))
    differences = _FiniteDifferences(experiments, call, target.index, point)
    slope = differences.slope_along(first_bad * scales)
    if slope is None:
        return None
    if op.name not in traits.ELEMENTWISE and not differences.are_additive(bad * scales):
        return None
    return slope / scales[first_bad].item()


class _FiniteDifferences:
    """Measures how a call's results change as its input number `index` moves away from `point`."""

    def __init__(self, experiments: Experiments, call: OpCall, index: int, point: np.ndarray) -> None:
        self._experiments = experiments
        self._forward = dataclasses.replace(call, seeds={})
        self._seeds = call.seeds
        self._index = index
        self._point = point
        self._results_at_point = self._results_at(point)

    def slope_along(self, direction: np.ndarray) -> float | None:
        """Return the slope, weighted as backward weights it, or None at a kink or a jump."""
        coarse_slopes, coarse_gaps = self._slopes_and_gaps(direction, _COARSE_STEP)
        slopes, gaps = self._slopes_and_gaps(direction, _FINE_STEP)
        allowed_gaps = coarse_gaps / _CLOSING_FACTOR + _RELATIVE_TOLERANCE * np.abs(slopes) + _ABSOLUTE_TOLERANCE
        if not (gaps <= allowed_gaps).all():
            return None
        if not np.allclose(coarse_slopes, slopes, _RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE):
            return None
        weights = np.concatenate([seed.data.ravel() for seed in self._seeds.values()])
        return float((slopes * weights).sum().real)

    def are_additive(self, reach: np.ndarray) -> bool:
        """Return whether the slopes in two random directions add up, as those of a gradient do.

        Equal eigenvalues, for example, have a slope along some axes but no gradient.
        """
        one = reach * self._experiments.random.uniform(-1, 1, reach.shape)
        other = reach * self._experiments.random.uniform(-1, 1, reach.shape)
        along_one = self.slope_along(one)
        along_other = self.slope_along(other)
        along_both = self.slope_along(one + other)
        if along_one is None or along_other is None or along_both is None:
            return False
        return bool(np.isclose(along_one + along_other, along_both, _RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE))

    def _slopes_and_gaps(self, direction: np.ndarray, step: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean of the slopes on the two sides, and how far they are apart."""
        ahead = (self._results_at(self._point + step * direction) - self._results_at_point) / step
        behind = (self._results_at_point - self._results_at(self._point - step * direction)) / step
        return (ahead + behind) / 2, np.abs(ahead - behind)

    def _results_at(self, point: np.ndarray) -> np.ndarray:
        """Run the op, and join the outputs that were given a gradient into one flat array."""
        call = self._forward.with_input(self._index, Array(np.array(point), "float64"))
        outputs = self._experiments.run(call, is_wide=True).outputs
        return np.concatenate([data_of(outputs[index]).ravel() for index in self._seeds])
