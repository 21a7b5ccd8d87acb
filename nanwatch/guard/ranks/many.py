"""When the ranks of a job meet, and how they vote.

They meet only where the program makes them meet anyway: after a backward that DataParallel has all-reduced, or else
just before the real optimizer moves the weights. A fault found anywhere else waits for the next meeting.
"""

from __future__ import annotations

from typing import Sequence

import paddle
import paddle.distributed as dist

from ...capture.record import TensorRole, Trigger
from ...framework import distributed, execution_state, fused_shards, tensors
from ...framework.layers import Layer
from ...framework.tensors import Tensor
from ...report.notices import suppress_internal_errors
from ..checks.check import Check
from ..model import WatchedModel
from ..policy import Action
from .barriers import barriers
from .membership import Membership
from .micro_batches import MicroBatches
from .vote import SharedVote, Vote

_LEAVING = 1 << 24  # a vote is 1 for harm, plus this from a rank that has detached
_MAX_HELD = 4


class Ranks:
    """The other ranks: which models they share, when they meet, and what waits for the next meeting."""

    def __init__(self) -> None:
        self._memberships: dict[WatchedModel, Membership] = {}
        self._held: list[Check] = []  # those that are not among the steps
        self._steps = MicroBatches()
        self._ballot: SharedVote | None = None  # of the open meeting, if a rank has voted for harm

    @property
    def exist(self) -> bool:
        return bool(self._memberships)

    def join(self, model: WatchedModel, wrapper: Layer | None = None, is_call: bool = True) -> None:
        """Called often, since a model may be watched before the job has set up its ranks."""
        if model not in self._memberships and distributed.has_peers():
            self._memberships[model] = Membership(model.inventory)
            barriers.join_job()
        if wrapper is not None and model in self._memberships:
            self._memberships[model].note_wrapper(wrapper, is_call)

    def hand_over(self, earlier: WatchedModel, later: WatchedModel) -> None:
        if earlier in self._memberships:
            self._memberships[later] = self._memberships.pop(earlier)

    def may_leave(self, model: WatchedModel) -> bool:
        """Once the ranks vote on a model, one that fell silent would leave the others waiting."""
        membership = self._memberships.get(model)
        return membership is None or membership.withdraw()

    def hold_copies_of(self, model: WatchedModel) -> bool:
        """Whether every rank has the whole model, as under DataParallel."""
        membership = self._memberships.get(model)
        return membership is None or membership.is_data_parallel

    def forget(self, model: WatchedModel) -> None:
        self._memberships.pop(model, None)
        self._held = [case for case in self._held if model not in case.models]
        if any(model in case.models for case in self._steps.kept):
            self._steps.clear()

    def _shared(self, models: Sequence[WatchedModel]) -> list[Membership]:
        """Unless something shows that the ranks train together, it takes a known optimizer to say where they meet."""
        pairs = [(model, self._memberships[model]) for model in models if model in self._memberships]
        return [
            membership
            for model, membership in pairs
            if membership.may_vote and (membership.is_joint or model.adopts_optimizers or len(model.optimizers))
        ]

    def decide_at_update(self, models: Sequence[WatchedModel]) -> bool:
        """Not under DataParallel's `no_sync`: the gradients are a rank's own, so it can undo its batch alone."""
        return bool(self._memberships) and any(not each.is_data_parallel for each in self._shared(models))

    def after_backward(self, case: Check) -> None:
        if not self._memberships:
            return
        memberships = self._shared(case.trained)
        case.is_meeting = any(membership.will_all_reduce for membership in memberships)
        case.waits_for_vote = not case.is_meeting and self.decide_at_update(case.trained)
        for membership in memberships:
            membership.will_all_reduce, membership.is_due = False, not case.is_meeting
        if memberships:
            self._steps.number(case)

    def due(self, models: Sequence[WatchedModel]) -> list[WatchedModel]:
        """Those that have had a backward since the ranks last met."""
        if not self._memberships:
            return []
        return [model for model in models if any(each.is_due for each in self._shared([model]))]

    def _group(self, case: Check) -> list[Membership]:
        """A first meeting waits for the other ranks, so all take the models in one order."""
        voting: list[Membership] = []
        for membership in sorted(self._shared(case.models), key=lambda each: (not each.is_joint, each.name)):
            if membership.is_complete(all_have_arrived=bool(voting)):
                voting.append(membership)
        return voting

    def poll_on_device(self, case: Check, waiting: Sequence[Check]) -> None:
        """Take the first vote from flags that are still on the device, so that one wait serves scans and vote alike."""
        is_plain = all(model.allowances.is_empty and not model.is_detached for model in case.models)
        voting = self._group(case)
        is_plain = is_plain and not any(each.survived for each in waiting)
        if not (voting and is_plain) or self._held or any(step.harms for step in self._steps.kept):
            return
        flag = None
        with suppress_internal_errors("agreement between ranks"), execution_state.modes(None, False):
            flags = [each.record.scans.flag() for each in [*waiting, case] if each.record.scans.groups]
            if flags and tensors.holds_only_tensors(flags):
                flag = paddle.concat(flags).sum(keepdim=True) if len(flags) > 1 else flags[0]
        if flag is not None:
            case.doubts = distributed.total(flag, voting[0].group)

    def ballot_for(self, case: Check) -> Vote:
        """A healthy meeting costs one all-reduce of one integer."""
        if case.trigger is Trigger.BACKWARD and (case.waits_for_vote or case.is_meeting):
            with suppress_internal_errors("agreement between ranks"):
                self._steps.keep(case)
        if not case.is_meeting:
            if case.harms and case.waits_for_vote:
                case.is_held = True
                self._held += [] if case.is_kept else [case]
                return Vote([])
            return Vote([case] if case.harms else [])
        mine = self._take_harmed(case)
        for membership in self._shared(case.models):
            membership.is_due = False
        voting = self._group(case)
        if not voting:
            return Vote([each for each in mine if not each.is_settled or each.action is Action.RAISE])
        vote, group = bool(mine) + _LEAVING * any(model.is_detached for model in case.models), voting[0].group
        if not (distributed.total(vote, group) if case.doubts is None else case.doubts):
            return Vote([])
        leavers, harmed = divmod(distributed.total(vote, group), _LEAVING)
        for membership in voting if leavers else ():
            membership.dissolve()
        if not harmed:
            return Vote([])
        self._ballot = SharedVote(mine, self._steps.kept, group)
        return self._ballot

    def _take_harmed(self, case: Check) -> list[Check]:
        """Only a pipeline's last stage knows of the scaler in backward. The others learn of it at the update."""
        steps = [step for step in self._steps.kept if step.harms and step is not case]
        if case.has_scaler:
            steps = [
                each
                for each in steps
                if each.scaler or any(harm.role is not TensorRole.GRADIENT for harm in each.harms)
            ]
        held, self._held = self._held, []
        cases = held + steps + ([case] if case.harms else [])
        return sorted(cases, key=lambda each: each.is_settled and each.action is not Action.RAISE)

    def end_meeting(self) -> None:
        """Let go of the steps. Call this after a fault is published and before a stop is raised."""
        self._steps.clear()
        barriers.forget_stop()
        ballot = self._ballot
        self._ballot = None
        if ballot is None:
            return
        with suppress_internal_errors("agreement between ranks"):
            fused_shards.release_weights()
        if ballot.stop is not None:
            barriers.wait_until_published(ballot.stop)

    def tells_later(self, case: Check) -> bool:
        """Raising on one rank would leave the others in their next collective, so where ranks will meet, wait."""
        will_meet = bool(self._shared(case.models)) and case.trigger is not Trigger.SAVE
        if case.trigger is Trigger.EVALUATION:
            will_meet = will_meet and case.action is Action.RAISE and case.owner.trained_steps > 0
        if will_meet:
            case.is_held = True
            if len(self._held) < _MAX_HELD or case.action is Action.RAISE:
                self._held.append(case)
        return will_meet

    def holds_a_stop(self) -> bool:
        """Whether this rank has decided to stop, and only waits for the others."""
        return any(case.action is Action.RAISE for case in self._held)

    def take_held(self, only_stops: bool = False) -> list[Check]:
        """For when no meeting will come in time."""
        taken = [case for case in self._held if case.action is Action.RAISE or not (only_stops or case.is_settled)]
        self._held = [case for case in self._held if case not in taken]
        steps = [step for step in self._steps.kept if step.harms and step.action is None and not only_stops]
        return taken + steps[:1]

    def average(self, models: Sequence[WatchedModel], parameters: Sequence[Tensor], any_here: bool) -> bool:
        """Gradients kept from `no_sync` steps were never all-reduced, and the ranks must not update with their own."""
        group = self._memberships[next(model for model in models if model in self._memberships)].group
        if not distributed.total(any_here, group):
            return False
        gradients = tensors.gradients_of(parameters)
        is_dense = [each is not None and each.is_dense() for each in gradients]
        having = distributed.reduced(is_dense, dist.ReduceOp.MIN, group)
        with execution_state.modes(None, False):
            for parameter, gradient, all_have_it in zip(parameters, gradients, having):
                if all_have_it:
                    total = tensors.copy_of(gradient)
                    dist.all_reduce(total, group=group)
                    tensors.overwrite(gradient, total / dist.get_world_size(group))
                else:
                    tensors.clear_gradient(parameter, False)
        return True
