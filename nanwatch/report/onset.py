"""Finds where a run left its own normal range.

Each point is compared with the points just before it. A stretch of points that are out of range is an *excursion*.
Most excursions are harmless: a hard batch, a swing, a new stage of a curriculum. One is a blow-up only if it rose far,
the updates made it rise, and the run has not come back.

Sizes are compared in "bits", which means their log2.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterator, Sequence

import numpy as np

from .trend import Point

_WINDOW = 30  # the points before a point, which give its normal range
_MAX_GAP = 2  # points in range that do not end an excursion
_RECENT = 8  # the last points, which show where the run is now

# When a point is out of range. It must pass both the noise of its window and a margin.
_NOISE_MULTIPLE = 4.0  # of the usual change from one point to the next
_LOSS_MARGIN = 0.5  # of the usual size of the loss
_RUNAWAY_MARGIN = 3.0  # the same, for a loss that falls
_OUTPUT_MARGIN = 1.5  # bits
_GRADIENT_MARGIN = 3.0  # bits

# How far an excursion must rise, as multiples of the normal size.
_FAR = 30.0
_VERY_FAR = 300.0
_GRADIENT_RISE = 100.0
_LOSS_RISE = 100.0
_STEPS_OF_A_RISE = 3
_SMALL_OUTPUT = 1.0  # outputs below this count as this, since a layer may start at or near 0
_JUMP = 5.0  # a rise by this much in one step is a jump

# What shows that the updates were at work, as multiples of the normal weights.
_WEIGHTS_MOVED = 1.2
_WEIGHTS_GREW = 1.5

# How long a finite run must stay out, in points.
_PATIENCE = 30
_PATIENCE_IF_VERY_FAR = _RECENT
_FAST_RISE = 48  # its outputs must rise `_FAR` within so many points; a slower rise may follow the data
_BETTER_LOSS = 0.2  # a loss that has fallen by this share of its size is clearly better
_POINTS_FOR_A_FINITE_RUN = 255

# A slow blow-up looks like targets that grow, but for this: its loss stays far behind its outputs.
_SLOW_WEIGHTS_RISE = 10.0
_LOSS_LAG = 10.0
_SAME_SIZE = 1.5

# Outputs that follow growing targets rise smoothly, and slow down or catch up. Those of a blow-up leap, swing or race.
_POINTS_OF_A_SMOOTH_RISE = 16
_LEAP = 3.0  # in one step
_SWING = 2.0  # back from the highest output so far
_SLOWING = 0.5  # the bits of the second half of a rise, as a share of those of the first

# What shows that one batch set a calm run off.
_CALM_POINTS = 10
_POINTS_OF_A_RATE_JUMP = 3
_WEIGHTS_STILL = 1.05
_ODD_LOSS = 1000.0

RATE_RISE = 1.2  # a learning rate counts as risen from this multiple on
_TINY = 1e-30


@dataclass(frozen=True)
class Excursion:
    """The points of a run, and the indices of the first and the last one of an excursion."""

    points: Sequence[Point]
    first: int
    last: int

    @property
    def onset(self) -> Point:
        return self.points[self.first]

    @property
    def last_normal(self) -> Point:
        return self.points[self.first - 1]

    @property
    def before(self) -> Sequence[Point]:
        """The points that gave the normal range."""
        return self.points[max(0, self.first - _WINDOW) : self.first]

    @property
    def during(self) -> Sequence[Point]:
        return self.points[self.first : self.last + 1]

    @property
    def is_going_on(self) -> bool:
        return self.last >= len(self.points) - 1 - _MAX_GAP

    def have_weights_grown(self, weights: float) -> bool:
        """Return whether weights of this size have grown since the last normal step. If not, they are still good."""
        return weights > _WEIGHTS_GREW * self.last_normal.weights

    @property
    def has_rate_risen(self) -> bool:
        """Whether the learning rate at the onset was above that of a step before it."""
        return any(self.onset.rate > RATE_RISE * point.rate for point in self.before)

    @property
    def has_very_large_outputs(self) -> bool:
        """Whether the run's last outputs are very far above the normal ones."""
        return self.points[-1].output > _VERY_FAR * NormalRange(self.before).output


