"""Finds growth in the journal's rows: the lead-up to a fault, or an overflow that is about to happen.

Magnitudes are compared in "bits", which means their log2. Steady growth by some factor is then a straight line.
Cells are numbered as in `storage.journal.row_type`, and the loss counts as one more cell after them.
"""

from __future__ import annotations

from typing import NamedTuple, Sequence

import numpy as np

from ..core.arrays import FLOAT_TYPES, KIND_NAMES
from ..messages import say
from ..storage.journal import HAS_INF, HAS_NAN, KIND_SHIFT, MEASURED

# No warning is considered below these magnitudes. There is one for each of `KIND_NAMES`.
WORTH_A_LOOK = np.array([2048.0, 1e8, 1e8, 1e30], np.float32)

# What counts as growth.
_NOTABLE_BITS = 7  # growth by less than 128 times is ordinary training
_MAX_BITS_BELOW_PEAK = 4  # a value that has fallen back further is no longer growing
_MAX_BITS = 1023  # the largest power of two that a float can hold
_ONE_JUMP = 0.7  # a rise is one jump if a single step makes this share of it
_SUSTAINED_STEPS = 3
_RECENT_ROWS = 3
_CELLS_FITTED = 24  # of each group, those that rose the most

# How growth is worded, by its factor per step.
_NEARLY_DOUBLE = 1.85
_JUST_OVER_DOUBLE = 2.15
_MAX_FACTOR_IN_PERCENT = 1.5

# How steps are counted.
_MIN_GAPS_FOR_MEDIAN = 3
_LONGEST_GAP = 4  # times the usual one, between two rows of a model that shares its steps with others

# When a coming overflow is warned of.
_WINDOWS = (6, 16, 48)  # numbers of recent rows to which a line is fitted
_MIN_BITS_IN_WINDOW = 4
_MIN_CORRELATION = 0.97
_WARN_STEPS = 25

_TINY = 1e-9  # keeps a divisor above 0


class Growth(NamedTuple):
    """Describes a magnitude that grew from `start` at step `since` to `end` at step `until`."""

    since: int
    until: int
    steps: int  # between the two, however the user has numbered them
    start: float
    end: float
    is_steady: bool = True  # False for one jump

    @property
    def is_sustained(self) -> bool:
        return self.is_steady and self.steps >= _SUSTAINED_STEPS

    def describe(self, subject: str) -> str:
        """Return a sentence that says how `subject` grew."""
        fields = {"subject": subject, "since": self.since, "until": self.until, "start": self.start, "end": self.end}
        if self.steps < _SUSTAINED_STEPS:
            return say("growth.jumped", **fields)
        bits_per_step = (np.log2(self.end) - np.log2(self.start)) / self.steps
        factor = float(2**bits_per_step)
        if _NEARLY_DOUBLE < factor < _JUST_OVER_DOUBLE:
            return say("growth.doubled", **fields)
        if factor > _MAX_FACTOR_IN_PERCENT:
            return say("growth.fold", factor=factor, **fields)
        return say("growth.percent", percent=f"{factor - 1:.0%}", **fields)


def lead_up(rows: np.ndarray, layers: Sequence[str]) -> list[str]:
    """Return a sentence for each of the `growths`."""
    return [growth.describe(subject) for growth, subject in growths(rows, layers)]


def growths(rows: np.ndarray, layers: Sequence[str]) -> list[tuple[Growth, str]]:
    """Find at most one growth each in the gradients, the outputs and the loss, the earliest first.

    Each comes with the words for where it began, such as "outputs of `head`".
    """
    if len(rows) < 2 or not layers:
        return []
    bits = _bits(rows)
    recent_highs = np.fmax.reduce(bits[-_RECENT_ROWS:])
    lows = np.fmin.reduce(bits)
    rises = np.nan_to_num(recent_highs - lows)

    output_cells = np.arange(len(layers))
    gradient_cells = output_cells + len(layers)
    loss_cells = np.array([_loss_cell(layers)])
    found = []
    for cells in (gradient_cells, output_cells, loss_cells):
        growing = {}
        for cell in _steepest(cells, rises):
            growth = _fit_growth(rows["step"], bits[:, cell])
            if growth is not None:
                growing[cell] = growth
        if growing:
            cell = _first_to_grow(growing)
            found.append((growing[cell], _subject(cell, layers)))
    return sorted(found, key=lambda pair: pair[0].since)


def _steepest(cells: np.ndarray, rises: np.ndarray) -> list[int]:
    """Return those of the cells that rose notably, the steepest first."""
    order = np.argsort(-rises[cells], kind="stable")[:_CELLS_FITTED]
    return [int(cell) for cell in cells[order] if rises[cell] >= _NOTABLE_BITS]


def _first_to_grow(growing: dict[int, Growth]) -> int:
    """Return the cell whose growth began first. Of those within one step of that, take the first in the dict."""
    earliest = min(growth.since for growth in growing.values())
    early_cells = [cell for cell, growth in growing.items() if growth.since <= earliest + 1]
    return early_cells[0]


