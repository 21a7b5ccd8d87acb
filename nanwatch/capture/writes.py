"""Records the in-place ops outside any layer call, and copies what they are about to overwrite."""

from __future__ import annotations

from collections import deque
from typing import Callable, Sequence

from ..framework import intercept, tensors
from ..framework.tensors import Tensor, size_of
from .inventory import TensorSlot
from .registry import Registry
from .snapshot import CopyBudget, Saved
from .tape import Entry, ExternalTensor, Source, Tape, Written

WRITE_BYTES = 64 << 20  # of the tensors that one step overwrites, so much is copied first
_WEIGHT_WRITE_BYTES = 4 << 20  # the same for weights, which a hand-written update overwrites in every step
_MAX_ENTRIES = 4096


class SavedTensor(Saved):
    """Holds one buffer or statistic from before a write, or a rebinding, outside any layer call.

    `sources` are the tape's sources of the values that were written.
    """

    def __init__(
        self, slot: TensorSlot, time: int, content: Tensor | None, sources: list[Source], is_rebinding: bool = False
    ) -> None:
        state = []
        if slot.is_state:
            state.append(slot)
        super().__init__(slot.layer.inventory, slot.name, time, state)
        self.slot = slot
        self.tensor = slot.fetch()
        self.sources = sources
        self._content = content
        self._memory = None  # the write may give the tensor other memory
        if content is not None:
            self._memory = tensors.detach(self.tensor)
        elif not is_rebinding:
            self.uncopied = [slot]

    def holds(self, slot: TensorSlot) -> bool:
        return slot is self.slot and not self.uncopied

    def restore(self) -> None:
        self.slot.bind(self.tensor)
        if self._content is not None:
            tensors.restore_memory(self.tensor, self._memory)
            tensors.overwrite(self.tensor, self._content)

    def targets(self) -> list[Tensor]:
        if self._content is None:
            return []
        return [self.tensor]


class WriteLog:
    """Keeps the writes of one thread's open step. It hands each copy of a model's state to `keep`."""

    def __init__(self, registry: Registry, tape: Tape, keep: Callable[[Saved], None]) -> None:
        self.entries: deque[Entry] = deque(maxlen=_MAX_ENTRIES)
        self._registry = registry
        self._tape = tape
        self._keep = keep
        self._bytes_copied = 0

    def has_unwatched_weight(self, written: Sequence[Tensor]) -> bool:
        """Return whether any of the tensors is a weight of no watched model. An EMA writes to those in every step."""
        return any(tensor.persistable and not self._registry.slots_sharing(tensor) for tensor in written)

    def before_write(self, entry: Entry, tensor: Tensor, is_load: bool, buffer_budget: CopyBudget) -> list[Written]:
        """Copy what the entry's op is about to overwrite in the tensor, and log the entry.

        Return those of the overwritten tensors that are older than the tape.
        """
        source = entry.source_for(tensor)
        self._tape.before_write(tensor)
        other_sources = [other for other in entry.sources if other is not source]
        replaces_memory = entry.spec is not None and entry.spec.attribute == intercept.SET_DATA
        slots = self._slots_written(tensor, replaces_memory)

        written = []
        for target, slot in _targets(entry, source, slots):
            target.before_write(self._copy_within_limit(target.tensor, slot, buffer_budget))
            earlier_memory = None
            if replaces_memory:
                earlier_memory = tensors.detach(target.tensor)
            written.append(Written(target.tensor, earlier_memory))
            if slot is not None and (slot.is_buffer or target.tensor.stop_gradient):  # no optimizer updates it
                self._keep(SavedTensor(slot, entry.time, target.content, other_sources))
                slot.layer.inventory.note_write(slot)
                entry.note_write_to_model(slot.is_state, is_load)

        if entry.is_load or not is_load:  # NumPy values count only if they go to a buffer or a frozen weight
            self.entries.append(entry)
        return written

    def _slots_written(self, tensor: Tensor, replaces_memory: bool) -> list[TensorSlot]:
        """List the weights and buffers that a write to the tensor changes."""
        if not replaces_memory:
            return self._registry.slots_sharing(tensor)
        # The tensor gets other memory, so the tensors that share its present memory stay as they are.
        slot = self._registry.slot_of(tensor)
        self._registry.forget_addresses()
        if slot is None:
            return []
        return [slot]

    def _copy_within_limit(self, tensor: Tensor, slot: TensorSlot | None, buffer_budget: CopyBudget) -> Tensor | None:
        """Copy a tensor that is about to be overwritten, unless this step has used up its room for such copies."""
        if slot is not None and slot.is_buffer:
            return buffer_budget.take(tensor)
        size = size_of(tensor)
        if not size:
            return None
        limit = WRITE_BYTES
        if tensor.persistable:
            limit = _WEIGHT_WRITE_BYTES
        if self._bytes_copied + size > limit:
            return None
        self._bytes_copied += size
        return tensors.copy_of(tensor)

    def end_update(self) -> None:
        """Forget the writes that the check after an update covers. Writes to state wait for the next backward."""
        if self.entries:
            to_state = [entry for entry in self.entries if entry.writes_to_state]
            self.entries = deque(to_state, _MAX_ENTRIES)
        self._bytes_copied = 0

    def end_step(self) -> None:
        """Forget all writes."""
        self.entries.clear()
        self._bytes_copied = 0


def _targets(
    entry: Entry, source: Source | None, slots: Sequence[TensorSlot]
) -> list[tuple[ExternalTensor, TensorSlot | None]]:
    """List the tensors from outside the tape that a write to `source` changes, each with its slot if it has one."""
    targets: list[tuple[ExternalTensor, TensorSlot | None]] = []
    for slot in slots:
        if isinstance(source, ExternalTensor) and source.tensor is slot.fetch():
            targets.append((source, slot))
        else:  # it is written through another tensor, so it is not among the op's arguments
            targets.append((entry.add_hidden_source(slot.fetch()), slot))
    if isinstance(source, ExternalTensor) and not slots:
        targets.append((source, None))
    return targets