class NormalRange:
    """The usual sizes in the steps before an excursion."""

    def __init__(self, points: Sequence[Point]) -> None:
        losses = _column(points, "loss")
        low, self.loss, self.high_loss = np.quantile(losses, [0.1, 0.5, 0.9])
        self.loss_size = max(abs(self.loss), self.high_loss - low, _TINY)
        self.output = max(float(np.median(_column(points, "output"))), _SMALL_OUTPUT)
        self.gradient = float(np.median(_column(points, "gradient"))) or np.inf  # nothing is far above gradients of 0
        self.weights = points[-1].weights

    def loss_rise(self, loss: float) -> float:
        """Return how far a loss is from the usual one, in either direction, as a multiple of its usual size."""
        return abs(loss - self.loss) / self.loss_size

    def is_beaten_by(self, loss: float) -> bool:
        """Return whether a loss is clearly better than the usual one."""
        return loss < self.loss - _BETTER_LOSS * self.loss_size

    def is_left_by(self, points: Sequence[Point]) -> bool:
        """Return whether the last of these points are still out of this range."""
        recent = points[-_RECENT:]
        loss = np.median(_column(recent, "loss"))
        if loss > self.high_loss or self.loss_rise(loss) > _LOSS_RISE:
            return True
        # A network whose units have died has an ordinary loss, which stays at chance.
        return not self.is_beaten_by(float(loss)) and _column(recent, "output").min() > _VERY_FAR * self.output


def fast_blow_up(points: Sequence[Point]) -> Excursion | None:
    """Find a recent, fast blow-up in a finite run. The run may be healthy, so this asks for much evidence."""
    points = points[-_POINTS_FOR_A_FINITE_RUN:]
    outputs = [point.output for point in points if point.output]
    if not outputs or max(outputs[-2 * _PATIENCE :]) < _FAR * min(outputs):  # this settles nearly every call
        return None
    for excursion in _excursions(points):
        normal = NormalRange(excursion.before)
        if not excursion.have_weights_grown(points[-1].weights) or _came_with_the_data(excursion, normal):
            continue
        if _rose_fast_and_far(excursion, normal) and _has_lasted(excursion, normal):
            return excursion
    return None


def slow_blow_up(points: Sequence[Point]) -> Excursion | None:
    """Find a departure since which the loss has not improved, while the weights and the outputs have grown far."""
    output = np.median(_column(points[-_PATIENCE:], "output"))
    if output <= _VERY_FAR * min(point.output for point in points):  # this settles nearly every call
        return None
    usual_losses, _ = _usual_and_noise(_column(points, "loss"))
    found = [excursion for excursion in _excursions(points) if _began_a_slow_rise(excursion, output, usual_losses)]
    if not found:
        return None
    # Noise makes excursions too. The rise began with the last one that set out from the old size of the outputs.
    old_size = NormalRange(found[0].before).output
    from_old_size = [each for each in found if NormalRange(each.before).output <= _SAME_SIZE * old_size]
    return Excursion(points, from_old_size[-1].first, len(points) - 1)


def _began_a_slow_rise(excursion: Excursion, output: float, usual_losses: np.ndarray) -> bool:
    """`output` is the present size of the outputs, and `usual_losses` the median loss before each point."""
    normal = NormalRange(excursion.before)
    later_losses = usual_losses[excursion.first + _WINDOW :]
    if len(later_losses) == 0 or normal.is_beaten_by(later_losses.min()) or later_losses[-1] < normal.loss:
        return False
    output_rise = output / normal.output
    has_grown = output_rise > _VERY_FAR and excursion.points[-1].weights > _SLOW_WEIGHTS_RISE * normal.weights
    is_loss_behind = _LOSS_LAG * normal.loss_rise(later_losses[-1]) < output_rise
    return has_grown and is_loss_behind and not _came_with_the_data(excursion, normal)


def rise_at_end(points: Sequence[Point], is_divergence: bool) -> Excursion | None:
    """Find a rise that the run has not come back from. `is_divergence` says that the weights have grown."""
    excursions = list(_excursions(points))
    for excursion in excursions:
        normal = NormalRange(excursion.before)
        is_out = excursion.is_going_on or normal.is_left_by(points)
        if is_out and _rose_far(excursion, normal) and not _came_with_the_data(excursion, normal):
            return excursion
    if is_divergence and excursions and excursions[-1].is_going_on:
        return excursions[-1]
    return None


def _rose_far(excursion: Excursion, normal: NormalRange) -> bool:
    during = excursion.during
    if max(point.output for point in during) > _FAR * normal.output:
        return True
    if len(during) < _STEPS_OF_A_RISE:  # the loss or a gradient may spike for any hard batch
        return False
    if max(point.gradient for point in during) > _GRADIENT_RISE * normal.gradient:
        return True
    return max(normal.loss_rise(point.loss) for point in during) > _LOSS_RISE


