"""Follows one model's run, and knows whether it has blown up and since when."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Sequence

from ...capture.inventory import TensorSlot
from ...fault import Fault, StepValues
from ...report import lead_up, onset
from ...report.onset import Excursion, NormalRange
from ...report.trend import Point, Trend

_STEPS_BETWEEN_LOOKS = 4
_STEPS_BETWEEN_SLOW_LOOKS = 64  # a multiple of those
_SUDDEN_GROWTH = 1.2  # of the weights, in one update
_SHOT_UP = 5.0  # within a few steps
_FEW_STEPS = 4


@dataclass(frozen=True)
class BlowUp:
    """A time from which the run has been out of its normal range."""

    onset: int  # the step after the last normal one
    good_tick: int  # the state from before the step with this tick is known to be good
    rate: float  # the learning rate at the onset, or NaN
    lines: Sequence[str]  # when it began, and then what grew
    steps: Sequence[StepValues]
    layer: str | None  # the one with the largest output
    normal: NormalRange | None

    def describe_in(self, fault: Fault) -> None:
        fault.onset = self.onset
        fault.lead_up = list(self.lines)
        fault.onset_steps = list(self.steps)


class BlowUps:
    """The trend of one model, and its present blow-up if it has one."""

    def __init__(self, layers: Sequence[str]) -> None:
        self.present: BlowUp | None = None
        self._layers = layers
        self._trend = Trend()
        self._weight_peaks: dict[str, float] = {}  # by the name of the weight
        self._weights = math.nan
        self._steps = 0

    @property
    def points(self) -> Sequence[Point]:
        """The steps that had no fault, from the first on. The older ones are thinned out."""
        return self._trend.points

    def note_weights(self, slots: Sequence[TensorSlot | None], peaks: Sequence[float]) -> None:
        """Note the peaks of some weights. Each optimizer's are scanned by themselves."""
        for slot, peak in zip(slots, peaks):
            if slot is not None and not slot.is_state:
                self._weight_peaks[slot.name] = peak
        self._weights = sum(self._weight_peaks.values())

    def add_step(self, tick: int, step: int, loss: float, rate: float, peaks: list[float]) -> bool:
        """Add a step that had no fault. Return whether it shows a new blow-up."""
        self._trend.add(tick, step, loss, rate, peaks, self._weights)
        self._steps += 1
        if self._steps % _STEPS_BETWEEN_LOOKS:
            return False
        points = self._trend.points
        if self.present is not None:
            if self.present.normal is None or not self.present.normal.is_left_by(points):
                self.present = None
            return False
        excursion = onset.fast_blow_up(points)
        if excursion is None and self._steps % _STEPS_BETWEEN_SLOW_LOOKS == 0:
            excursion = onset.slow_blow_up(points)
        if excursion is not None:
            self.present = self._blow_up_of(excursion)
        return excursion is not None

    def describe_lead_up(self, fault: Fault, tick: int, rate: float) -> None:
        """Tell a fault what has grown before it. If that is a blow-up, take it as the present one.

        `tick` is that of the faulty step, and `rate` that of the last update.
        """
        if self.present is None and fault.phase not in ("input", "parameter"):
            points = [point for point in self._trend.points if point.tick < tick or fault.phase == "optimizer"]
            is_divergence = fault.cause.kind == "divergence" or self._have_weights_shot_up(points)
            excursion = onset.rise_at_end(points, is_divergence)
            if excursion is None:
                if is_divergence and points and self._weights > _SUDDEN_GROWTH * points[-1].weights:
                    self.present = _blow_up_in_one_update(points[-1], fault.step, rate)
            elif is_divergence or excursion.have_weights_grown(self._weights):
                self.present = self._blow_up_of(excursion)
            else:
                fault.lead_up = lead_up.growth(excursion, self._layers)
        if self.present is not None:
            self.present.describe_in(fault)

    def _have_weights_shot_up(self, points: Sequence[Point]) -> bool:
        """Return whether the last few updates have multiplied the weights. float16 overflows before they are huge."""
        recent = points[-_FEW_STEPS:]
        return bool(recent) and self._weights > _SHOT_UP * recent[0].weights

    @property
    def have_weights_shot_up(self) -> bool:
        return self._have_weights_shot_up(self._trend.points)

    def growth_so_far(self, is_divergence: bool = False) -> Excursion | None:
        """Find an excursion that is not over, whether or not it has lasted. It must have risen far, or the weights."""
        return onset.rise_at_end(self._trend.points, is_divergence)

    def blow_up_at_end(self) -> BlowUp | None:
        """Return the blow-up at the end of a run. There is no more time to see whether it lasts."""
        if self.present is None:
            excursion = self.growth_so_far()
            if (
                excursion is not None
                and excursion.has_very_large_outputs
                and excursion.have_weights_grown(self._weights)
            ):
                return self._blow_up_of(excursion)
        return self.present

    def after_rollback(self, tick: int) -> None:
        """Go on from the state before the step with this tick."""
        self.present = None
        self._trend.forget_from(tick)

    def _blow_up_of(self, excursion: Excursion) -> BlowUp:
        last_normal = excursion.last_normal
        highest = max(excursion.during, key=lambda point: point.output)
        layer = None
        if highest.output:
            layer = self._layers[highest.output_layer]
        return BlowUp(
            onset=last_normal.next_step,
            good_tick=last_normal.good_tick,
            rate=excursion.onset.rate,
            lines=lead_up.story(excursion, self._layers),
            steps=lead_up.steps_around(excursion),
            layer=layer,
            normal=NormalRange(excursion.before),
        )


def _blow_up_in_one_update(last: Point, faulty_step: int, rate: float) -> BlowUp:
    step = min(last.next_step, faulty_step)
    lines = [lead_up.beginning(step, rate, [last])]
    return BlowUp(step, last.good_tick, rate, lines, [lead_up.values_of(last)], layer=None, normal=None)
