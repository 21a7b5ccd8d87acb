"""What a skip or a stop puts back of running statistics, buffers and weights that a step wrote to."""

from __future__ import annotations

import contextlib
from typing import Callable, Hashable, Iterable, Iterator, NamedTuple, Sequence

from ...capture.inventory import Inventory, bound_tensors
from ...capture.snapshot import Saved, SavedTensor, Snapshot
from ...capture.tape import Entry, ExternalTensor, ancestors, clock, external_tensors
from ...framework import tensors
from ...replay.sandbox import sandbox

_MAX_WRITES = 64


class Undone(NamedTuple):
    """How far an undo fell short of "as before this step"."""

    harmed: Sequence[str] = ()  # still non-finite
    uncopied: Sequence[str] = ()  # written to, and too large to have been copied
    keeps_earlier_calls: bool = False  # clean calls that were not the step's own have changed the statistics
    unwatched: Sequence[str] = ()  # layers that are not watched, and keep the step's finite changes to their state

    def with_also(self, other: Undone) -> Undone:
        keeps = self.keeps_earlier_calls or other.keeps_earlier_calls
        unwatched = [*self.unwatched, *other.unwatched]
        return Undone([*self.harmed, *other.harmed], [*self.uncopied, *other.uncopied], keeps, unwatched)


class _Log:
    """The copies of one model's state."""

    def __init__(self) -> None:
        self.verified_at = -1
        self.recent: list[Saved] = []  # those that no check has covered yet
        self.firsts: dict[Hashable, Saved] = {}  # the oldest of each part since the verified point
        self.since_update: dict[Hashable, Saved] = {}  # the same for the clean steps that the next update will use


class UndoLog:
    """One thread's copies of state. An undo goes back to the last verified point and no further."""

    def __init__(self) -> None:
        self._logs: dict[Inventory, _Log] = {}  # from a model's first copy until `forget`
        self.unchecked: set[Inventory] = set()  # those whose state may have changed since it was scanned

    def _log_of(self, inventory: Inventory) -> _Log:
        return self._logs.get(inventory) or _Log()

    def add(self, saved: Saved) -> None:
        log = self._logs.get(saved.inventory)
        if log is None:
            log = self._logs[saved.inventory] = _Log()
        log.recent.append(saved)
        log.firsts.setdefault(saved.key, saved)
        self.unchecked.add(saved.inventory)

    def written_outside_calls(self, inventory: Inventory) -> set[Hashable]:
        """The names of the buffers and statistics that the open step may have written to."""
        return {saved.key for saved in self._log_of(inventory).recent if isinstance(saved, SavedTensor)}

    def last_copy_time(self, inventory: Inventory) -> int:
        """Say when this thread last copied the model's state, or verified it. -1 if it never has."""
        log = self._log_of(inventory)
        return max([log.verified_at, *(saved.time for saved in log.recent)])

    def drop_checked(self, inventories: Iterable[Inventory]) -> None:
        """The state is clean, and the step goes on. A call that backward will reach still has its own copy."""
        for inventory in inventories:
            log = self._log_of(inventory)
            writes = [saved for saved in log.recent if isinstance(saved, SavedTensor)]
            log.recent = [*writes[:1], *writes[1:][-_MAX_WRITES:]]
            self.unchecked.discard(inventory)

    def after_clean_step(self, inventory: Inventory, entries: Sequence[Entry], sealed_at: int) -> None:
        """Move the undo point to where the step was sealed. One that is judged late does not cover later writes."""
        log = self._log_of(inventory)
        later = [saved for saved in log.recent if saved.time > sealed_at]
        if inventory.copied:
            copies, start = self._copies(log, inventory, entries)
            for saved in copies[start:]:
                if saved.time < sealed_at:
                    log.since_update.setdefault(saved.key, saved)
        self.move_point(inventory, keep_update=True)
        if later:
            log.verified_at = sealed_at
        for saved in later:
            self.add(saved)

    def after_update(self, inventory: Inventory) -> None:
        """State that was written to since backward has still to be checked."""
        is_unchecked = inventory in self.unchecked
        self.move_point(inventory)
        if is_unchecked:
            self.unchecked.add(inventory)

    def move_point(self, inventory: Inventory, keep_update: bool = False) -> None:
        """After a clean check, an undo, a load or an update."""
        log = self._log_of(inventory)
        log.verified_at, log.recent, log.firsts = next(clock), [], {}
        if not keep_update:
            log.since_update = {}
        self.unchecked.discard(inventory)

    def forget(self, inventory: Inventory) -> None:
        self._logs.pop(inventory, None)
        self.unchecked.discard(inventory)

    @contextlib.contextmanager
    def peek_before(self, inventory: Inventory, entries: Sequence[Entry]) -> Iterator[list[Saved]]:
        """For the length of the block, the state is as it was before these entries. Yields the copies that it took."""
        copies, start = self._copies(self._log_of(inventory), inventory, entries)
        with _restored(inventory, copies[start:]):
            yield copies[start:]

    def undo(
        self, inventory: Inventory, entries: Sequence[Entry], harmed: Callable[[], Sequence[str]], whole_update: bool
    ) -> Undone:
        """Put back what `entries` changed, and then older changes for as long as `harmed` names anything.

        With `whole_update`, also undo the clean steps since the last update.
        """
        log = self._log_of(inventory)
        copies, first = self._copies(log, inventory, entries)
        for saved in reversed(copies[first:]):
            saved.restore()
        while first and harmed():
            first -= 1
            copies[first].restore()
        restored = copies[first:]
        if whole_update:
            earlier = sorted(log.since_update.values(), key=lambda saved: saved.time)
            for saved in reversed(earlier):
                saved.restore()
            restored, log.since_update = earlier + restored, {}
        for saved in reversed(restored):
            if isinstance(saved, Snapshot) and saved.weights:  # a flag that says "initialised" goes with its weights
                saved.rewind_attributes()
        start = restored[0].time if restored else next(clock)
        older = [saved for saved in log.firsts.values() if saved.time < start]
        log.recent = [saved for saved in log.recent if saved.time < start]
        return Undone(harmed(), _uncopied_names(restored), _would_change(inventory, older))

    def _copies(self, log: _Log, inventory: Inventory, entries: Sequence[Entry]) -> tuple[list[Saved], int]:
        """The copies since the verified point, oldest first, and where among them the step of `entries` begins."""
        own = [
            snapshot
            for entry in entries
            for snapshot in entry.snapshots
            if snapshot.inventory is inventory and snapshot.time > log.verified_at
            if entry.execution_state.gradients or snapshot in log.recent
        ]
        writes = [saved for saved in log.recent if isinstance(saved, SavedTensor)]
        starts: list[Saved] = [*own, *_writes_from_the_same_batch(writes, entries)]
        copies = sorted({*log.recent, *own}, key=lambda saved: saved.time)
        return copies, copies.index(min(starts, key=lambda saved: saved.time)) if starts else len(copies)