def _rose_fast_and_far(excursion: Excursion, normal: NormalRange) -> bool:
    start = max(0, excursion.first - _FAST_RISE)
    outputs = _column(excursion.points[start : excursion.last + 1], "output")
    lows = np.quantile(_windows(outputs, _FAST_RISE), 0.25, axis=1)
    if not (outputs > _FAR * lows).any():
        return False
    output = _second_largest(_column(excursion.during, "output"))  # one hard batch is no blow-up
    if output > _VERY_FAR * normal.output:
        return True
    loss_rise = _second_largest([normal.loss_rise(point.loss) for point in excursion.during])
    return output > _FAR * normal.output and loss_rise > _LOSS_RISE


def _has_lasted(excursion: Excursion, normal: NormalRange) -> bool:
    since = excursion.points[excursion.first :]
    patience = _PATIENCE
    if min(point.output for point in since[-_RECENT:]) > _VERY_FAR * normal.output:
        patience = _PATIENCE_IF_VERY_FAR
    return len(since) >= patience and normal.is_left_by(since)


def began_with_odd_inputs(excursion: Excursion) -> bool:
    """Return whether the outputs jumped far in one step of a calm run."""
    highest = max(point.output for point in excursion.before)
    return _began_in_a_calm_run(excursion) and excursion.onset.output > _FAR * max(highest, _SMALL_OUTPUT)


def began_with_odd_targets(excursion: Excursion) -> bool:
    """Return whether the loss jumped in one step of a calm run, far beyond what its ordinary outputs explain."""
    first = excursion.onset
    highest = max(point.output for point in excursion.before)
    if not _began_in_a_calm_run(excursion) or not 0 < first.output < _SAME_SIZE * highest:
        return False
    return first.loss > _ODD_LOSS * max(abs(excursion.last_normal.loss), first.output**2)


def _began_in_a_calm_run(excursion: Excursion) -> bool:
    """Return whether the weights and the rate at the onset were as in the step just before it."""
    first = excursion.onset
    previous = excursion.last_normal
    if len(excursion.before) < _CALM_POINTS or first.number != previous.number + 1:
        return False
    # A warm-up raises the rate a little at each step. That makes a run slide, and never jump.
    is_rate_steady = all(first.rate <= RATE_RISE * point.rate for point in excursion.before[-_POINTS_OF_A_RATE_JUMP:])
    return is_rate_steady and first.weights < _WEIGHTS_STILL * previous.weights


def _came_with_the_data(excursion: Excursion, normal: NormalRange) -> bool:
    if _approaches_large_targets(excursion, normal) or _follows_growing_targets(excursion, normal):
        return True
    return _jumped_with_the_data(excursion, normal)


def _approaches_large_targets(excursion: Excursion, normal: NormalRange) -> bool:
    """Return whether the outputs are still smaller than the loss always was, and the loss has become no worse."""
    losses = _column(excursion.during, "loss")
    is_loss_usual = losses.min() > 0 and losses.max() < _SAME_SIZE * max(point.loss for point in excursion.before)
    return is_loss_usual and max(point.output for point in excursion.during) < normal.loss


def _follows_growing_targets(excursion: Excursion, normal: NormalRange) -> bool:
    """Return whether the outputs rose as they do when a model learns targets that grow, as in value learning."""
    last = max(excursion.last, excursion.first + _PATIENCE)
    points = excursion.points[excursion.first - 1 : last + 1]
    steps = _column(points, "number")
    if steps[-1] - steps[0] < _POINTS_OF_A_SMOOTH_RISE or excursion.has_rate_risen:
        return False
    if any(point.loss < 0 for point in points):  # a loss with no floor makes the outputs grow just as smoothly
        return False
    bits = np.log2(np.maximum(_column(points, "output"), _SMALL_OUTPUT))
    has_leapt = (np.diff(bits) / np.diff(steps) > np.log2(_LEAP)).any()
    has_swung = (np.maximum.accumulate(bits) - bits > np.log2(_SWING)).any()
    if has_leapt or has_swung or bits[-1] - bits[0] < np.log2(_JUMP):
        return False
    middle = np.interp((steps[0] + steps[-1]) / 2, steps, bits)
    has_slowed = bits[-1] - middle < _SLOWING * (middle - bits[0])
    return has_slowed or _have_outputs_caught_up(points, normal)


