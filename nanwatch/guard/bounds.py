"""Shows that an update cannot have made a weight non-finite, so that the weights need not be read after it.

The step's own scan gives the largest gradient. With that and the optimizer's settings, an upper bound on the weights
and on the optimizer's state is carried from update to update. They are read again when it grows large or old.
"""

from __future__ import annotations

from typing import NamedTuple, Sequence

from ..core.arrays import F16
from ..framework.optimizers import Settings
from ..native import quick
from ..scan.readings import Readings

_LIMIT = 1e15  # its square, and a sum of millions of those, are still finite in float32
_MAX_AGE = 64  # updates; the proof assumes that the optimizer's kernel is right


@quick
class Bound(NamedTuple):
    """No weight that one optimizer trains, and nothing in its state, is larger than this."""

    weights: float
    state: float
    settings: Settings
    read_at: int  # the step whose update was last followed by a scan
    age: int = 0

    @classmethod
    def measured(cls, readings: Sequence[Readings], settings: Settings, step: int) -> Bound | None:
        """From a scan of the weights, and then of the state if there is any."""
        if not readings or any(read.bad or F16 in read.kinds for read in readings):
            return None
        return cls(max(readings[0].peaks), max(max(read.peaks) for read in readings), settings, step)

    @property
    def is_old(self) -> bool:
        return self.age >= _MAX_AGE

    def after_update(self, rate: float, gradient: float) -> Bound | None:
        """None if it can no longer be shown. `gradient` is the largest; clipping only makes it smaller."""
        settings, rate = self.settings, abs(rate) * self.settings.rate_factor
        gradient = gradient * settings.gradient_factor + settings.decay * (self.weights + 1)
        if settings.epsilon is None:
            state = settings.momentum * self.state + gradient
            move = rate * (state + gradient)
        else:
            state = max(self.state, gradient)
            move = rate * (state / (settings.epsilon * (1 - settings.momentum)) + settings.decay * self.weights)
        weights = self.weights + move
        if not self.is_old and weights < _LIMIT and state < _LIMIT and gradient < _LIMIT:  # no NaN passes
            return Bound(weights, state, settings, self.read_at, self.age + 1)
        return None
