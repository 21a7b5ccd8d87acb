"""Decides when the ranks of a job vote, and takes the vote.

They vote only at a sync point, where the program makes them wait for each other anyway: after a backward that
DataParallel has all-reduced, or else just before the real optimizer moves the weights. A fault that is found anywhere
else waits for the next sync point.
"""

from __future__ import annotations

from typing import Sequence

import paddle

from ...capture.record import TensorRole, Trigger
from ...capture.tape import Entry
from ...framework import distributed, execution_state, fused_shards, optimizers, tensors
from ...framework.layers import Layer
from ...report.notices import suppress_internal_errors
from ..checks.backward import BackwardCheck
from ..checks.check import Check, CheckResult, Sync
from ..model import WatchedModel
from ..outcome import Outcome, is_settled, is_stop
from ..policy import RollbackTime
from ..queue import Queue, Until
from .barriers import barriers
from .membership import Membership
from .micro_batches import MicroBatches, backward_of
from .shared_vote import SharedVote, needs_no_action
from .single import Ranks
from .vote import Vote

# A rank's vote is the sum of these.
_HARMED = 1
_LEAVING = 1 << 24  # its watch has ended

_MAX_HELD = 4  # outcomes that are no stops


class ManyRanks(Ranks):
    """The other ranks of a job: which models they share, when they vote, and what waits for the next vote."""

    exist = True

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._memberships: dict[WatchedModel, Membership] = {}
        self._micro_batches = MicroBatches(queue)
        # Of the sync point that is open.
        self._flags_total: int | None = None  # the first vote, if it was taken on the device
        self._shared_vote: SharedVote | None = None  # if a rank has voted for harm

    def join(self, model: WatchedModel, wrapper: Layer | None = None, is_call: bool = True) -> None:
        if model not in self._memberships:
            self._memberships[model] = Membership(model.inventory)
            barriers.join_job()
        if wrapper is not None:
            self._memberships[model].note_wrapper(wrapper, is_call)

    def hand_over(self, earlier: WatchedModel, later: WatchedModel) -> None:
        if earlier in self._memberships:
            self._memberships[later] = self._memberships.pop(earlier)

    def forget(self, model: WatchedModel) -> None:
        self._memberships.pop(model, None)
        for result in self._held():
            if model in result.models:
                self._queue.remove(result, Until.SYNC_POINT, self)
        if any(model in result.models for result in self._micro_batches.kept()):
            self._micro_batches.clear()

    def may_leave(self, model: WatchedModel) -> bool:
        """Refuse once the ranks vote on the model. A rank that fell silent would leave the others waiting."""
        membership = self._memberships.get(model)
        return membership is None or membership.withdraw()

    def hold_copies_of(self, model: WatchedModel) -> bool:
        membership = self._memberships.get(model)
        return membership is None or membership.is_data_parallel

    def vote_at_update(self, models: Sequence[WatchedModel]) -> bool:
        """Say no for DataParallel. Under its `no_sync` the gradients are a rank's own, so it can undo a batch alone."""
        return any(not membership.is_data_parallel for membership in self._shared(models))

    def due(self, models: Sequence[WatchedModel]) -> list[WatchedModel]:
        return [model for model in models if self._is_shared(model) and self._memberships[model].is_due]

    def sync_for_backward(
        self, models: Sequence[WatchedModel], trained: Sequence[WatchedModel], backward_entries: Sequence[Entry]
    ) -> Sync:
        sync = Sync(has_other_ranks=True, update=models[0].updates)
        memberships = self._shared(trained)
        if not memberships:
            return sync
        is_sync_point = any(membership.will_all_reduce for membership in memberships)
        for membership in memberships:
            membership.note_backward(is_sync_point)
        number, micro_batch = self._micro_batches.count(backward_entries)
        return sync._replace(
            is_sync_point=is_sync_point,
            waits_for_vote=not is_sync_point and self.vote_at_update(trained),
            number=number,
            micro_batch=micro_batch,
        )

    def sync_for_update(self, models: Sequence[WatchedModel], optimizer: object) -> Sync:
        is_sync_point = bool(self.due(models))
        has_scaler = is_sync_point and optimizer is not None and optimizers.has_scaler(optimizer)
        return Sync(has_other_ranks=True, is_sync_point=is_sync_point, has_scaler=has_scaler, update=models[0].updates)

    def time_for_rollback(self, check: Check) -> RollbackTime:
        """Ranks that train a model together must all go back, or none."""
        memberships = [self._memberships[model] for model in check.models if model in self._memberships]
        if any(membership.is_joint and not membership.may_vote for membership in memberships):
            return RollbackTime.NEVER
        if check.sync.is_sync_point or not self._shared(check.models):
            return RollbackTime.NOW
        if check.is_last_chance:
            return RollbackTime.NEVER
        return RollbackTime.AT_NEXT_VOTE

    def begin_vote(self, check: Check, waiting: Sequence[Check]) -> None:
        """Take the first vote from flags that are still on the device, so that one wait serves scans and vote."""
        self._flags_total = None
        checks = [*waiting, check]
        voting = self._voting(check.models)
        if not voting or not self._flags_tell_all(check, checks):
            return
        total = None
        with suppress_internal_errors("agreement between ranks"), execution_state.modes(amp=None, gradients=False):
            flags = [each.record.scans.flag() for each in checks if each.record.scans.groups]
            if len(flags) == 1:
                total = flags[0]
            elif flags and tensors.holds_only_tensors(flags):
                total = paddle.concat(flags).sum(keepdim=True)
        if total is not None:
            self._flags_total = distributed.total(total, voting[0].group)

    def _flags_tell_all(self, check: Check, checks: Sequence[Check]) -> bool:
        """Return whether clean scans would mean that this rank has nothing to say."""
        if any(model.is_detached or not model.allowances.is_empty for model in check.models):
            return False
        if any(model.rollbacks.due is not None for model in check.models):
            return False
        if any(isinstance(each, BackwardCheck) and each.failed_call is not None for each in checks):
            return False
        return not self._held() and not any(result.harms for result in self._micro_batches.kept())

    def vote(self, result: CheckResult) -> Vote:
        sync = result.check.sync
        if result.check.trigger is Trigger.BACKWARD and (sync.waits_for_vote or sync.is_sync_point):
            with suppress_internal_errors("agreement between ranks"):
                self._micro_batches.keep(result)
        if sync.is_sync_point:
            return self._vote_together(result)
        if sync.waits_for_vote and result.harms:
            if result not in self._micro_batches.kept():
                self._queue.defer(result, Until.SYNC_POINT, self)
            return Vote(result, [])
        return super().vote(result)

    def _vote_together(self, result: CheckResult) -> Vote:
        """Take the vote at a sync point. A healthy one costs one all-reduce of one integer."""
        harmed = self._take_harmed(result)
        for membership in self._shared(result.models):
            membership.note_vote()
        voting = self._voting(result.models)
        if not voting:
            return Vote(result, [each for each in harmed if not needs_no_action(each)])

        group = voting[0].group
        own_vote = 0
        if harmed:
            own_vote += _HARMED
        if any(model.is_detached for model in result.models):
            own_vote += _LEAVING
        first_total = self._flags_total
        if first_total is None:
            first_total = distributed.total(own_vote, group)
        if first_total == 0:
            return Vote(result, [])

        # Some ranks may have sent flags, and a flag is also set by values that are allowed. So all vote again.
        leaving_ranks, harmed_ranks = divmod(distributed.total(own_vote, group), _LEAVING)
        if leaving_ranks:
            for membership in voting:
                membership.dissolve()
        if not harmed_ranks:
            return Vote(result, [])
        self._shared_vote = SharedVote(result, harmed, self._micro_batches, group)
        return self._shared_vote

    def _take_harmed(self, result: CheckResult) -> list[CheckResult]:
        """List all of this rank's harm since the last vote. What still needs an action comes first."""
        harmed = self._queue.take_all(Until.SYNC_POINT, self)
        for earlier in self._micro_batches.kept():
            if earlier is result or not earlier.harms:
                continue
            if not (result.check.sync.has_scaler and _is_overflow_of_unseen_scaler(earlier)):
                harmed.append(earlier)
        if result.harms:
            harmed.append(result)
        return sorted(harmed, key=needs_no_action)

    def defer_until_vote(self, outcome: Outcome) -> bool:
        """Keep it wherever the ranks will vote. A stop on one rank would leave the others in their next collective."""
        check = outcome.check
        if check.sync.is_sync_point or check.trigger in (Trigger.SAVE, Trigger.CRASH):
            return False
        if outcome.action.is_postponed:  # its model holds the fault
            return False
        if not self._shared(check.models):
            return False
        if check.trigger is Trigger.EVALUATION and not (outcome.action.stops and outcome.owner.trained_steps > 0):
            return False
        if outcome.action.stops or len(self._held()) < _MAX_HELD:
            self._queue.defer(outcome, Until.SYNC_POINT, self)
        return True

    def finish(self, check: Check) -> None:
        if check.sync.is_sync_point:
            self._end_sync_point()
        kept = [result for result in self._micro_batches.kept() if result.check is check]
        is_held = any(result.check is check for result in self._held())
        check.release(keep_entries=is_held or bool(kept), keep_trace=any(result.harms for result in kept))

    def _end_sync_point(self) -> None:
        """Free the micro-batches. This comes after a fault is published, and before a stop is raised."""
        vote = self._shared_vote
        self._shared_vote = None
        self._flags_total = None
        self._micro_batches.clear()
        barriers.forget_stop()
        if vote is None:
            return
        with suppress_internal_errors("agreement between ranks"):
            fused_shards.release_weights()
        if vote.stop is not None:
            barriers.wait_until_published(vote.stop)

    def holds_a_stop(self) -> bool:
        return any(map(is_stop, self._held()))

    def take_held(self, only_stops: bool = False) -> list[CheckResult]:
        taken = []
        for result in self._held():
            if is_stop(result) or not (only_stops or is_settled(result)):
                self._queue.remove(result, Until.SYNC_POINT, self)
                taken.append(result)
        if not only_stops:
            taken += self._micro_batches.take_next_harmed()
        return taken

    def _held(self) -> Sequence[CheckResult]:
        return self._queue.waiting(Until.SYNC_POINT, self)

    def _is_shared(self, model: WatchedModel) -> bool:
        """Return whether the ranks vote on a model, or may come to.

        Unless something shows that they train it together, it takes a known optimizer to say where they vote.
        """
        membership = self._memberships.get(model)
        if membership is None or not membership.may_vote:
            return False
        return membership.is_joint or model.attachment.adopts_optimizers or model.has_named_optimizer

    def _shared(self, models: Sequence[WatchedModel]) -> list[Membership]:
        return [self._memberships[model] for model in models if self._is_shared(model)]

    def _voting(self, models: Sequence[WatchedModel]) -> list[Membership]:
        """Pick the models that every rank watches. The first vote waits for the others, so all go in one order."""
        voting: list[Membership] = []
        for membership in sorted(self._shared(models), key=lambda each: (not each.is_joint, each.name)):
            if membership.is_complete(all_have_arrived=bool(voting)):
                voting.append(membership)
        return voting


def _is_overflow_of_unseen_scaler(result: CheckResult) -> bool:
    """Return whether only gradients are harmed, in a backward that showed no scaler.

    Only a pipeline's last stage sees the scaler in backward. The others learn of it at the update.
    """
    return backward_of(result).scaler is None and all(harm.role is TensorRole.GRADIENT for harm in result.harms)
