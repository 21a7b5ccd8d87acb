"""Finds steady growth in the journal's rows that is about to overflow.

Magnitudes are compared in "bits", which means their log2. Steady growth by some factor is then a straight line.
Cells are numbered as in `storage.journal.row_type`, and the loss counts as one more cell after them.
"""

from __future__ import annotations

from typing import Sequence

import numpy as np

from ..core.arrays import FLOAT_TYPES, KIND_NAMES
from ..messages import say
from ..storage.journal import HAS_INF, HAS_NAN, KIND_SHIFT, MEASURED
from .lead_up import describe_growth

# No warning is considered below these magnitudes. There is one for each of `KIND_NAMES`.
WORTH_A_LOOK = np.array([2048.0, 1e8, 1e8, 1e30], np.float32)

# How steps are counted.
_MIN_GAPS_FOR_MEDIAN = 3
_LONGEST_GAP = 4  # times the usual one, between two rows of a model that shares its steps with others

# When a coming overflow is warned of.
_WINDOWS = (6, 16, 48)  # numbers of recent rows to which a line is fitted
_MIN_BITS_IN_WINDOW = 4
_MIN_CORRELATION = 0.97
_WARN_STEPS = 25

_TINY = 1e-9  # keeps a divisor above 0


def coming_overflow(rows: np.ndarray, layers: Sequence[str], cells: Sequence[int]) -> str | None:
    """Return a warning if one of these cells is growing so steadily that it will soon leave its type's range."""
    rows = rows[-max(_WINDOWS) :]
    values = _values(rows)
    for cell in cells:
        if cell < _loss_cell(layers):
            dtype = KIND_NAMES[rows["flags"][-1, cell] >> KIND_SHIFT]
        else:
            dtype = "float32"
        for window in _WINDOWS:
            if len(rows) < window:
                break
            steps = rows["step"][-window:]
            recent = values[-window:, cell]
            steps_left = _steps_until_overflow(steps, np.log2(np.abs(recent)), dtype)
            if steps_left is not None:
                sentence = describe_growth(_subject(cell, layers), steps.tolist(), recent.tolist())
                return say("growth.warning", growth=sentence, dtype=dtype, steps=max(1, round(steps_left)))
    return None


def _values(rows: np.ndarray) -> np.ndarray:
    """Return the cells and the loss, indexed by [row, cell]. A value is NaN if it is 0, not finite or not measured."""
    usable = (rows["flags"] & (MEASURED | HAS_NAN | HAS_INF)) == MEASURED
    values = np.column_stack([np.where(usable, rows["peaks"], np.nan), rows["loss"]])
    return np.where(np.isfinite(values) & (values != 0), values, np.nan)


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
