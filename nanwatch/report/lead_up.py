"""Describes a blow-up with its real numbers."""

from __future__ import annotations

import math
from typing import Sequence

import numpy as np

from ..fault import StepValues
from ..messages import say
from .onset import RATE_RISE, Excursion
from .trend import Point

_NOTABLE_RISE = 30.0  # a peak that has grown less is not worth a sentence
_STEPS_BEFORE = 20  # the table's first column is about so many points before the onset

# When a rate of growth is stated, and how it is worded.
_MIN_STEPS_FOR_A_RATE = 3
_RATE_TOLERANCE = 0.25  # each step must grow at the mean rate, give or take this share of it
_MAX_DEVIATION = 0.3  # and give or take so many bits
_NEARLY_DOUBLE = 1.85
_JUST_OVER_DOUBLE = 2.15
_MAX_FACTOR_IN_PERCENT = 1.5


def story(excursion: Excursion, layers: Sequence[str]) -> list[str]:
    """Say when a blow-up began, and then what grew."""
    began = beginning(excursion.last_normal.next_step, excursion.onset.rate, excursion.before)
    return [began, *growth(excursion, layers)]


def growth(excursion: Excursion, layers: Sequence[str]) -> list[str]:
    """Say how the largest output, the largest gradient and the loss went from the last normal step to their peak."""
    points = [excursion.last_normal, *excursion.during]
    lines = []
    for name in ("output", "gradient", "loss"):
        values = [getattr(point, name) for point in points]
        top = int(np.argmax(np.abs(values)))
        if abs(values[top]) > _NOTABLE_RISE * abs(values[0]):
            subject = _subject(name, points[top], layers)
            steps = [point.step for point in points]
            lines.append(describe_growth(subject, steps[: top + 1], values[: top + 1]))
    return lines


def _subject(name: str, point: Point, layers: Sequence[str]) -> str:
    if name == "loss":
        return say("harm.loss")
    layer = layers[getattr(point, f"{name}_layer")]
    if layer:
        return say(f"growth.largest_{name}_in", layer=layer)
    return say(f"growth.largest_{name}")


def describe_growth(subject: str, steps: Sequence[int], values: Sequence[float]) -> str:
    """Say how a value went from its first step to its last. Give a rate only if every step grew at that rate."""
    fields = {"subject": subject, "since": steps[0], "until": steps[-1], "start": values[0], "end": values[-1]}
    factor = _steady_factor(steps, values)
    if factor is None:
        return say("growth.went", **fields)
    if _NEARLY_DOUBLE < factor < _JUST_OVER_DOUBLE:
        return say("growth.doubled", **fields)
    if factor > _MAX_FACTOR_IN_PERCENT:
        return say("growth.fold", factor=factor, **fields)
    return say("growth.percent", percent=f"{factor - 1:.0%}", **fields)


def _steady_factor(steps: Sequence[int], values: Sequence[float]) -> float | None:
    """Return the factor by which the values grew in each step, or None if there is no one such factor."""
    has_every_step = (np.diff(steps) == 1).all()
    if len(values) <= _MIN_STEPS_FOR_A_RATE or not has_every_step or min(values) <= 0:
        return None
    bits_per_step = np.diff(np.log2(values))
    mean = bits_per_step.mean()
    if (np.abs(bits_per_step - mean) > min(_RATE_TOLERANCE * mean, _MAX_DEVIATION)).any():
        return None
    return float(2**mean)


def steps_around(excursion: Excursion) -> list[StepValues]:
    """Pick a few steps for a table: two before the onset, the onset, and then up to the last finite step."""
    last = len(excursion.points) - 1
    first = excursion.first
    middle = (first + excursion.last) // 2
    indices = {max(0, first - _STEPS_BEFORE), first - 1, first, middle, excursion.last, last}
    return [values_of(excursion.points[index]) for index in sorted(indices)]


def values_of(point: Point) -> StepValues:
    return StepValues(point.step, _if_known(point.loss), point.output or None, _if_known(point.rate))


def beginning(onset: int, rate: float, before: Sequence[Point]) -> str:
    """Say when a blow-up began, and what the learning rate had done up to then."""
    if math.isnan(rate):
        return say("blow_up.began", step=onset)
    earlier_rates = [point.rate for point in before if not math.isnan(point.rate)]
    if earlier_rates and rate > RATE_RISE * earlier_rates[0]:
        return say("blow_up.began_after_rise", step=onset, rate=rate, earlier=earlier_rates[0])
    return say("blow_up.began_at_rate", step=onset, rate=rate)


def _if_known(value: float) -> float | None:
    if math.isnan(value):
        return None
    return value
