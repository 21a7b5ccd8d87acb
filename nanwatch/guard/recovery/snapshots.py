"""Keeps a few copies of a model's training state in host memory, of growing age.

A snapshot is taken before a step's forward, so it holds the state after a whole update. Whether that state was good
shows only later: it was if the step that followed was in the run's normal range.

Which snapshots are taken and kept depends only on the count of updates, so all ranks have the same ones.
"""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, Hashable, Iterator, Mapping, Sequence

import numpy as np

from ...framework import optimizers, tensors
from ...framework.tensors import Tensor

_MAX_SNAPSHOTS = 4
_AGE_FACTOR = 4  # each snapshot is up to this many times as old as the next

# The updates between two snapshots are an eighth to a sixteenth of those so far, within these bounds.
_SHARE_OF_RUN = 8
_MIN_INTERVAL = 16
_MAX_INTERVAL = 512

State = Mapping[Hashable, Tensor]


def interval_at(updates: int) -> int:
    """Return the number of updates between two snapshots. It grows with the run, so that a long run pays little."""
    power_of_two = 1 << max(0, (updates // _SHARE_OF_RUN).bit_length() - 1)
    return max(_MIN_INTERVAL, min(power_of_two, _MAX_INTERVAL))


class HostSnapshot:
    """A copy of the state before one step."""

    def __init__(self, tick: int, step: int, updates: int) -> None:
        self.tick = tick  # the process's count of backward calls
        self.step = step
        self.updates = updates
        self.size = 0  # in bytes
        self.counters: Sequence[int] = ()  # how many updates each weight average has had
        self._values: dict[Hashable, np.ndarray] = {}
        self._loss_scales: weakref.WeakKeyDictionary[Any, float] = weakref.WeakKeyDictionary()

    def add(self, state: State) -> None:
        """Copy those of the tensors that it lacks."""
        for key, tensor in state.items():
            if key not in self._values:
                self._values[key] = tensor.numpy()
                self.size += tensors.size_of(tensor)

    def add_new(self, key: Hashable, values: np.ndarray) -> None:
        """Add the first values of a tensor that an optimizer has made since. Equal values take no memory."""
        if key in self._values:
            return
        if values.size and (values == values.flat[0]).all():
            self._values[key] = np.broadcast_to(values.flat[0], values.shape)
        else:
            self._values[key] = values
            self.size += values.nbytes

    def note_counters(self, counters: Sequence[int]) -> None:
        self.counters = counters

    def note_loss_scale(self, scaler: Any, scale: float) -> None:
        """Keep a scaler's first scale after the snapshot. A blow-up drives the scale far down."""
        self._loss_scales.setdefault(scaler, scale)

    def holds(self, state: State) -> bool:
        """Return whether it has a value of the right shape for each of the tensors."""
        for key, tensor in state.items():
            if key not in self._values or list(self._values[key].shape) != list(tensor.shape):
                return False
        return True

    def restore(self, state: State) -> None:
        for key, tensor in state.items():
            tensors.overwrite_from_host(tensor, self._values[key])
        for scaler, scale in self._loss_scales.items():
            optimizers.set_scale(scaler, scale)

    @contextlib.contextmanager
    def swapped_in(self, state: State) -> Iterator[None]:
        """Give the tensors the snapshot's values for the length of the block. That needs memory for one tensor."""
        with contextlib.ExitStack() as stack:
            for key, tensor in state.items():
                self._swap(key, tensor)
                stack.callback(self._swap, key, tensor)
            yield

    def _swap(self, key: Hashable, tensor: Tensor) -> None:
        present = tensor.numpy()
        tensors.overwrite_from_host(tensor, self._values[key])
        self._values[key] = present


class Snapshots:
    """The snapshots of one model, the oldest first. Together they take at most `limit` bytes."""

    def __init__(self, limit: float) -> None:
        self.kept: list[HostSnapshot] = []
        self.limit = limit
        self._last_updates: int | None = None  # at the last time that one was due
        self._restored_updates: int | None = None  # of the oldest kept one that a rollback has gone back to

    def is_due(self, updates: int) -> bool:
        if self._last_updates is None:
            return True
        interval = interval_at(updates)
        return updates // interval > self._last_updates // interval

    def note_due(self, updates: int) -> None:
        """Note that one was due, whether or not it is taken."""
        self._last_updates = updates

    def take(self, snapshot: HostSnapshot, state: State) -> None:
        """Fill a new snapshot and keep it, in place of older ones if need be. One that does not fit is not taken."""
        size = sum(map(tensors.size_of, state.values()))
        self.kept = [each for each in self.kept if each.holds(state)]
        while self.kept and (len(self.kept) >= _MAX_SNAPSHOTS or self._size() + size > self.limit):
            self.kept.remove(self._least_useful(snapshot.updates))
        if size <= self.limit:
            snapshot.add(state)
            self.kept.append(snapshot)

    def _least_useful(self, updates: int) -> HostSnapshot:
        """Pick one whose older neighbour can stand in for it, or else the oldest. The newest goes last.

        None stands in for the first one that a rollback went back to. The run may never have been as good since.
        """
        oldest_age = interval_at(updates)
        for index in range(len(self.kept) - 2, 0, -1):
            oldest_age *= _AGE_FACTOR
            is_restored = self.kept[index].updates == self._restored_updates
            if not is_restored and updates - self.kept[index - 1].updates <= oldest_age:
                return self.kept[index]
        return self.kept[0]

    def add_new(self, state: State) -> None:
        """Give each snapshot the optimizer state that no update has used yet, and that it was taken without."""
        for key, tensor in state.items():
            if any(not snapshot.holds({key: tensor}) for snapshot in self.kept):
                values = tensor.numpy()
                for snapshot in self.kept:
                    snapshot.add_new(key, values)
                while self._size() > self.limit:
                    del self.kept[0]

    def note_loss_scale(self, scaler: Any, scale: float) -> None:
        for snapshot in self.kept:
            snapshot.note_loss_scale(scaler, scale)

    def newest_up_to(self, tick: int, state: State) -> HostSnapshot | None:
        """Return the newest one of the whole state that was taken before the step with this tick."""
        for snapshot in reversed(self.kept):
            is_early_enough = snapshot.tick <= tick or snapshot.updates == 0
            if is_early_enough and snapshot.holds(state):
                return snapshot
        return None

    def note_rollback_to(self, snapshot: HostSnapshot) -> None:
        """Drop the later snapshots, which are of a state that has been undone."""
        del self.kept[self.kept.index(snapshot) + 1 :]
        if not any(each.updates == self._restored_updates for each in self.kept):
            self._restored_updates = snapshot.updates

    def drop_all(self) -> None:
        self.kept = []

    def _size(self) -> int:
        return sum(snapshot.size for snapshot in self.kept)
