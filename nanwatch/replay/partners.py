"""Coordinates the ranks that replay a step at the same time, because the step has collectives.

A replay may fail or take another path on any one rank. So before each collective, its ranks wait for each other in the
job's store, which answers whatever the other ranks are doing. They enter the collective only if all of them have
arrived for the same one.
"""

from __future__ import annotations

import hashlib
import json
import time
from collections import Counter
from typing import Iterable, Sequence

import paddle.distributed as dist

from ..framework import distributed
from ..framework.observers import ReplayRefused
from ..messages import say

_TIMEOUT_SECONDS = 60.0
_POLL_SECONDS = 0.001
_POLLS_PER_ROUND = 20  # after so many polls, check whether a rank has left
_DIGEST_LENGTH = 12


class Partners:
    """Stands for the ranks that replay one step together.

    Args:
        name: The same on all of the ranks, and never used before.
        ranks: The ranks that take part.
        runs_backward: Whether the ranks have agreed to replay backward too.
    """

    def __init__(self, name: str, ranks: Iterable[int], runs_backward: bool) -> None:
        self.runs_backward = runs_backward
        self._prefix = f"nanwatch/replay/{name}"
        self._ranks = set(ranks)
        self._sync_counts: Counter[tuple[int, ...]] = Counter()  # for each group of ranks
        self._has_left = False

    def synchronize(self, ranks: Sequence[int], purpose: str, kinds: int = 0) -> dict[int, int]:
        """Wait until all of `ranks` are here for the same purpose. Raise ReplayRefused if they do not come.

        `kinds` are the kinds of non-finite value that this rank is about to send. The result holds those of each other
        rank that sends any.
        """
        if self._has_left or not ranks or not self._ranks.issuperset(ranks):
            raise ReplayRefused(say("refused.collective"))
        store = distributed.store()
        own_rank = dist.get_rank()
        key = self._next_key(tuple(ranks))
        store.set(f"{key}/{own_rank}", json.dumps([purpose, kinds]))
        store.add(f"{key}/count", 1)

        have_all_arrived = self._wait_for(ranks, key)
        is_first_to_stop_waiting = store.add(f"{key}/asked", 1) == 1
        if is_first_to_stop_waiting:  # one rank decides for all, so that a timeout cannot split them
            decision = []
            if have_all_arrived:
                decision = _notes_if_all_agree(ranks, key, purpose)
            store.set(f"{key}/final", json.dumps(decision))
        notes = json.loads(store.get(f"{key}/final"))
        if not notes:
            self.leave()
            raise ReplayRefused(say("refused.partner"))

        bad_senders = {}
        for rank, (_, their_kinds) in zip(ranks, notes):
            if their_kinds and rank != own_rank:
                bad_senders[rank] = their_kinds
        return bad_senders

    def leave(self) -> None:
        """Tell the other ranks that they no longer need to wait for this one."""
        if not self._has_left:
            self._has_left = True
            distributed.store().add(self._left_key(dist.get_rank()), 1)

    def _next_key(self, ranks: tuple[int, ...]) -> str:
        """Return the store's key for the next sync point of these ranks. Each of them computes the same one."""
        self._sync_counts[ranks] += 1
        digest = hashlib.sha256(str(ranks).encode()).hexdigest()
        return f"{self._prefix}/{digest[:_DIGEST_LENGTH]}/{self._sync_counts[ranks]}"

    def _left_key(self, rank: int) -> str:
        return f"{self._prefix}/left/{rank}"

    def _wait_for(self, ranks: Sequence[int], key: str) -> bool:
        """Wait until all ranks have arrived, one has left, or the time is up. Return whether all have arrived."""
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            for _ in range(_POLLS_PER_ROUND):
                if _read_counter(f"{key}/count") == len(ranks):
                    return True
                time.sleep(_POLL_SECONDS)
            if any(_read_counter(self._left_key(rank)) for rank in ranks):
                break
        return _read_counter(f"{key}/count") == len(ranks)


def _read_counter(key: str) -> int:
    """Read a counter from the store. `get` would block while the key does not exist."""
    return distributed.store().add(key, 0)


def _notes_if_all_agree(ranks: Sequence[int], key: str, purpose: str) -> list[list]:
    """Return the `[purpose, kinds]` note of each rank, or an empty list if one has come for another purpose."""
    store = distributed.store()
    notes = [json.loads(store.get(f"{key}/{rank}")) for rank in ranks]
    if all(their_purpose == purpose for their_purpose, _ in notes):
        return notes
    return []
