"""The backward calls that a rank keeps between two meetings, since the vote may show that one must be replayed."""

from __future__ import annotations

import sys
from collections import Counter
from typing import Hashable

from ...capture.record import Scans, TensorRole
from ...capture.tape import external_tensors
from ...framework import fleet
from ...framework.tensors import size_of
from ...scan.choose import scan_now
from ..checks.check import Check, Suspicion

_MAX_BYTES = 64 << 20  # of inputs; beyond this, only the last step and the likeliest origins are kept


class MicroBatches:
    """Numbers the steps, and keeps those that fit."""

    def __init__(self) -> None:
        self.kept: list[Check] = []
        self._sizes: dict[Check, int] = {}
        self._count = 0
        self._micro_batches: Counter[Hashable] = Counter()
        self._first_harmed: Check | None = None

    def number(self, case: Check) -> None:
        """An interleaved pipeline runs backward once for each part of the model, so each part counts by itself."""
        part = next((entry.layer for entry in case.spent if entry.layer is not None), None)
        case.number, case.micro_batch = self._count, self._micro_batches[part]
        self._count += 1
        self._micro_batches[part] += 1

    def keep(self, case: Check) -> None:
        if self._first_harmed is None and (case.harms or case.has_overflow):
            self._first_harmed = case
        case.is_kept, case.suspicion = True, _suspicion_of(case, case is self._first_harmed)
        if not case.harms:  # it would hold on to gradients that sharding has given away
            case.record = case.record._replace(scans=Scans([]))
        for entry in case.spent:
            entry.generation = sys.maxsize
        inputs = [*external_tensors(case.spent), *(seed for seed in case.record.seeds if seed is not None)]
        self._sizes[case] = sum(size_of(tensor) for tensor in inputs if not tensor.persistable)
        self.kept.append(case)
        needed = (case, self._first_harmed, min(self.kept, key=lambda each: each.suspicion))
        for other in [other for other in self.kept if other not in needed]:
            if sum(self._sizes.values()) <= _MAX_BYTES:
                break
            self._release(other)

    def clear(self) -> None:
        for case in list(self.kept):
            self._release(case)
        self._count, self._first_harmed = 0, None
        self._micro_batches.clear()

    def _release(self, case: Check) -> None:
        self.kept.remove(case)
        del self._sizes[case]
        case.is_kept = False
        for entry in case.spent if case.is_spent else ():
            entry.release()
        if case.record.trace is not None:
            case.record.trace.close()


def _suspicion_of(case: Check, is_first_harmed: bool) -> Suspicion:
    """Gradients add up, so after the first harmed step they say nothing of the later ones."""
    roles = {harm.role for harm in case.evidence + case.harms}
    if not roles or case.survived is not None or scan_now(case.received).bad:
        return Suspicion.NONE
    if roles & {TensorRole.LOSS, TensorRole.SENT}:
        return Suspicion.FORWARD
    seeds = [seed for seed in case.record.seeds if seed is not None and case.record.tape.sender_of(seed) is not None]
    is_new = TensorRole.SENT_BACK in roles or (is_first_harmed and TensorRole.GRADIENT in roles)
    return Suspicion.BACKWARD if is_new and not scan_now(seeds).bad else Suspicion.NONE


def partners_of(case: Check) -> set[int]:
    """The ranks that a step talks to. Tensor parallelism may do so in backward alone, which no observer sees."""
    entries = [*case.spent, *case.record.calls]
    weights = [weight for model in case.models for weight in model.inventory.trainable()[1]]
    ranks = fleet.mesh_ranks([*weights, *external_tensors(entries)]).union(*(entry.ranks for entry in entries))
    return ranks.union(fleet.tensor_parallel_ranks())
