"""Keeps a few numbers for each finite step of a run, however long that is. Older steps are thinned out."""

from __future__ import annotations

import math
from typing import NamedTuple, Sequence

import numpy as np

from ..storage.journal import HAS_INF, HAS_NAN

_POINTS_PER_DOUBLING = 128  # of a point's age; the newest 255 steps are all kept
_THINNING_INTERVAL = 256  # points
_MASK_SIZE = 1e4  # an output that is this large in the first step is taken for scores with an additive mask
_MASK_TOLERANCE = 2.0


class Point(NamedTuple):
    """The numbers of one step. Each is NaN if it is not known, and a peak is 0 if nothing was measured."""

    number: int  # how many points were added before it
    tick: int  # the process's count of backward calls; unlike `step`, the user cannot set it
    step: int
    loss: float
    rate: float  # the learning rate of the update before this step
    output: float  # the largest of any layer
    output_layer: int  # an index into the journal's layers
    gradient: float
    gradient_layer: int
    weights: float  # the sum of the peaks of the trained weights
    # A rollback to just after this step changes these two.
    next_step: int
    good_tick: int  # if this step was normal, the state from before the step with this tick is good


class Trend:
    """The points of one model, the oldest first."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self._count = 0
        self._was_rolled_back = False  # since the last point was added
        self._masks: dict[int, float] = {}  # the first peak, by layer

    def add(self, tick: int, step: int, loss: float, rate: float, peaks: list[float], weights: float) -> None:
        """Add a step. `peaks` are the cells of its row in the journal."""
        layer_count = len(peaks) // 2
        outputs = self._without_masks(peaks[:layer_count])
        gradients = peaks[layer_count:]
        output = max(outputs)
        gradient = max(gradients)
        output_layer = outputs.index(output)
        gradient_layer = gradients.index(gradient)
        if self._was_rolled_back and self.points:
            self.points[-1] = self.points[-1]._replace(next_step=step)
        self._was_rolled_back = False
        sizes = (output, output_layer, gradient, gradient_layer, weights)
        self.points.append(Point(self._count, tick, step, loss, rate, *sizes, next_step=step + 1, good_tick=tick))
        self._count += 1
        if self._count % _THINNING_INTERVAL == 0:
            self._thin_out()

    def _without_masks(self, outputs: list[float]) -> list[float]:
        """Set those peaks to 0 that only show a mask such as -1e9. It would hide all growth below it."""
        if self._count == 0:
            self._masks = {layer: peak for layer, peak in enumerate(outputs) if peak >= _MASK_SIZE}
        for layer, first_peak in self._masks.items():
            if first_peak / _MASK_TOLERANCE < outputs[layer] < first_peak * _MASK_TOLERANCE:
                outputs[layer] = 0.0
        return outputs

    def _thin_out(self) -> None:
        kept = []
        for point in self.points:
            doublings = ((self._count - point.number) // _POINTS_PER_DOUBLING).bit_length()
            spacing = 1 << max(0, doublings - 1)
            if point.number % spacing == 0:
                kept.append(point)
        self.points = kept

    def forget_from(self, tick: int) -> None:
        """Drop the steps that a rollback has undone."""
        while self.points and self.points[-1].tick >= tick:
            self.points.pop()
        if self.points:
            self.points[-1] = self.points[-1]._replace(good_tick=tick)
        self._was_rolled_back = True


def points_in(rows: np.ndarray) -> Sequence[Point]:
    """Make the points of a saved journal. It has no weights, and a row does not say whether its step was a fault."""
    trend = Trend()
    for tick, row in enumerate(rows):
        has_bad_gradients = (row["flags"][len(row["flags"]) // 2 :] & (HAS_NAN | HAS_INF)).any()
        if len(row["peaks"]) and math.isfinite(row["loss"]) and not has_bad_gradients:
            peaks = np.nan_to_num(row["peaks"]).tolist()
            trend.add(tick, int(row["step"]), float(row["loss"]), float(row["learning_rate"]), peaks, math.nan)
    return trend.points
