"""Puts back a watched model's running statistics and buffers, and the weights that a call wrote to."""

from __future__ import annotations

import contextlib
from typing import Callable, Hashable, Iterator, Sequence

from ...capture.clock import clock
from ...capture.inventory import Inventory, bound_tensors
from ...capture.snapshot import Saved, Snapshot
from ...capture.tape import Entry, ExternalTensor, ancestors, external_tensors
from ...capture.writes import SavedTensor
from ...framework import tensors
from ...replay.sandbox import sandbox
from .undone import Undone

_MAX_WRITES = 64

# Scans the model, and names the tensors that are non-finite now.
StillHarmed = Callable[[], Sequence[str]]


def nothing_harmed() -> Sequence[str]:
    """Stand in for a scan where an undo is to take back only the given entries, whatever the state then holds."""
    return ()


class ModelCopies:
    """The copies of one model's state that one thread has made since the last undo point."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._verified_at = -1
        self._recent: list[Saved] = []  # those that no check has covered yet
        self._oldest: dict[Hashable, Saved] = {}  # of each part of the model

    def add(self, saved: Saved) -> None:
        self._recent.append(saved)
        self._oldest.setdefault(saved.key, saved)

    def names_written_outside_calls(self) -> set[Hashable]:
        return {saved.key for saved in self._writes()}

    def last_copy_time(self) -> int:
        """Return when the state was last copied or verified, on the tape's clock. Return -1 if it never was."""
        times = [saved.time for saved in self._recent]
        return max([self._verified_at, *times])

    def drop_snapshots(self) -> None:
        """Forget the copies from before calls. A call that backward will reach still has its own."""
        writes = self._writes()
        self._recent = [*writes[:1], *writes[1:][-_MAX_WRITES:]]

    def move_point(self) -> None:
        """Take the present state as verified."""
        self._verified_at = next(clock)
        self._recent = []
        self._oldest = {}

    def move_point_to(self, time: int) -> bool:
        """Take the state at an earlier time as verified. Return whether it has been written to since."""
        later = [saved for saved in self._recent if saved.time > time]
        self.move_point()
        self._verified_at = time
        for saved in later:
            self.add(saved)
        return bool(later)

    def copies_of_step(self, entries: Sequence[Entry]) -> list[Saved]:
        """List the copies from the start of the step that ran `entries`, oldest first."""
        return self._split_at_step(entries)[1]

    def undo(self, entries: Sequence[Entry], still_harmed: StillHarmed, earlier_steps: Sequence[Saved]) -> Undone:
        """Put back what `entries` changed, and then older changes for as long as the state is still harmed.

        `earlier_steps` holds the copies of clean steps that are to be undone too, oldest first.
        """
        older, restored = self._split_at_step(entries)
        for saved in reversed(restored):
            saved.restore()
        while older and still_harmed():
            restored.insert(0, older.pop())
            restored[0].restore()
        for saved in reversed(earlier_steps):
            saved.restore()
        restored = [*earlier_steps, *restored]

        for saved in reversed(restored):
            if isinstance(saved, Snapshot):
                saved.undo_attributes()

        start = next(clock)
        if restored:
            start = restored[0].time
        self._recent = [saved for saved in self._recent if saved.time < start]
        not_restored = [saved for saved in self._oldest.values() if saved.time < start]
        return Undone(
            harmed=still_harmed(),
            uncopied=_uncopied_names(restored),
            keeps_earlier_calls=self._would_change_state(not_restored),
        )

    def _writes(self) -> list[SavedTensor]:
        """List the copies from before writes outside any layer call."""
        return [saved for saved in self._recent if isinstance(saved, SavedTensor)]

    def _snapshots_in(self, entries: Sequence[Entry]) -> list[Saved]:
        snapshots: list[Saved] = []
        for entry in entries:
            for snapshot in entry.snapshots:
                if snapshot.inventory is not self._inventory or snapshot.time <= self._verified_at:
                    continue
                if entry.execution_state.gradients or snapshot in self._recent:
                    snapshots.append(snapshot)
        return snapshots

    def _split_at_step(self, entries: Sequence[Entry]) -> tuple[list[Saved], list[Saved]]:
        """Split the copies, oldest first, into those from before the step of `entries` and those from its start on."""
        snapshots = self._snapshots_in(entries)
        copies = sorted({*self._recent, *snapshots}, key=_time_of)
        own = [*snapshots, *_writes_from_the_same_batch(self._writes(), entries)]
        if not own:
            return copies, []
        start = copies.index(min(own, key=_time_of))
        return copies[:start], copies[start:]

    def _would_change_state(self, copies: Sequence[Saved]) -> bool:
        if not copies or not self._inventory.state:
            return False
        now = self._state_as_bytes()
        with restored_for_a_while(self._inventory, copies):
            return self._state_as_bytes() != now

    def _state_as_bytes(self) -> list[bytes]:
        _, state = bound_tensors(self._inventory.state)
        return [tensors.to_host(tensor).data.tobytes() for tensor in state]


@contextlib.contextmanager
def restored_for_a_while(inventory: Inventory, copies: Sequence[Saved]) -> Iterator[None]:
    """Restore the copies for the length of the block."""
    targets = []
    for saved in copies:
        targets += saved.targets()
    with sandbox([inventory], targets):
        for saved in sorted(copies, key=_time_of, reverse=True):
            saved.restore()
        yield


def _time_of(saved: Saved) -> int:
    return saved.time


def _uncopied_names(restored: Sequence[Saved]) -> list[str]:
    """Name what was written to without a copy. A copy from an earlier write serves just as well."""
    names = []
    for index, saved in enumerate(restored):
        for slot in saved.uncopied:
            has_earlier_copy = any(earlier.holds(slot) for earlier in restored[:index])
            if not has_earlier_copy and slot.name not in names:
                names.append(slot.name)
    return names


def _writes_from_the_same_batch(writes: Sequence[SavedTensor], entries: Sequence[Entry]) -> list[SavedTensor]:
    """Pick the writes whose values come from the step's data. Any other write is the program's own load or reset."""
    if not writes:
        return []
    state = {id(slot.fetch()) for slot in writes[0].inventory.slots}
    state.update(id(saved.tensor) for saved in writes)
    inputs = {id(tensor) for tensor in external_tensors(entries) if not tensor.persistable}
    calls = {id(entry) for entry in entries if entry.snapshots}
    of_the_step = (inputs - state) | calls
    return [saved for saved in writes if not of_the_step.isdisjoint(_ids_behind(saved))]


def _ids_behind(saved: SavedTensor) -> list[int]:
    """List the ids of the entries and the external tensors that the written value descends from."""
    entries = ancestors(saved.sources)
    given = [source.tensor for source in saved.sources if isinstance(source, ExternalTensor)]
    return [id(each) for each in (*entries, *external_tensors(entries), *given)]
