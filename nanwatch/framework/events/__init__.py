"""Tells listeners about updates, loss scaling, loading, saving, and buffers that are bound to another tensor."""

from __future__ import annotations

from typing import Callable

from .. import loaders
from ..patches import Patches
from .saves import IN_SAVE, SaveEvents, SaveListener
from .updates import IN_FLEET, UpdateEvents, UpdateListener
from .writes import WriteEvents, WriteListener

__all__ = ["IN_FLEET", "IN_SAVE", "Events", "SaveListener", "UpdateListener", "WriteListener"]


class Events:
    """Patches Paddle so that the listeners hear of its events, until `close` is called.

    They hear only of what happens in dynamic-graph mode. Updates and writes count only in watched code.
    """

    def __init__(
        self,
        updates: UpdateListener,
        writes: WriteListener,
        saves: SaveListener,
        on_thread_error: Callable[[BaseException, bool], None],
    ) -> None:
        self._patches = Patches()
        self._updates = UpdateEvents(updates, self._patches)
        self._updates.install()
        WriteEvents(writes, self._patches).install()
        SaveEvents(saves, self._patches).install()
        loaders.follow_loaders(self._patches)
        loaders.follow_threads(self._patches, on_thread_error)

    def close(self) -> None:
        """Undo the patches."""
        self._patches.undo()
        loaders.forget_batches()

    def cover_optimizers(self) -> None:
        """Patch the optimizer classes that have been defined since the last time."""
        self._updates.cover_optimizers()

    def cover_reads(self) -> None:
        """Call the listener's `before_read` from now on."""
        self._updates.cover_reads()

    def cover_gradient_reads(self) -> None:
        """Call the listener's `before_gradient_read` from now on."""
        self._updates.cover_gradient_reads()
