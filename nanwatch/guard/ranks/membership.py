"""Finds out whether every rank watches a model. If only some did, a collective of nanwatch's would hang.

At a model's first vote, each rank signs a roll in the job's store. The first to sign waits for the others and closes
the roll, and the count at that instant binds all who have signed. A rank that comes later signs the next roll.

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

_CLOSED = 1 << 32  # is added to the count of a roll to close it
_PATIENCE = 5.0  # seconds for a slower rank to attach, where nothing has yet made the ranks wait for each other
_LONG_PATIENCE = 600.0  # for one that has attached to finish its first step; the store gives up after 900
_PAUSE = 0.02


class Standing(enum.Enum):
    """What is known of the other ranks' watches of a model."""

    EXPECTED = "the model has had no vote yet"
    VOTING = "every rank watches this model"
    ALONE = "some rank does not"


class Membership:
    """This rank's place among those that watch one model."""

    def __init__(self, inventory: Inventory) -> None:
        _, weights = inventory.trainable()
        self.name = _name_of(inventory)
        self.group: Any = None
        self.is_joint = fleet.splits_models() or bool(fleet.mesh_ranks(weights))  # the ranks train it together
        self.is_data_parallel = False
        self.will_all_reduce = False  # in the next backward
        self.is_due = False  # there has been a backward since the last vote
        self._standing = Standing.EXPECTED
        self._own_models = f"{self.name}/expected/{dist.get_rank()}"  # counts those that have had no vote
        self._expected_ranks = f"{self.name}/expected"  # counts the ranks that have such a model
        store = distributed.store()
        if store.add(self._own_models, 1) == 1:
            store.add(self._expected_ranks, 1)

    def note_wrapper(self, wrapper: Layer, is_call: bool) -> None:
        """Note a layer that makes the model parallel. `is_call` says that it is being called."""
        self.is_joint = True
        if isinstance(wrapper, paddle.DataParallel):
            self.is_data_parallel = True
            self.group = getattr(wrapper, "group", None)
            if is_call and distributed.synchronises(wrapper):
                self.will_all_reduce = True

    def note_backward(self, is_sync_point: bool) -> None:
        self.will_all_reduce = False
        self.is_due = not is_sync_point

    def note_vote(self) -> None:
        self.is_due = False

    @property
    def may_vote(self) -> bool:
        return self._standing is not Standing.ALONE

    def is_complete(self, all_have_arrived: bool) -> bool:
        """Return whether every rank watches the model. The first time, wait for the others to find out.

        `all_have_arrived` says that the ranks vote on another model at this point, so none is worth a long wait.
        """
        if self._standing is Standing.EXPECTED:
            patience = _LONG_PATIENCE
            if all_have_arrived:
                patience = _PATIENCE
            if self._call_roll(patience) == dist.get_world_size():
                self._settle(Standing.VOTING)
            else:
                self._settle(Standing.ALONE)
                if self.is_joint and not self.is_data_parallel:
                    warn(say("ranks_unwatched"))
        return self._standing is Standing.VOTING

    def _call_roll(self, patience: float) -> int:
        """Sign the open roll, and return how many ranks have signed it when it is closed."""
        store = distributed.store()
        number = store.add(f"{self.name}/rolls", 0)
        place = store.add(f"{self.name}/{number}/count", 1)
        while place >= _CLOSED:
            number += 1
            place = store.add(f"{self.name}/{number}/count", 1)
        roll = f"{self.name}/{number}"
        if place == 1:
            self._wait_for_others(roll, patience)
            signatures = store.add(f"{roll}/count", _CLOSED) - _CLOSED
            store.set(f"{roll}/final", str(signatures))
            store.add(f"{self.name}/rolls", 1)
        return int(store.get(f"{roll}/final"))

    def _wait_for_others(self, roll: str, patience: float) -> None:
        store = distributed.store()
        size = dist.get_world_size()
        start = time.monotonic()
        # Under DataParallel all have just been through a backward, so one that has not attached by now will not.
        time_to_attach = _PATIENCE
        if self.is_data_parallel:
            time_to_attach = 0
        while store.add(f"{roll}/count", 0) < size:
            limit = time_to_attach
            if store.add(self._expected_ranks, 0) == size:
                limit = patience
            if time.monotonic() - start >= limit:
                return
            time.sleep(_PAUSE)

    def _settle(self, standing: Standing) -> None:
        self._standing = standing
        with contextlib.suppress(RuntimeError, ValueError, OSError):  # the rank that holds the store may have ended
            store = distributed.store()
            if store.add(self._own_models, -1) == 0:
                store.add(self._expected_ranks, -1)

    def withdraw(self) -> bool:
        """Leave the votes. Return False if that cannot be, because the other ranks count on this one."""
        if self._standing is Standing.EXPECTED:
            self._settle(Standing.ALONE)
        return self._standing is Standing.ALONE

    def dissolve(self) -> None:
        self._standing = Standing.ALONE


def _name_of(inventory: Inventory) -> str:
    """Make the key in the store that all ranks use for this model."""
    if fleet.splits_models():  # each rank may then hold other weights
        words = [type(inventory.model()).__name__]
    else:
        words = [slot.name for slot in inventory.parameters]
    return "nanwatch/" + hashlib.sha256(" ".join(words).encode()).hexdigest()[:16]
