"""Describes what last wrote to a model's weights."""

from __future__ import annotations

import enum
from typing import NamedTuple

from ..core.sites import Site


class WriteKind(enum.Enum):
    """How the weights got their values."""

    BUILT = "as the model was when the watch began"
    LOADED = "by set_state_dict"
    WRITTEN = "by the program, and not from gradients"
    UNSEEN = "by nothing that nanwatch saw; a scan at a fixed point has found the value"
    REPORTED = "not at all, since a stop that they caused"
    UPDATED = "by an optimizer, or by hand from gradients"


class WeightWrite(NamedTuple):
    """One write to the weights. The fields from `optimizer` on are set if an optimizer made it."""

    kind: WriteKind
    step: int
    site: Site | None = None
    optimizer: str | None = None
    learning_rate: float | None = None
    epsilon: float | None = None

    @property
    def is_by_the_program(self) -> bool:
        return self.site is not None and self.optimizer is None
