"""Records how a diagnosis has replayed its step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import AbstractSet, Sequence

from ..capture.tape import Entry, TapedTensor


@dataclass(frozen=True)
class ReplayRecord:
    """What a replay ran and how that went, so that a trial can run the same. With no replay it is empty."""

    entries: Sequence[Entry] = ()
    handed_over: Sequence[TapedTensor] = ()  # results that reach a later call by an attribute or a closure
    seconds: float = 0.0
    mismatched: AbstractSet[Entry] = frozenset()  # the entries that did not give what they gave in the real step
