"""Holds all that the integrations may use of the guard. They import nothing else from this package."""

from __future__ import annotations

from typing import Any

from ..framework.layers import Layer
from ..framework.tensors import Tensor
from ..watch import Watch
from . import lifecycle
from .discovery import Discovery
from .lifecycle import at_exit
from .listeners.early_vote import vote_early
from .loop import Average, Loop, Rescued, ResumePlan
from .model import Attachment
from .unwatched_weights import bad_weights_in, bad_weights_of

__all__ = [
    "Attachment",
    "Average",
    "Discovery",
    "Handle",
    "Loop",
    "Rescued",
    "ResumePlan",
    "at_exit",
    "bad_weights_in",
    "bad_weights_of",
    "discover_with",
    "has_run_backward",
    "is_watched_layer",
    "is_watched_weight",
]

_PLAIN_ATTACH = Attachment()


class Handle:
    """One watched model, as a toolkit's integration sees it. Making a handle begins the watch.

    `network` is the model, or a DataParallel or the like around it. `watch.end` ends the watch.
    """

    def __init__(
        self, watch: Watch, network: Layer, optimizer: Any = None, attachment: Attachment = _PLAIN_ATTACH
    ) -> None:
        self.watch = watch
        self._model = lifecycle.begin(watch, network, optimizer, attachment)

    @property
    def is_watching(self) -> bool:
        return lifecycle.is_watching(self._model)

    def watches(self, network: Layer) -> bool:
        return self.is_watching and self._model.inventory.model() is network

    def settle(self) -> None:
        """Act now on whatever has been found and put off, as before a save that does not go through Paddle."""
        __tracebackhide__ = True
        if self.is_watching:
            lifecycle.session().settle([self._model])

    def vote_now(self) -> None:
        """Let the ranks vote on the steps so far. All must call this at one point, which comes once for each update."""
        __tracebackhide__ = True
        if self.is_watching:
            vote_early(lifecycle.session(), self._model)

    def note_checkpoint(self, path: str) -> None:
        """Note a checkpoint that the toolkit has written, unless the state is known to hold harm."""
        if self.is_watching and not self._model.allowances.has_passed_harm:
            self._model.history.note_checkpoint(path, str, lifecycle.session().program.steps.count)

    def drop(self) -> None:
        """Stop watching this network, with no last check. The watch can go on with another."""
        lifecycle.end(self._model, None, check=False)


def discover_with(discovery: Discovery) -> None:
    """Keep Paddle patched from now on, and show `discovery` all that is not watched."""
    program = lifecycle.session().program
    program.discover_with(discovery)
    program.thread()


def has_run_backward() -> bool:
    return lifecycle.session().program.steps.count > 0


def is_watched_layer(layer: Layer) -> bool:
    return lifecycle.session().program.registry.find(layer) is not None


def is_watched_weight(weight: Tensor) -> bool:
    return lifecycle.session().program.registry.slot_of(weight) is not None
