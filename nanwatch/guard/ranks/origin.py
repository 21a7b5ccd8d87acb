"""Looks for the rank that made a value, once the ranks have voted for harm. Every rank calls `search` at the same time.

First only those ranks replay that turned finite inputs into something non-finite, with the ranks that their step talks
to. If that explains nothing, all replay the first harmed step: a reduction inside backward can hide who began it.
"""

from __future__ import annotations

import dataclasses
import enum
import secrets
from typing import Any, Iterable, Sequence

import numpy as np
import paddle.distributed as dist

from ...capture.record import TensorRole, Trigger
from ...core.arrays import Counts
from ...diagnose.incident import Harm
from ...framework import distributed
from ...replay.partners import Partners
from ...report.notices import suppress_internal_errors
from ..checks.check import CheckResult
from ..outcome import is_settled
from .micro_batches import MicroBatches, Suspicion, backward_of, partners_of

NO_OFFER = (1 << 63) - 1
_STEPS = 1 << 32  # an offer to replay is a suspicion times this, plus the step's number since the last vote


class Certainty(enum.IntEnum):
    """How well a diagnosis shows that its rank is the origin. The lowest is the best."""

    PROOF = 0  # an op that fails again by itself, or the rank's own data or weights
    OP = 1  # an op that could not be tested
    FORWARD = 2
    BACKWARD = 3
    RECEIVED = 4
    FINITE_ALONE = 5


def certainty_of(result: CheckResult) -> Certainty:
    assert result.diagnosis is not None
    fault = result.fault
    if result.diagnosis.is_received:
        return Certainty.RECEIVED
    if result.diagnosis.is_finite_alone:
        return Certainty.FINITE_ALONE
    if fault.verdict not in ("unknown", "transient") or fault.phase in ("optimizer", "training"):
        return Certainty.PROOF
    if fault.op is not None:
        return Certainty.OP
    if fault.phase == "backward":
        return Certainty.BACKWARD
    return Certainty.FORWARD


def search(harmed: Sequence[CheckResult], micro_batches: MicroBatches, group: Any) -> list[CheckResult]:
    """Diagnose this rank's harm, with the other ranks where a replay needs them. Return the results with a fault."""
    steps = micro_batches.kept()
    at_update = [result for result in harmed if result.check.trigger is Trigger.UPDATE]
    needing_replay = [result for result in harmed if _needs_joint_replay(result, steps)]
    local = [result for result in harmed if result not in at_update and result not in needing_replay]
    found = _diagnose_each(local)

    offer = NO_OFFER
    for step in steps:
        suspicion = micro_batches.suspicion_of(step)
        if suspicion is not Suspicion.NONE:
            offer = min(offer, suspicion * _STEPS + step.check.sync.number)
    found += _replay_together(offer, steps, group)

    unsettled = [result for result in found if not is_settled(result)]
    best_certainty = distributed.smallest(min(map(certainty_of, unsettled), default=NO_OFFER), group)
    if best_certainty != Certainty.PROOF:
        found += _replay_first_harmed(needing_replay, unsettled, steps, group)
        if all(map(is_settled, found)):
            undiagnosed = [result for result in harmed if result not in local]
            found += _diagnose_each(undiagnosed[:1])
    return found or _diagnose_each(at_update)


def _diagnose_each(results: Iterable[CheckResult]) -> list[CheckResult]:
    diagnosed = [result.diagnose() for result in results]
    return [result for result in diagnosed if result is not None]


def _needs_joint_replay(result: CheckResult, steps: Sequence[CheckResult]) -> bool:
    """Return whether a harmed step may have got its value from another rank.

    Harm to running statistics alone may be meant, and each rank settles that by itself. A call that raised has had its
    diagnosis, and the call that replaced it would show nothing.
    """
    if result not in steps or result.diagnosis is not None:
        return False
    return any(harm.role is not TensorRole.STATE for harm in result.harms)


def _replay_first_harmed(
    harmed: Sequence[CheckResult], diagnosed: Sequence[CheckResult], steps: Sequence[CheckResult], group: Any
) -> list[CheckResult]:
    """Replay the first step that is harmed on any rank, unless this rank has diagnosed that one already."""
    numbers = [result.check.sync.number for result in harmed]
    first = distributed.smallest(min(numbers, default=NO_OFFER), group)
    offer = NO_OFFER
    if first != NO_OFFER and all(result.check.sync.number != first for result in diagnosed):
        offer = Suspicion.BACKWARD * _STEPS + first
    return _replay_together(offer, steps, group)


def _replay_together(offer: int, steps: Sequence[CheckResult], group: Any) -> list[CheckResult]:
    """Agree with this rank's partners on one step, and diagnose that. Return its result, if it has a fault."""
    circle = {dist.get_rank()}
    with suppress_internal_errors("agreement between ranks"):
        for step in steps:
            circle.update(partners_of(step))
    name, offers = _agree(offer, sorted(circle), group)
    agreed = int(offers[dist.get_rank()])
    if agreed == NO_OFFER:
        return []
    suspicion, number = divmod(agreed, _STEPS)
    partners = Partners(name, np.flatnonzero(offers == agreed).tolist(), suspicion == Suspicion.BACKWARD)
    try:
        for step in steps:
            if step.check.sync.number == number:
                return _replay(step, partners if len(circle) > 1 else None)
        return []
    finally:
        partners.leave()


def _replay(step: CheckResult, partners: Partners | None) -> list[CheckResult]:
    seen = [harm for harm in [*step.sent, *step.harms] if harm.role is not TensorRole.STATE]
    harms = seen or _every_gradient(step)
    if not harms:
        return []
    replayed = dataclasses.replace(step, harms=harms, diagnosis=None, partners=partners).diagnose()
    if replayed is None:
        return []
    if not seen and certainty_of(replayed) > Certainty.OP:
        return []
    return [replayed.with_harms(step.harms or replayed.harms)]


def _agree(offer: int, circle: list[int], group: Any) -> tuple[str, np.ndarray]:
    """Spread the best offer among ranks that talk to each other. Return a shared name, and each rank's offer."""
    offers = np.full(dist.get_world_size() + 1, NO_OFFER)  # the last element carries the name
    while True:
        own = offers.copy()
        best = min(offer, own[dist.get_rank()])
        own[circle] = np.minimum(own[circle], best)
        own[-1] = secrets.randbits(62)
        merged = distributed.reduced(own, dist.ReduceOp.MIN, group)
        if (merged[:-1] == offers[:-1]).all():
            return str(merged[-1]), merged[:-1]
        offers = merged


def _every_gradient(step: CheckResult) -> list[Harm]:
    """Suspect each gradient on a rank that saw no harm. One may have been non-finite before the ranks reduced it."""
    harms = []
    for model in backward_of(step).trained:
        slots, weights = model.inventory.trainable()
        for slot, weight in zip(slots, weights):
            harms.append(Harm(TensorRole.GRADIENT, slot.name, weight, Counts(nan=1), 0.0, slot, slot.layer.inventory))
    return harms
