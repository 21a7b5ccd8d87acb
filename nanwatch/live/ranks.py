"""How the ranks of a job come to one decision.

They meet only where the program makes them meet anyway: after a backward that DataParallel has all-reduced, or else
before an update. A fault found anywhere else waits for the next such point.
"""

from __future__ import annotations

import itertools
from typing import Any, Sequence

import paddle.distributed as dist

from ..fault import Fault
from ..framework import ambient, distributed, tensors
from ..framework.lane import unobserved
from ..plain import from_plain
from .subject import Alarm

_generations = itertools.count()


class Ranks:
    def __init__(self) -> None:
        self._key = f"nanwatch/{next(_generations)}"
        self._announced = False
        self._all_watched: bool | None = None
        self.group: Any = None
        self.wrapped = False  # a DataParallel has been called
        self.will_sync = False  # the next backward all-reduces
        self.unsettled = False  # there has been a backward since the ranks last met

    @property
    def exist(self) -> bool:
        return self._announced

    def announce(self) -> None:
        if not self._announced and distributed.has_peers():
            distributed.store().add(f"{self._key}/watching", 1)
            self._announced = True

    def saw(self, wrapper: Any) -> None:
        self.announce()
        self.wrapped, self.group = True, getattr(wrapper, "group", None)
        self.will_sync |= distributed.synchronises(wrapper)

    def all_watched(self) -> bool:
        """If only some ranks attached, a collective of ours would hang. The first to ask decides for all."""
        if self._all_watched is None and self._announced:
            store = distributed.store()
            if store.add(f"{self._key}/asked", 1) == 1:
                complete = store.add(f"{self._key}/watching", 0) == dist.get_world_size()
                store.set(f"{self._key}/answer", "yes" if complete else "no")
            self._all_watched = store.get(f"{self._key}/answer") == b"yes"
        return bool(self._all_watched)

    def first_fault(self, alarm: Alarm | None) -> tuple[Fault, bool] | None:
        """The fault that began it, and whether its batch is dropped already. A healthy step costs one collective."""
        self.unsettled = False
        with unobserved(), ambient.modes(None, False):
            if not distributed.largest(alarm is not None, self.group):
                return None
            mine = alarm and {
                "fault": {**alarm.diagnosis.fault.to_dict(), "rank": dist.get_rank()},
                # A gradient that is finite when this rank's step runs alone came through the all-reduce.
                "received": alarm.diagnosis.clean_replay,
                "dropped": alarm.action == "skip",
            }
            offers = [offer for offer in distributed.gather_json(mine, self.group) if offer]
        first = min(offers, key=_priority)
        fault = from_plain(Fault, first["fault"])
        if first["received"] and len(offers) > 1:
            fault.notes.append("No rank's step gives it when run alone, so the rank that began it is not known.")
        return fault, all(offer["dropped"] for offer in offers)

    def share(self, fault: Fault | None, action: str | None) -> tuple[Fault, str]:
        """The finished report of the rank at fault, and the action that its policy asks of all."""
        with unobserved(), ambient.modes(None, False):
            offers = distributed.gather_json([fault and fault.to_dict(), action], self.group)
        report, decision = next(offer for offer in offers if offer[0])
        return from_plain(Fault, report), decision

    def average(self, parameters: Sequence[Any], any_here: bool) -> None:
        """Gradients kept from `no_sync` steps were never all-reduced, and the ranks must not update with their own."""
        with unobserved(), ambient.modes(None, False):
            if not distributed.largest(any_here, self.group):
                return
            held = distributed.gather_json([tensors.gradient_of(each) is not None for each in parameters], self.group)
            for parameter, having in zip(parameters, zip(*held)):
                gradient = tensors.gradient_of(parameter)
                if all(having) and gradient.is_dense():
                    total = tensors.copy_of(gradient)
                    dist.all_reduce(total, group=self.group)
                    tensors.overwrite(gradient, total / len(having))
                else:
                    tensors.clear_gradient(parameter, False)


def _priority(offer: dict[str, Any]) -> tuple:
    fault = offer["fault"]
    only_gradients = fault["phase"] == "backward" and fault["op"] is None  # which every rank has after an all-reduce
    return (offer["dropped"], offer["received"], fault["step"], only_gradients, fault["rank"])