def _have_outputs_caught_up(points: Sequence[Point], normal: NormalRange) -> bool:
    """Return whether the loss rose first, beyond any error of such small outputs, and has since fallen behind them."""
    outputs = np.maximum(_column(points, "output"), _SMALL_OUTPUT)
    relative_losses = _column(points, "loss") / outputs**2
    top = int(np.argmax(relative_losses))
    has_loss_led = relative_losses[top] > 1 and normal.loss_rise(points[top].loss) > _LOSS_RISE
    were_outputs_small = outputs[top] < _JUMP * normal.output
    has_loss_fallen_behind = _LOSS_LAG * relative_losses[-1] < relative_losses[top]
    return has_loss_led and were_outputs_small and has_loss_fallen_behind


def _jumped_with_the_data(excursion: Excursion, normal: NormalRange) -> bool:
    """Return whether it began with a jump that the weights had no part in, and the updates made nothing worse."""
    first = excursion.onset
    if first.weights > _WEIGHTS_MOVED * normal.weights:
        return False
    previous = excursion.last_normal
    has_loss_jumped = abs(first.loss - previous.loss) > _JUMP * max(abs(previous.loss), normal.loss_size)
    has_output_jumped = first.output > _JUMP * max(previous.output, normal.output)
    if not has_loss_jumped and not has_output_jumped:
        return False
    for point in excursion.during:
        has_moved = not point.weights < _WEIGHTS_MOVED * normal.weights  # they may not be known
        is_much_worse = abs(point.loss) > _JUMP * abs(first.loss) or np.isnan(point.loss)
        if has_moved and is_much_worse and point.output > _JUMP * first.output:
            return False
    return True


def _excursions(points: Sequence[Point]) -> Iterator[Excursion]:
    """Yield each stretch of points that are out of range, the earliest first."""
    if len(points) < 2:
        return
    is_out = _is_loss_out(_column(points, "loss"))
    is_out |= _is_output_out(_column(points, "output"))
    is_out |= _is_peak_out(_column(points, "gradient"), _GRADIENT_MARGIN)
    indices = np.flatnonzero(is_out)
    gaps = np.flatnonzero(np.diff(indices) > _MAX_GAP + 1)
    for stretch in np.split(indices, gaps + 1):
        if len(stretch):
            yield Excursion(points, int(stretch[0]), int(stretch[-1]))


def _is_loss_out(losses: np.ndarray) -> np.ndarray:
    usual, noise = _usual_and_noise(losses)
    rise = losses - usual
    with np.errstate(invalid="ignore"):  # a stage of a pipeline has no loss
        has_risen = rise > np.maximum(noise, _LOSS_MARGIN * np.abs(usual))
        has_run_away = -rise > np.maximum(noise, _RUNAWAY_MARGIN * np.abs(usual))
    return has_risen | has_run_away


def _is_output_out(outputs: np.ndarray) -> np.ndarray:
    """Count outputs as out for as long as they go on rising. Early in a run, the rise itself would pass for noise."""
    is_out = _is_peak_out(outputs, _OUTPUT_MARGIN)
    for index in np.flatnonzero(outputs[1:] > _SAME_SIZE * outputs[:-1]):
        is_out[index + 1] |= is_out[index]
    return is_out


def _is_peak_out(peaks: np.ndarray, margin: float) -> np.ndarray:
    bits = np.log2(np.maximum(peaks, _TINY))
    usual, noise = _usual_and_noise(bits)
    return bits - usual > np.maximum(noise, margin)


def _usual_and_noise(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the median of the values before each one, and how far above it noise alone may go."""
    windows = _windows(values, _WINDOW)
    changes = np.abs(np.diff(windows, axis=1))
    return np.median(windows, axis=1), _NOISE_MULTIPLE * np.median(changes, axis=1)


def _windows(values: np.ndarray, length: int) -> np.ndarray:
    """Return a row for each value, with the values before it. Near the start, those that there are come repeatedly."""
    indices = np.arange(len(values))[:, None]
    distances = np.arange(length) % np.maximum(indices, 1) + 1
    return values[np.maximum(indices - distances, 0)]


def _column(points: Sequence[Point], name: str) -> np.ndarray:
    return np.array([getattr(point, name) for point in points], float)


def _second_largest(values: Sequence[float] | np.ndarray) -> float:
    if len(values) < 2:
        return 0.0
    return float(np.sort(values)[-2])
