"""Holds what belongs to one thread of the program."""

from __future__ import annotations

from typing import Any, Callable

from ..capture.inventory import Inventory
from ..capture.recorder import Recorder
from ..capture.registry import Registry
from ..core.threads import this_thread
from .gradients import GradientTracker
from .undo.log import UndoLog


class ThreadState:
    """One thread's open step: the record of what it has run, and the copies that undo it."""

    def __init__(self, registry: Registry, gradients: GradientTracker, on_backward: Callable[..., Any]) -> None:
        self.undo = UndoLog(gradients)
        self.recorder = Recorder(registry, self.undo.add, on_backward)
        self.thread = this_thread()
        self._is_updating = False
        self._weights_have_moved = False

    @property
    def is_updating(self) -> bool:
        """Whether an optimizer is running. One such as LBFGS runs whole steps meanwhile."""
        return self._is_updating

    @property
    def weights_have_moved(self) -> bool:
        """Whether the optimizer that is running has already written to the weights."""
        return self._weights_have_moved

    def abandon_step(self, inventory: Inventory) -> None:
        """Close the open step, since its backward has run in another thread and has had a fault there."""
        self.recorder.forget_calls()
        self.undo.after_undo(inventory)

    def begin_update(self) -> None:
        self._is_updating = True

    def note_write_to_weights(self) -> None:
        self._weights_have_moved = self._is_updating

    def end_update(self) -> None:
        self._is_updating = False
        self._weights_have_moved = False
