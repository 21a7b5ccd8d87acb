"""Takes a NaN or an Inf out of the unwatched layers of a step, and leaves all else in them.

Their loads and updates go unseen, so putting back finite state might destroy what the program has set.
"""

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
from .undone import Undone


def copies_in(entries: Sequence[Entry]) -> list[UnwatchedState]:
    copies: list[UnwatchedState] = []
    for entry in entries:
        copies += entry.unwatched
    return copies


def oldest_of_each(copies: Iterable[UnwatchedState]) -> list[UnwatchedState]:
    """Keep the oldest copy of each layer that still exists. The result is oldest first."""
    oldest: dict[object, UnwatchedState] = {}
    for copy in sorted(copies, key=lambda copy: copy.time):
        if not copy.is_gone:
            oldest.setdefault(copy.key, copy)
    return list(oldest.values())


def undo_harm(copies: Iterable[UnwatchedState]) -> Undone:
    """Restore each layer that has more non-finite values than before."""
    changed: list[str] = []
    harmed: list[str] = []
    for copy in reversed(oldest_of_each(copies)):
        name = _name_of(copy)
        now = _values_now(copy)
        before = _values_before(copy)
        if _count_bad(now) > _count_bad(before):
            copy.restore()
        elif _as_bytes(now) != _as_bytes(before):
            changed.append(name)
        for tensor in copy.changed_without_copy():
            if np.isnan(tensors.to_host(tensor).data).any():
                harmed.append(name)
            else:
                changed.append(name)
    return Undone(harmed=harmed, unwatched=list(dict.fromkeys(changed)))


def _name_of(copy: UnwatchedState) -> str:
    if copy.site is None:
        return copy.name
    return say("op_at", op=copy.name, site=short_site(copy.site))


def _values_now(copy: UnwatchedState) -> list[Array]:
    _, state = bound_tensors(copy.slots)
    return [tensors.to_host(tensor) for tensor in state]


def _values_before(copy: UnwatchedState) -> list[Array]:
    back_to_now = save_values(copy.tensors)
    try:
        copy.restore_values()
        return [tensors.to_host(tensor) for tensor in copy.tensors]
    finally:
        back_to_now()


def _count_bad(arrays: Sequence[Array]) -> int:
    return sum(int(array.bad().sum()) for array in arrays)


def _as_bytes(arrays: Sequence[Array]) -> list[bytes]:
    return [array.data.tobytes() for array in arrays]
