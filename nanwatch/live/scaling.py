"""Tells the overflows that a GradScaler is there to skip from those that no scale can cure."""

from __future__ import annotations

_PATIENCE = 16  # skipped updates in a row at one scale


class Overflows:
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
            return (
                f"The loss scale has collapsed from {self._highest:.3g} to {scale:.3g}, and gradients still overflow."
            )
        if self._streak > max(_PATIENCE, 2 * min(per_decrease, 50)):
            return f"The scaler has skipped {self._streak} updates in a row at loss scale {scale:.3g}."
        return None
