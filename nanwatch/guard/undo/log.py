"""Holds all that one thread can undo: the state of its layers, watched or not, its gradients, and an update.

There are two distances. Take an update with three steps, of which the third is bad:

    update -> step 1 -> step 2 -> step 3
           ^                   ^ the undo point: it moves to here when step 2 is found clean
           | where the undo of a whole update goes back to

A bad backward is undone to the undo point and no further. Only a check at the update, which can no longer tell the
steps apart, undoes them all. For that, the oldest copy of each part is kept until the update.
"""

from __future__ import annotations

import contextlib
from typing import AbstractSet, Any, Callable, Hashable, Iterable, Iterator, Mapping, Sequence

from ...capture.inventory import Inventory, TensorSlot
from ...capture.snapshot import Saved
from ...capture.tape import Entry
from ...framework.tensors import Tensor
from ..gradients import GradientTracker
from . import unwatched
from .gradients import GradientCopies
from .state import ModelCopies, StillHarmed, restored_for_a_while
from .undone import Undone
from .update import UpdateCopy

_UNWATCHED = None  # stands in place of an inventory for all the layers that are in no watched model


class UndoLog:
    """One thread's copies, and the only way to restore them."""

    def __init__(self, tracker: GradientTracker) -> None:
        self._tracker = tracker
        self._models: dict[Inventory, ModelCopies] = {}  # from a model's first copy until `forget`
        # The `state` of each copy since the model's last scan. A running call may still add to its list.
        self._unchecked: dict[Inventory, list[Sequence[TensorSlot]]] = {}
        self._since_update: dict[Inventory | None, dict[Hashable, Any]] = {}  # the oldest copy of each part
        self._gradients = GradientCopies(tracker)
        self._update: UpdateCopy | None = None

    @property
    def unchecked(self) -> AbstractSet[Inventory]:
        """The models whose state may have changed since it was last scanned."""
        return self._unchecked.keys()

    def unchecked_state(self, inventory: Inventory) -> list[TensorSlot]:
        """List the model's statistics and saved buffers that may have changed since they were last scanned."""
        by_name = {}
        for slots in self._unchecked.get(inventory, ()):
            for slot in slots:
                by_name[slot.name] = slot
        return list(by_name.values())

    def names_written_outside_calls(self, inventory: Inventory) -> set[Hashable]:
        """Name the buffers and statistics that the open step has written to outside any layer call."""
        return self._copies_of(inventory).names_written_outside_calls()

    def last_copy_time(self, inventory: Inventory) -> int:
        """Return when this thread last copied or verified the model's state. Return -1 if it never has."""
        return self._copies_of(inventory).last_copy_time()

    # Making copies.

    def add(self, saved: Saved) -> None:
        """Keep a copy of a part of a watched model. The copies of unwatched layers stay on the tape."""
        if saved.inventory not in self._models:
            self._models[saved.inventory] = ModelCopies(saved.inventory)
        self._models[saved.inventory].add(saved)
        self._unchecked.setdefault(saved.inventory, []).append(saved.state)

    def save_gradients(self, parameters: Sequence[Tensor]) -> None:
        self._gradients.save(parameters)

    def take_gradients_from(self, other: UndoLog) -> None:
        """Take over the copied gradients of a thread that has ended."""
        self._gradients.take_from(other._gradients)

    def save_update(self, copy: UpdateCopy) -> None:
        self._update = copy

    # Moving the undo point.

    def after_clean_calls(self, inventories: Iterable[Inventory]) -> None:
        """Note that the state is clean, and that the step goes on."""
        for inventory in inventories:
            self._copies_of(inventory).drop_snapshots()
            self._unchecked.pop(inventory, None)

    def after_clean_step(self, inventory: Inventory, entries: Sequence[Entry], sealed_at: int) -> None:
        """Move the point to where the step was sealed. A check that runs late does not cover later writes."""
        copies = self._copies_of(inventory)
        if inventory.copied_slots:
            kept = self._since_update.setdefault(inventory, {})
            for saved in copies.copies_of_step(entries):
                if saved.time < sealed_at:
                    kept.setdefault(saved.key, saved)
        has_later_writes = copies.move_point_to(sealed_at)
        if has_later_writes:
            self._unchecked[inventory] = [inventory.state]
        else:
            self._unchecked.pop(inventory, None)

    def after_clean_step_of_unwatched(self, entries: Sequence[Entry]) -> None:
        """Keep the step's copies of unwatched layers until the update. Those layers have no undo point."""
        copies = [*self._take_since_update(_UNWATCHED), *unwatched.copies_in(entries)]
        self._since_update[_UNWATCHED] = {copy.key: copy for copy in unwatched.oldest_of_each(copies)}

    def keep_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Let the last backward stand."""
        self._gradients.drop_copies(parameters)
        self._tracker.note_kept(parameters)

    def leave_gradients_for_inspection(self, parameters: Sequence[Tensor]) -> None:
        self._gradients.drop_copies(parameters)
        self._tracker.leave_for_inspection(parameters)

    def forget_update(self) -> None:
        self._update = None

    def after_update(self, inventories: Iterable[Inventory]) -> None:
        """Move the point to after an update. State that was written to since backward stays unchecked."""
        self._since_update.pop(_UNWATCHED, None)
        for inventory in inventories:
            self._since_update.pop(inventory, None)
            self._copies_of(inventory).move_point()

    def after_undo(self, inventory: Inventory) -> None:
        """Move the point to the present. The clean steps before it can still be undone with their update."""
        self._move_point_to_now(inventory)

    def after_overwrite(self, inventory: Inventory) -> None:
        """Move the point to after a load or an update by hand. No undo goes back past those."""
        self._since_update.pop(inventory, None)
        self._move_point_to_now(inventory)

    def forget(self, inventory: Inventory) -> None:
        self._models.pop(inventory, None)
        self._since_update.pop(inventory, None)
        self._unchecked.pop(inventory, None)

    # Undoing.

    def undo_state(
        self, entries: Sequence[Entry], models: Mapping[Inventory, StillHarmed], whole_update: bool = False
    ) -> Undone:
        """Put back what `entries` changed in these models and in unwatched layers.

        With `whole_update`, also undo the clean steps since the last update.
        """
        undone = Undone()
        for inventory, still_harmed in models.items():
            earlier_steps = []
            if whole_update:
                earlier_steps = self._take_since_update(inventory)
            undone = undone.merged_with(self._copies_of(inventory).undo(entries, still_harmed, earlier_steps))
        copies = unwatched.copies_in(entries)
        if whole_update:
            copies += self._take_since_update(_UNWATCHED)
        return undone.merged_with(unwatched.undo_harm(copies))

    def undo_backward(self, parameters: Sequence[Tensor], keep_buffers: bool) -> None:
        """Take the last backward out of the gradients."""
        self._gradients.restore(parameters, keep_buffers)

    def undo_update(self) -> Callable[[], Any] | None:
        """Take back the saved update. Return a function that applies it again, or None if memory was short."""
        assert self._update is not None
        return self._update.restore()

    @contextlib.contextmanager
    def peek_before(self, inventory: Inventory, entries: Sequence[Entry]) -> Iterator[list[Saved]]:
        """Show the state as it was before these entries, for the length of the block. Yield the copies used."""
        copies = self._copies_of(inventory).copies_of_step(entries)
        with restored_for_a_while(inventory, copies):
            yield copies

    def _move_point_to_now(self, inventory: Inventory) -> None:
        self._copies_of(inventory).move_point()
        self._unchecked.pop(inventory, None)

    def _copies_of(self, inventory: Inventory) -> ModelCopies:
        """Return the model's copies. A model that this thread has never called gets an empty set, which is not kept."""
        return self._models.get(inventory) or ModelCopies(inventory)

    def _take_since_update(self, owner: Inventory | None) -> list[Any]:
        copies = self._since_update.pop(owner, {})
        return sorted(copies.values(), key=lambda copy: copy.time)
