"""Keeps a rank's backward calls between two votes, since a vote may show that one of them must be replayed."""

from __future__ import annotations

import enum
from collections import Counter
from typing import Hashable, Sequence

from ...capture.record import TensorRole
from ...capture.tape import Entry, external_tensors
from ...framework import fleet
from ...framework.tensors import size_of
from ...scan.choose import scan_now
from ..checks.backward import BackwardCheck
from ..checks.check import CheckResult
from ..queue import Queue, Until

_MAX_BYTES = 64 << 20  # of inputs; beyond this, only the last step and the likeliest origins are kept


class Suspicion(enum.IntEnum):
    """Whether a step turned finite inputs into something non-finite, and in which pass. The lowest is the strongest."""

    FORWARD = 0
    BACKWARD = 1
    NONE = 2


class MicroBatches:
    """Numbers the backward calls since the last vote, and keeps the results of those that fit."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._count = 0
        self._counts_by_part: Counter[Hashable] = Counter()
        self._first_harmed: CheckResult | None = None
        self._suspicions: dict[CheckResult, Suspicion] = {}
        self._sizes: dict[CheckResult, int] = {}
        self._taken: set[CheckResult] = set()

    def count(self, backward_entries: Sequence[Entry]) -> tuple[int, int]:
        """Count a backward. Return its number since the last vote, and the number of its micro-batch.

        An interleaved pipeline runs backward once for each part of the model, so each part counts by itself.
        """
        layers = [entry.layer for entry in backward_entries if entry.layer is not None]
        part = layers[0] if layers else None
        numbers = (self._count, self._counts_by_part[part])
        self._count += 1
        self._counts_by_part[part] += 1
        return numbers

    def kept(self) -> Sequence[CheckResult]:
        return self._queue.waiting(Until.VOTE_ENDS, self)

    def suspicion_of(self, result: CheckResult) -> Suspicion:
        return self._suspicions[result]

    def keep(self, result: CheckResult) -> None:
        check = backward_of(result)
        if self._first_harmed is None and (result.harms or result.has_overflow):
            self._first_harmed = result
        self._suspicions[result] = _suspicion_of(result, is_first_harmed=result is self._first_harmed)
        self._sizes[result] = _size_of_inputs(check)
        if not result.harms:
            check.record.scans.forget_tensors()  # sharding gives the gradients away, and they must be freed
        for entry in check.backward_entries:
            entry.pin()
        self._queue.defer(result, Until.VOTE_ENDS, self)

        needed = (result, self._first_harmed, min(self.kept(), key=self.suspicion_of))
        for other in self.kept():
            if other not in needed and sum(self._sizes.values()) > _MAX_BYTES:
                self._release(other)

    def take_next_harmed(self) -> list[CheckResult]:
        """Return the first harmed result that was not asked for before, if there is one. It stays kept for the vote."""
        for result in self.kept():
            if result.harms and result not in self._taken:
                self._taken.add(result)
                return [result]
        return []

    def clear(self) -> None:
        for result in self.kept():
            self._release(result)
        self._count = 0
        self._counts_by_part.clear()
        self._first_harmed = None

    def _release(self, result: CheckResult) -> None:
        self._queue.remove(result, Until.VOTE_ENDS, self)
        del self._suspicions[result]
        del self._sizes[result]
        self._taken.discard(result)
        check = backward_of(result)
        if not check.retains_graph:
            for entry in check.backward_entries:
                entry.release()
        if check.record.trace is not None:
            check.record.trace.close()


def backward_of(result: CheckResult) -> BackwardCheck:
    assert isinstance(result.check, BackwardCheck)
    return result.check


def partners_of(result: CheckResult) -> set[int]:
    """List the ranks that a step talks to. Tensor parallelism may do so in backward alone, which no observer sees."""
    check = result.check
    entries = [*check.backward_entries, *check.record.calls]
    tensors = external_tensors(entries)
    for model in check.models:
        _, trainable = model.inventory.trainable()
        tensors += trainable
    ranks = set(fleet.mesh_ranks(tensors))
    for entry in entries:
        ranks.update(entry.ranks)
    ranks.update(fleet.tensor_parallel_ranks())
    return ranks


def _size_of_inputs(check: BackwardCheck) -> int:
    seeds = [seed for seed in check.record.seeds if seed is not None]
    inputs = [*external_tensors(check.backward_entries), *seeds]
    return sum(size_of(tensor) for tensor in inputs if not tensor.persistable)


def _suspicion_of(result: CheckResult, is_first_harmed: bool) -> Suspicion:
    check = backward_of(result)
    roles = {harm.role for harm in [*result.sent, *result.harms]}
    if not roles or result.diagnosis is not None or scan_now(check.received).bad:
        return Suspicion.NONE
    if TensorRole.LOSS in roles or TensorRole.SENT in roles:
        return Suspicion.FORWARD
    # Gradients add up, so after the first harmed step they say nothing of the later ones.
    has_new_gradients = TensorRole.SENT_BACK in roles or (is_first_harmed and TensorRole.GRADIENT in roles)
    if not has_new_gradients:
        return Suspicion.NONE
    tape = check.record.tape
    received_seeds = [seed for seed in check.record.seeds if seed is not None and tape.sender_of(seed) is not None]
    if scan_now(received_seeds).bad:
        return Suspicion.NONE
    return Suspicion.BACKWARD