def coming_overflow(rows: np.ndarray, layers: Sequence[str], cells: Sequence[int]) -> str | None:
    """Return a warning if one of these cells is growing so steadily that it will soon leave its type's range."""
    rows = rows[-max(_WINDOWS) :]
    bits = _bits(rows)
    for cell in cells:
        if cell < _loss_cell(layers):
            dtype = KIND_NAMES[rows["flags"][-1, cell] >> KIND_SHIFT]
        else:
            dtype = "float32"
        for window in _WINDOWS:
            if len(rows) < window:
                break
            recent_numbers = rows["step"][-window:]
            recent_bits = bits[-window:, cell]
            steps_left = _steps_until_overflow(recent_numbers, recent_bits, dtype)
            if steps_left is None:
                continue
            growth = _fit_growth(rows["step"], bits[:, cell])
            if growth is None:
                growth = _growth_from_first_to_last(recent_numbers, recent_bits)
            sentence = growth.describe(_subject(cell, layers))
            return say("growth.warning", growth=sentence, dtype=dtype, steps=max(1, round(steps_left)))
    return None


def _steps_until_overflow(step_numbers: np.ndarray, bits: np.ndarray, dtype: str) -> float | None:
    """Extend a straight line to the type's largest value. Return None unless it fits well and gets there soon."""
    if np.isnan(bits).any() or bits[-1] - bits[0] < _MIN_BITS_IN_WINDOW:
        return None
    steps = _elapsed_steps(step_numbers).astype(float)
    bits_per_step = np.polyfit(steps, bits, 1)[0]
    correlation = np.corrcoef(steps, bits)[0, 1]
    largest_value = FLOAT_TYPES[dtype][1]
    steps_left = (np.log2(largest_value) - bits[-1]) / max(bits_per_step, _TINY)
    if correlation > _MIN_CORRELATION and steps_left <= _WARN_STEPS:
        return steps_left
    return None


def _growth_from_first_to_last(step_numbers: np.ndarray, bits: np.ndarray) -> Growth:
    start, end = 2 ** bits[[0, -1]]
    steps = int(_elapsed_steps(step_numbers)[-1])
    return Growth(int(step_numbers[0]), int(step_numbers[-1]), steps, start, end)


def _fit_growth(step_numbers: np.ndarray, bits: np.ndarray) -> Growth | None:
    """Return the growth of one cell from its onset to its last row, or None if it is not notable."""
    known = ~np.isnan(bits)
    steps = _elapsed_steps(step_numbers)[known]
    step_numbers = step_numbers[known]
    bits = bits[known]
    if len(bits) < 2:
        return None

    onset = _find_onset(steps, bits)
    rise = bits[-1] - bits[onset]
    has_fallen_back = bits[-1] < bits.max() - _MAX_BITS_BELOW_PEAK
    is_still_small = bits[-1] < _NOTABLE_BITS
    if rise < _NOTABLE_BITS or has_fallen_back or is_still_small:
        return None
    largest_jump = np.diff(bits[onset:]).max()
    return Growth(
        since=int(step_numbers[onset]),
        until=int(step_numbers[-1]),
        steps=int(steps[-1] - steps[onset]),
        start=float(2 ** bits[onset]),
        end=float(2 ** min(bits[-1], _MAX_BITS)),
        is_steady=bool(largest_jump < _ONE_JUMP * rise),
    )


def _find_onset(steps: np.ndarray, bits: np.ndarray) -> int:
    """Fit the shape "level, then a straight rise", and return the index at which the rise begins."""
    # Row i is that shape with its bend at index i. The row that correlates best with the data wins.
    shapes = np.maximum(steps[None, :] - steps[:-1, None], 0).astype(float)
    shapes -= shapes.mean(axis=1, keepdims=True)
    scores = shapes @ (bits - bits.mean()) / (np.linalg.norm(shapes, axis=1) + _TINY)
    return int(np.argmax(scores))


def _bits(rows: np.ndarray) -> np.ndarray:
    """Return log2 of the magnitudes, indexed by [row, cell]. It is NaN where there is no finite, positive one."""
    usable = (rows["flags"] & (MEASURED | HAS_NAN | HAS_INF)) == MEASURED
    with np.errstate(all="ignore"):
        peaks = np.where(usable, rows["peaks"], np.nan)
        magnitudes = np.column_stack([peaks, np.abs(rows["loss"])])
        bits = np.log2(magnitudes)
    return np.where(np.isfinite(bits), bits, np.nan)


def _elapsed_steps(step_numbers: np.ndarray) -> np.ndarray:
    """Count the steps from the first row to each. Where the user has set `watch.step`, the numbers jump."""
    gaps = np.diff(step_numbers)
    forward_gaps = gaps[gaps > 0]
    usual_gap = 1
    if len(forward_gaps) >= _MIN_GAPS_FOR_MEDIAN:
        usual_gap = int(np.median(forward_gaps))
    is_jump = (gaps <= 0) | (gaps > _LONGEST_GAP * usual_gap)
    return np.cumsum([0, *np.where(is_jump, usual_gap, gaps)])


def _loss_cell(layers: Sequence[str]) -> int:
    return 2 * len(layers)


def _subject(cell: int, layers: Sequence[str]) -> str:
    """Return the words for what a cell measures."""
    if cell == _loss_cell(layers):
        return say("harm.loss")
    layer = layers[cell % len(layers)]
    if cell < len(layers):
        measured = "outputs"
    else:
        measured = "gradients"
    if layer:
        return say(f"growth.{measured}", layer=layer)
    return say(f"growth.model_{measured}")
