"""Tells the overflows that a GradScaler is there to skip from those that no scale can cure."""

from __future__ import annotations

import weakref
from typing import Any

from ..messages import say

_PATIENCE = 16  # skipped updates in a row at one scale
_MAX_OVERFLOWS_PER_DECREASE = 50  # a scaler that waits longer than this is given no more patience for it
_COLLAPSE = 8  # a scale below 1 has collapsed once it has fallen by this factor


class Overflows:
    """The record of one scaler's overflows."""

    def __init__(self) -> None:
        self._highest_scale = 0.0
        self._last_scale = 0.0  # at an overflow
        self._streak = 0  # of updates that overflowed at that scale
        self._last_update = -1

    def note_healthy(self, scale: float) -> None:
        self._highest_scale = max(self._highest_scale, scale)
        self._streak = 0

    def note_overflow(self, scale: float, update: int, per_decrease: int) -> str | None:
        """Count an overflow. Return why it is a fault, or None if it is not. The steps of one update count once."""
        self._highest_scale = max(self._highest_scale, scale)
        if scale != self._last_scale:
            self._last_scale = scale
            self._streak = 0
        if update != self._last_update:
            self._streak += 1
        self._last_update = update
        if scale < 1 and scale <= self._highest_scale / _COLLAPSE:
            return say("note.scale_collapsed", highest=self._highest_scale, scale=scale)
        if self._streak > max(_PATIENCE, 2 * min(per_decrease, _MAX_OVERFLOWS_PER_DECREASE)):
            return say("note.scaler_stuck", count=self._streak, scale=scale)
        return None


_by_scaler: weakref.WeakKeyDictionary[Any, Overflows] = weakref.WeakKeyDictionary()


def overflows_of(scaler: Any) -> Overflows:
    """Return the scaler's record, which lasts as long as the scaler."""
    return _by_scaler.setdefault(scaler, Overflows())