def _uncopied_names(restored: Sequence[Saved]) -> list[str]:
    """Name what was written to without a copy. A copy from an earlier write serves just as well."""
    names = []
    for index, saved in enumerate(restored):
        for slot in saved.uncopied:
            if not any(earlier.holds(slot) for earlier in restored[:index]):
                names.append(slot.name)
    return list(dict.fromkeys(names))


def _writes_from_the_same_batch(writes: Sequence[SavedTensor], entries: Sequence[Entry]) -> list[SavedTensor]:
    """A write is the step's own if its value comes from the step's data. Any other is the program's load or reset."""
    if not writes:
        return []
    state = {id(slot.fetch()) for slot in writes[0].inventory.slots} | {id(saved.tensor) for saved in writes}
    step = {id(tensor) for tensor in external_tensors(entries) if not tensor.persistable} - state
    step.update(id(entry) for entry in entries if entry.snapshots)
    found = []
    for saved in writes:
        behind = ancestors(saved.sources)
        data = [
            *external_tensors(behind),
            *(source.tensor for source in saved.sources if isinstance(source, ExternalTensor)),
        ]
        if not step.isdisjoint(map(id, [*behind, *data])):
            found.append(saved)
    return found


@contextlib.contextmanager
def _restored(inventory: Inventory, copies: Sequence[Saved]) -> Iterator[None]:
    with sandbox([inventory], [tensor for saved in copies for tensor in saved.targets()]):
        for saved in sorted(copies, key=lambda saved: -saved.time):
            saved.restore()
        yield


def _would_change(inventory: Inventory, copies: Sequence[Saved]) -> bool:
    def state() -> list[bytes]:
        return [tensors.to_host(tensor).data.tobytes() for tensor in bound_tensors(inventory.state)[1]]

    if not copies or not inventory.state:
        return False
    now = state()
    with _restored(inventory, copies):
        return state() != now
