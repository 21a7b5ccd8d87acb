"""Tells the overflows that a GradScaler is there to skip from those that no scale can cure."""

from __future__ import annotations

from ..messages import say

_PATIENCE = 16  # skipped updates in a row at one scale


class Overflows:
    """The record of one scaler."""

    def __init__(self) -> None:
        self._highest = self._scale = 0.0
        self._streak = 0
        self._last_update = -1

    def healthy(self, scale: float) -> None:
        self._highest, self._streak = max(self._highest, scale), 0

    def overflowed(self, scale: float, updates: int, per_decrease: int) -> str | None:
        """Why this overflow is a fault, if it is. Accumulated steps of one update count once."""
        self._highest = max(self._highest, scale)
        if scale != self._scale:
            self._scale, self._streak = scale, 0
        self._streak += updates != self._last_update
        self._last_update = updates
        if scale < 1 and scale <= self._highest / 8:
            return say("note.scale_collapsed", highest=self._highest, scale=scale)
        if self._streak > max(_PATIENCE, 2 * min(per_decrease, 50)):
            return say("note.scaler_stuck", count=self._streak, scale=scale)
        return None
