"""Looks for the rank that made a value, once the ranks have voted for harm. Every rank calls `search` at once.

First only those ranks replay that turned finite inputs into something non-finite, with the ranks that their step talks
to. If that explains nothing, all replay the first harmed step: a reduction inside backward can hide who began it.
"""

from __future__ import annotations

import copy
import enum
import secrets
from typing import Any, Callable, Sequence

import numpy as np
import paddle.distributed as dist

from ...capture.record import TensorRole, Trigger
from ...core.arrays import Counts
from ...diagnose.incident import Harm
from ...framework import distributed
from ...replay.partners import Partners
from ...report.notices import suppress_internal_errors
from ..checks.check import Check, Suspicion
from .micro_batches import partners_of

NO_OFFER = (1 << 63) - 1
_STEPS = 1 << 32  # an offer is a suspicion times this, plus the step's number since the last meeting


class Evidence(enum.IntEnum):
    """How well a diagnosis shows that its rank is the origin."""

    PROOF = 0  # an op that fails again by itself, or the rank's own data or weights
    OP = 1  # an op that could not be tested
    FORWARD = 2
    BACKWARD = 3
    RECEIVED = 4
    FINITE_ALONE = 5


def evidence_of(case: Check) -> Evidence:
    assert case.diagnosis is not None
    fault = case.fault
    if case.diagnosis.is_received:
        return Evidence.RECEIVED
    if case.diagnosis.is_finite_alone:
        return Evidence.FINITE_ALONE
    if fault.verdict not in ("unknown", "transient") or fault.phase == "optimizer":
        return Evidence.PROOF
    if fault.op is not None:
        return Evidence.OP
    return Evidence.BACKWARD if fault.phase == "backward" else Evidence.FORWARD


def search(
    harmed: Sequence[Check], steps: Sequence[Check], group: Any, diagnose: Callable[[Check], bool]
) -> list[Check]:
    """Returns this rank's diagnosed cases. `steps` are its backward calls since the last meeting, harmed or not."""
    others = [case for case in harmed if case.trigger is not Trigger.UPDATE and not _is_replayed(case, steps)]
    found = [case for case in others if diagnose(case)]
    suspects = [case for case in steps if case.suspicion is not Suspicion.NONE]
    offer = min((case.suspicion * _STEPS + case.number for case in suspects), default=NO_OFFER)
    found += _replay_together(offer, steps, group, diagnose)

    urgent = [case for case in found if not case.is_settled]
    if distributed.smallest(min(map(evidence_of, urgent), default=NO_OFFER), group) != Evidence.PROOF:
        numbers = [case.number for case in harmed if _is_replayed(case, steps)]
        first = distributed.smallest(min(numbers, default=NO_OFFER), group)
        is_new = first != NO_OFFER and not any(case.number == first for case in urgent)
        found += _replay_together(Suspicion.BACKWARD * _STEPS + first if is_new else NO_OFFER, steps, group, diagnose)
        if all(case.is_settled for case in found):
            found += [case for case in harmed if case not in others][:1]
        found = list(filter(diagnose, found))
    return found + [case for case in harmed if case.trigger is Trigger.UPDATE and not found and diagnose(case)]


def _is_replayed(case: Check, steps: Sequence[Check]) -> bool:
    """Harm to running statistics alone may be meant, and each rank settles that by itself.

    A call that raised has had its diagnosis, and the call that stood in for it would show nothing.
    """
    return case in steps and case.survived is None and any(harm.role is not TensorRole.STATE for harm in case.harms)


def _replay_together(offer: int, steps: Sequence[Check], group: Any, diagnose: Callable[[Check], bool]) -> list[Check]:
    circle = {dist.get_rank()}
    with suppress_internal_errors("agreement between ranks"):
        circle.update(*map(partners_of, steps))
    name, wanted = _agree(offer, sorted(circle), group)
    mine = int(wanted[dist.get_rank()])
    if mine == NO_OFFER:
        return []
    suspicion, number = divmod(mine, _STEPS)
    partners = Partners(name, np.flatnonzero(wanted == mine).tolist(), suspicion == Suspicion.BACKWARD)
    try:
        case = next((case for case in steps if case.number == number), None)
        if case is None:
            return []
        harms = [harm for harm in case.evidence + case.harms if harm.role is not TensorRole.STATE]
        again = copy.copy(case)
        again.harms, again.diagnosis = harms or _any_gradient(case), None
        again.partners = partners if len(circle) > 1 else None
        if not (again.harms and diagnose(again)):
            return []
        return [again] if harms or evidence_of(again) <= Evidence.OP else []
    finally:
        partners.leave()


def _agree(offer: int, circle: list[int], group: Any) -> tuple[str, np.ndarray]:
    """Ranks whose steps talk to each other take the best offer among them. Returns a name, and each rank's step."""
    wanted = np.full(dist.get_world_size() + 1, NO_OFFER)
    while True:
        mine = wanted.copy()
        mine[circle] = np.minimum(mine[circle], min(offer, mine[dist.get_rank()]))
        mine[-1] = secrets.randbits(62)
        merged = distributed.reduced(mine, dist.ReduceOp.MIN, group)
        if (merged[:-1] == wanted[:-1]).all():
            return str(merged[-1]), merged[:-1]
        wanted = merged


def _any_gradient(case: Check) -> list[Harm]:
    """This rank saw no harm. It looks for a gradient that is non-finite before the ranks reduce it."""
    slots = [slot for model in case.trained for slot in model.inventory.trainable()[0]]
    return [
        Harm(TensorRole.GRADIENT, each.name, each.fetch(), Counts(nan=1), 0.0, each, each.layer.inventory)
        for each in slots
    ]
