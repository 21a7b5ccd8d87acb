"""What an undo does for the unwatched layers in a step: it takes a NaN or Inf out of them, and leaves all else."""

from __future__ import annotations

from typing import Iterable, Sequence

import numpy as np

from ...capture.inventory import bound_tensors
from ...capture.tape import Entry
from ...capture.unwatched import UnwatchedState
from ...core.arrays import Array
from ...framework import tensors
from ...messages import say
from ...report.wording import short_site
from ...scan.choose import save_values
from .log import Undone


class UnwatchedLog:
    """One thread's copies of unwatched layers, from before the steps that the next update will use."""

    def __init__(self) -> None:
        self._since_update: list[UnwatchedState] = []

    def after_step(self, entries: Sequence[Entry]) -> None:
        self._since_update = _oldest_of_each([*self._since_update, *_copies_in(entries)])

    def after_update(self) -> None:
        self._since_update = []

    def undo(self, entries: Sequence[Entry], whole_update: bool) -> Undone:
        states = _copies_in(entries)
        if whole_update:
            states += self._since_update
            self._since_update = []
        return _mend(_oldest_of_each(states))


def _copies_in(entries: Sequence[Entry]) -> list[UnwatchedState]:
    return [state for entry in entries for state in entry.unwatched]


def _oldest_of_each(states: Iterable[UnwatchedState]) -> list[UnwatchedState]:
    newest_first = sorted(states, key=lambda state: -state.time)
    return list({state.key: state for state in newest_first if not state.is_gone}.values())


def _mend(states: Iterable[UnwatchedState]) -> Undone:
    """Their loads and updates go unseen, so to put back finite state might destroy what the program has set."""
    changed: list[str] = []
    harmed: list[str] = []
    for state in sorted(states, key=lambda state: -state.time):
        name = say("op_at", op=state.name, site=short_site(state.site)) if state.site else state.name
        now, before = _values_now(state), _values_before(state)
        if _count_bad(now) > _count_bad(before):
            state.restore()
        elif _as_bytes(now) != _as_bytes(before):
            changed.append(name)
        for tensor in state.changed_without_copy():
            is_harmed = np.isnan(tensors.to_host(tensor).data).any()
            (harmed if is_harmed else changed).append(name)
    return Undone(harmed=harmed, unwatched=list(dict.fromkeys(changed)))


def _values_now(state: UnwatchedState) -> list[Array]:
    return list(map(tensors.to_host, bound_tensors(state.slots)[1]))


def _values_before(state: UnwatchedState) -> list[Array]:
    back_to_now = save_values(state.tensors)
    try:
        state.restore_values()
        return list(map(tensors.to_host, state.tensors))
    finally:
        back_to_now()


def _count_bad(arrays: Sequence[Array]) -> int:
    return sum(int(array.bad().sum()) for array in arrays)


def _as_bytes(arrays: Sequence[Array]) -> list[bytes]:
    return [array.data.tobytes() for array in arrays]
