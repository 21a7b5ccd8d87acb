"""Whether every rank watches a model. If only some did, a collective of ours would hang.

At a model's first meeting, each rank signs a roll in the job's store. The first to sign waits for the others and closes
it, and the count at that instant binds all who have signed. A rank that comes later signs the next roll.

Models that are alike share their rolls. Nothing here may depend on which earlier models are still alive, since each
rank collects its garbage at other times.
"""

from __future__ import annotations

import contextlib
import enum
import hashlib
import time
from typing import Any

import paddle
import paddle.distributed as dist

from ...capture.inventory import Inventory
from ...framework import distributed, fleet
from ...framework.layers import Layer
from ...messages import say
from ...report.notices import warn

_CLOSED = 1 << 32
_PATIENCE = 5.0  # seconds for a slower rank to attach, where nothing has yet made the ranks wait for each other
_LONG_PATIENCE = 600.0  # for one that has attached to finish its first step; the store gives up after 900


class Standing(enum.Enum):
    EXPECTED = "the model has had no meeting yet"
    VOTING = "every rank watches this model"
    ALONE = "some rank does not"


class Membership:
    """This rank's place among those that watch one model."""

    def __init__(self, inventory: Inventory) -> None:
        is_split = fleet.splits_models()  # then each rank may hold other weights
        words = [type(inventory.model()).__name__] if is_split else [slot.name for slot in inventory.parameters]
        self.name = "nanwatch/" + hashlib.sha256(" ".join(words).encode()).hexdigest()[:16]
        self._standing = Standing.EXPECTED
        self.group: Any = None
        self.is_joint = is_split or bool(fleet.mesh_ranks(inventory.trainable()[1]))  # the ranks train it together
        self.is_data_parallel = False
        self.will_all_reduce = False  # in the next backward
        self.is_due = False  # there has been a backward since the ranks last met
        self._own_models = f"{self.name}/expected/{dist.get_rank()}"  # counts those that have had no meeting
        self._expected_ranks = f"{self.name}/expected"  # counts the ranks that have such a model
        store = distributed.store()
        if store.add(self._own_models, 1) == 1:
            store.add(self._expected_ranks, 1)

    def note_wrapper(self, wrapper: Layer, is_call: bool) -> None:
        self.is_joint = True
        if isinstance(wrapper, paddle.DataParallel):
            self.is_data_parallel, self.group = True, getattr(wrapper, "group", None)
            self.will_all_reduce |= is_call and distributed.synchronises(wrapper)

    @property
    def may_vote(self) -> bool:
        return self._standing is not Standing.ALONE

    def is_complete(self, all_have_arrived: bool) -> bool:
        """`all_have_arrived`: the ranks vote on another model at this meeting, so none is worth a long wait."""
        if self._standing is Standing.EXPECTED:
            count = self._call_roll(_PATIENCE if all_have_arrived else _LONG_PATIENCE)
            self._settle(Standing.VOTING if count == dist.get_world_size() else Standing.ALONE)
            if not self.may_vote and self.is_joint and not self.is_data_parallel:
                warn(say("ranks_unwatched"))
        return self._standing is Standing.VOTING

    def _call_roll(self, patience: float) -> int:
        """Returns how many ranks have signed."""
        store = distributed.store()
        number = store.add(f"{self.name}/rolls", 0)
        while (place := store.add(f"{self.name}/{number}/count", 1)) >= _CLOSED:
            number += 1
        roll = f"{self.name}/{number}"
        if place == 1:
            self._wait_for_others(roll, patience)
            store.set(f"{roll}/final", str(store.add(f"{roll}/count", _CLOSED) - _CLOSED))
            store.add(f"{self.name}/rolls", 1)
        return int(store.get(f"{roll}/final"))

    def _wait_for_others(self, roll: str, patience: float) -> None:
        """Under DataParallel all have just been through a backward, so one that has not attached by now will not."""
        store, size, start = distributed.store(), dist.get_world_size(), time.monotonic()
        time_to_attach = 0 if self.is_data_parallel else _PATIENCE
        while store.add(f"{roll}/count", 0) < size:
            all_have_attached = store.add(self._expected_ranks, 0) == size
            if time.monotonic() - start >= (patience if all_have_attached else time_to_attach):
                return
            time.sleep(0.02)

    def _settle(self, standing: Standing) -> None:
        self._standing = standing
        with contextlib.suppress(RuntimeError, ValueError, OSError):  # the rank that holds the store may have ended
            store = distributed.store()
            if store.add(self._own_models, -1) == 0:
                store.add(self._expected_ranks, -1)

    def withdraw(self) -> bool:
        """Returns False if the other ranks count on this one's vote."""
        if self._standing is Standing.EXPECTED:
            self._settle(Standing.ALONE)
        return self._standing is Standing.ALONE

    def dissolve(self) -> None:
        self._standing = Standing.ALONE
