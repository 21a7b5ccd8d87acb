"""Reads the lead-up to a fault out of the journal's rows."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import numpy as np

from ..core.arrays import FLOAT_TYPES, KIND_NAMES
from ..messages import say
from ..storage.journal import HAS_INF, HAS_NAN, KIND_SHIFT, MEASURED

_NOTABLE_BITS = 7  # growth by less than 128 times is ordinary training
_ONE_JUMP = 0.7  # of the whole rise
_SUSTAINED_STEPS = 3
_LONGEST_GAP = 4  # times the usual one, between two rows of a model that shares its steps with others
_WARN_STEPS = 25
_WINDOWS = (6, 16, 48)

# No warning is considered below these magnitudes, by element type.
WORTH_A_LOOK = np.array([2048.0, 1e8, 1e8, 1e30], np.float32)


class Growth(NamedTuple):
    since: int
    until: int
    steps: int  # between the two, however the user has numbered them
    start: float
    end: float
    is_steady: bool = True  # and not one jump

    @property
    def is_sustained(self) -> bool:
        return self.is_steady and self.steps >= _SUSTAINED_STEPS

    def described(self, subject: str) -> str:
        steps = self.steps
        fields = {"subject": subject, "since": self.since, "until": self.until, "start": self.start, "end": self.end}
        if steps < 3:
            return say("growth.jumped", **fields)
        factor = float(2 ** ((np.log2(self.end) - np.log2(self.start)) / steps))
        if 1.85 < factor < 2.15:
            return say("growth.doubled", **fields)
        if factor > 1.5:
            return say("growth.fold", factor=factor, **fields)
        return say("growth.percent", percent=f"{factor - 1:.0%}", **fields)


def _bits(rows: np.ndarray) -> np.ndarray:
    """log2 of each cell's magnitude, with the loss as a last column; NaN where there is no finite, positive one."""
    usable = (rows["flags"] & (MEASURED | HAS_NAN | HAS_INF)) == MEASURED
    with np.errstate(all="ignore"):
        bits = np.log2(np.column_stack([np.where(usable, rows["peaks"], np.nan), np.abs(rows["loss"])]))
    return np.where(np.isfinite(bits), bits, np.nan)


def _elapsed(numbers: np.ndarray) -> np.ndarray:
    """Count the steps from the first row to each. Where the user has set `watch.step`, the numbers jump."""
    gaps = np.diff(numbers)
    usual = 1
    if (gaps > 0).sum() > 2:
        usual = int(np.median(gaps[gaps > 0]))
    is_jump = (gaps <= 0) | (gaps > _LONGEST_GAP * usual)
    return np.cumsum([0, *np.where(is_jump, usual, gaps)])


def _growth(numbers: np.ndarray, bits: np.ndarray) -> Growth | None:
    """Fit "level, then a straight rise" and take the bend."""
    known = ~np.isnan(bits)
    steps = _elapsed(numbers)[known]
    numbers = numbers[known]
    bits = bits[known]
    if len(bits) < 2:
        return None
    ramps = np.maximum(steps[None, :] - steps[:-1, None], 0).astype(float)
    ramps -= ramps.mean(axis=1, keepdims=True)
    bend = int(np.argmax(ramps @ (bits - bits.mean()) / (np.linalg.norm(ramps, axis=1) + 1e-9)))
    if bits[-1] - bits[bend] < _NOTABLE_BITS or bits[-1] < bits.max() - 4 or bits[-1] < _NOTABLE_BITS:
        return None
    is_steady = bool(np.diff(bits[bend:]).max() < _ONE_JUMP * (bits[-1] - bits[bend]))
    start = float(2 ** bits[bend])
    end = float(2 ** min(bits[-1], 1023))
    return Growth(int(numbers[bend]), int(numbers[-1]), int(steps[-1] - steps[bend]), start, end, is_steady)


def _subject(cell: int, layers: Sequence[str]) -> str:
    if cell == 2 * len(layers):
        return say("harm.loss")
    name, what = layers[cell % len(layers)], "gradients" if cell >= len(layers) else "outputs"
    return say(f"growth.{what}", layer=name) if name else say(f"growth.model_{what}")


def lead_up(rows: np.ndarray, layers: Sequence[str]) -> list[str]:
    return [growth.described(subject) for growth, subject in growths(rows, layers)]


def growths(rows: np.ndarray, layers: Sequence[str]) -> list[tuple[Growth, str]]:
    """One each for the gradients, the outputs and the loss, if they were growing, with where it began."""
    if len(rows) < 2 or not layers:
        return []
    bits, count = _bits(rows), len(layers)
    rise = np.nan_to_num(np.fmax.reduce(bits[-3:]) - np.fmin.reduce(bits))
    found = []
    for cells in (np.arange(count, 2 * count), np.arange(count), np.array([2 * count])):
        steepest = [
            int(cell) for cell in cells[np.argsort(-rise[cells], kind="stable")[:24]] if rise[cell] >= _NOTABLE_BITS
        ]
        growing = [(growth, cell) for cell in steepest for growth in [_growth(rows["step"], bits[:, cell])] if growth]
        if growing:
            earliest = min(growth.since for growth, _ in growing)
            growth, cell = next((growth, cell) for growth, cell in growing if growth.since <= earliest + 1)
            found.append((growth, _subject(cell, layers)))
    return sorted(found, key=lambda pair: pair[0].since)


def coming_overflow(rows: np.ndarray, layers: Sequence[str], cells: Sequence[int]) -> str | None:
    """A warning, if one of these cells is growing so steadily that it will soon leave its type's range."""
    rows = rows[-_WINDOWS[-1] :]
    bits = _bits(rows)
    for cell in cells:
        dtype = KIND_NAMES[rows["flags"][-1, cell] >> KIND_SHIFT] if cell < 2 * len(layers) else "float32"
        for window in _WINDOWS:
            numbers = rows["step"][-window:]
            steps = _elapsed(numbers).astype(float)
            series = bits[-window:, cell]
            if len(series) < window or np.isnan(series).any() or series[-1] - series[0] < 4:
                continue
            slope = np.polyfit(steps - steps[0], series, 1)[0]
            steady = np.corrcoef(steps, series)[0, 1] > 0.97
            left = (np.log2(FLOAT_TYPES[dtype][1]) - series[-1]) / max(slope, 1e-9)
            if steady and left <= _WARN_STEPS:
                growth = _growth(rows["step"], bits[:, cell]) or Growth(
                    int(numbers[0]), int(numbers[-1]), int(steps[-1]), *2 ** series[[0, -1]]
                )
                described = growth.described(_subject(cell, layers))
                return say("growth.warning", growth=described, dtype=dtype, steps=max(1, round(left)))
    return None
