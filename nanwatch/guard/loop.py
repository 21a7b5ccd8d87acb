"""Defines what a watch knows of the training loop around it. Each toolkit has a subclass in `integrations`."""

from __future__ import annotations

import functools
from pathlib import Path
from types import FrameType
from typing import Any, Callable, Mapping, NamedTuple, Sequence


class Average(NamedTuple):
    """A running average of a model's weights, such as an EMA. `counter` names where `owner` counts its updates."""

    tensors: Mapping[str, Any]
    owner: Any = None
    counter: str | None = None

    @property
    def updates(self) -> int:
        if self.counter is None:
            return 0
        return getattr(self.owner, self.counter)

    def set_updates(self, updates: int) -> None:
        if self.counter is not None:
            setattr(self.owner, self.counter, updates)


class Rescued(NamedTuple):
    """What has just been written to a rescue checkpoint."""

    position: dict[str, int]  # the toolkit's counters
    models: Sequence[Any]  # in the order of their files
    optimizer_endings: Mapping[Any, str]  # for each optimizer, how the name of its file ends


class ResumePlan(NamedTuple):
    """How to make a rescue fit a toolkit's resume option. It waits for the exit, so it must keep no model alive."""

    prepare: Callable[[Path], str | None]  # as `Loop.prepare_resume`, given the stem
    loads_all: bool = False  # whether the option loads more than the first model and the first optimizer


class Loop:
    """Describes the training loop. This base class serves scripts that use no toolkit."""

    needs_every_weight = False  # whether its resume option wants a frozen base in the checkpoint too

    def position(self, frames: Sequence[FrameType]) -> dict[str, int]:
        """Return the toolkit's own counters, as its log shows them. `frames` are innermost first."""
        return {}

    def averages(self, frames: Sequence[FrameType]) -> list[Average]:
        """List the toolkit's averages of the weights. A rollback takes them back too."""
        return []

    def checkpoint_at(self, path: str) -> str:
        """Return what the toolkit's resume option takes for weights that were saved to `path`."""
        return path

    def counters_in_optimizer_state(self, position: dict[str, int]) -> dict[str, int]:
        """Return the entries that the toolkit adds to an optimizer's state when it saves that."""
        return {}

    def plan_resume(self, frames: Sequence[FrameType], rescued: Rescued) -> ResumePlan | None:
        """Take from the running toolkit what its resume option will need. Return None if the option would not work."""
        return ResumePlan(functools.partial(self.prepare_resume, position=rescued.position))

    def prepare_resume(self, stem: Path, position: dict[str, int]) -> str | None:
        """Write what else the toolkit's resume option needs, and say how to use it. Return None if there is none.

        The rescue's files are `stem` with their suffixes.
        """
        return None
