"""Describes where a run stood when an exception ended it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence


@dataclass(frozen=True)
class Divergence:
    """What is known of a blow-up that the run had not come back from."""

    onset: int | None
    good_tick: int | None  # the state from before the step with this tick is known to be good
    snapshot_steps: Sequence[int] = ()  # the step of each trained model's snapshot, if those are being saved


@dataclass(frozen=True)
class Occasion:
    """Where the run stood when the exception was met."""

    step: int | None  # None if the program may have changed the state since the exception
    position: dict[str, int]  # the toolkit's counters
    was_updating: bool
    divergence: Divergence | None

    @property
    def is_wreck(self) -> bool:
        """Whether the state is that of a run which had blown up."""
        return self.divergence is not None and not self.divergence.snapshot_steps
