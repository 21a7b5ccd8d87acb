"""The ranks that run a step again at the same time, because it holds collectives.

A replay may fail or take another path on any one of them. So before each collective its ranks meet in the job's store,
which answers whatever the others are doing, and they enter it only if all have come for the same one.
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

_PATIENCE = 60.0  # seconds
_POLLS_FOR_A_LOOK = 20


class Partners:
    """`name` is the same on all of `ranks`, and was never used before."""

    def __init__(self, name: str, ranks: Iterable[int], runs_backward: bool) -> None:
        self._name, self._ranks, self.runs_backward = f"nanwatch/replay/{name}", set(ranks), runs_backward
        self._meetings: Counter[Sequence[int]] = Counter()
        self._has_left = False

    def meet(self, ranks: Sequence[int], purpose: str, kinds: int = 0) -> dict[int, int]:
        """`kinds` are those of the non-finite values that this rank sends. Returns the others', where they send any."""
        if self._has_left or not ranks or not self._ranks.issuperset(ranks):
            raise ReplayRefused(say("refused.collective"))
        ranks, store = tuple(ranks), distributed.store()
        self._meetings[ranks] += 1
        key = f"{self._name}/{hashlib.sha256(str(ranks).encode()).hexdigest()[:12]}/{self._meetings[ranks]}"
        store.set(f"{key}/{dist.get_rank()}", json.dumps([purpose, kinds]))
        store.add(f"{key}/count", 1)
        all_came = self._wait(key, ranks)
        if store.add(f"{key}/asked", 1) == 1:  # the first to stop waiting decides for all
            notes = [json.loads(store.get(f"{key}/{rank}")) for rank in ranks] if all_came else []
            store.set(f"{key}/final", json.dumps(notes if all(each == purpose for each, _ in notes) else []))
        notes = json.loads(store.get(f"{key}/final"))
        if not notes:
            self.leave()
            raise ReplayRefused(say("refused.partner"))
        return {rank: theirs for rank, (_, theirs) in zip(ranks, notes) if theirs and rank != dist.get_rank()}

    def _wait(self, key: str, ranks: Sequence[int]) -> bool:
        store, deadline = distributed.store(), time.monotonic() + _PATIENCE
        while time.monotonic() < deadline:
            for _ in range(_POLLS_FOR_A_LOOK):
                if store.add(f"{key}/count", 0) == len(ranks):
                    return True
                time.sleep(0.001)
            if any(store.add(f"{self._name}/left/{rank}", 0) for rank in ranks):
                break
        return store.add(f"{key}/count", 0) == len(ranks)

    def leave(self) -> None:
        """No other rank need wait for this one any more."""
        if not self._has_left:
            self._has_left = True
            distributed.store().add(f"{self._name}/left/{dist.get_rank()}", 1)
