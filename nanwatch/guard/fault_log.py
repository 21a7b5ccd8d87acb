"""Remembers the faults that one model has had, so that a fault that comes again costs and says less."""

from __future__ import annotations

from typing import AbstractSet, Hashable

from ..fault import Fault
from ..watch import Watch

_ENOUGH_BUNDLES = 20  # after so many, only a stop or a fault at a new place gets one


class FaultLog:
    """The places of a model's faults and warnings, their advice, and the count of their bundles."""

    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._places: set[Hashable] = set()
        self._advice: dict[Hashable, str] = {}  # what the trials found, by place and kind of cause
        self._bundles = 0
        self._last_returned: AbstractSet[int] = set()  # the times of the entries behind a result that was not skipped

    def has_seen(self, place: Hashable) -> bool:
        return place in self._places

    def note_place(self, place: Hashable) -> bool:
        """Note the place of a fault or a warning. Return whether it is new."""
        is_new = place not in self._places
        self._places.add(place)
        return is_new

    def best_advice(self, fault: Fault) -> str:
        """Return the advice for a fault. Trials run only the first time at a place, so their result is remembered."""
        key = (fault.place, fault.cause.kind)
        if fault.trials:
            self._advice[key] = fault.advice
        return self._advice.get(key, fault.advice)

    def admits_bundle(self, fault: Fault) -> bool:
        """Return whether the fault gets a bundle, and count it if so."""
        policy = self._watch.options.policy_for(fault)
        is_repeat = fault.place in self._places and policy != "raise"
        if is_repeat and (policy == "warn" or self._bundles >= _ENOUGH_BUNDLES):
            return False
        self._bundles += 1
        return True

    def add(self, fault: Fault, entry_times: AbstractSet[int], was_returned: bool) -> None:
        """Add a fault to the watch's list. `was_returned` says that the program has been given the bad result.

        A call in eval mode is reported as it returns. If a backward from it follows, the two are one fault.
        """
        is_same_fault = not entry_times.isdisjoint(self._last_returned)
        self._watch.add_fault(fault, replaces_last=is_same_fault)
        self._last_returned = set()
        if was_returned:
            self._last_returned = entry_times
