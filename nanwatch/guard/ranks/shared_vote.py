"""Takes a vote for harm to one decision on all ranks. The rank that made the value decides, and its report travels."""

from __future__ import annotations

import dataclasses
import secrets
from typing import Any, Sequence

import paddle.distributed as dist

from ...capture.record import Trigger
from ...core.plain import from_plain
from ...diagnose.incident import Diagnosis
from ...fault import Fault
from ...framework import distributed, execution_state, tensors
from ...framework.tensors import Tensor
from ...messages import say, table
from ...report.notices import suppress_internal_errors
from ...storage.bundle import plain_report
from ..checks.check import Check, CheckResult
from ..outcome import Outcome, is_settled, is_stop
from ..policy import ALL_ACTIONS, STOP, Decision
from ..recovery import rollback
from .barriers import SharedStop
from .micro_batches import MicroBatches
from .origin import NO_OFFER, Certainty, certainty_of, search
from .vote import Choose, Vote

_FIELD = 1 << 18  # above any rank, age in steps, and number of layer outputs that matters


class SharedVote(Vote):
    """A vote in which some rank has harm. Every rank calls each method at the same time."""

    is_shared = True

    def __init__(
        self, result: CheckResult, harmed: Sequence[CheckResult], micro_batches: MicroBatches, group: Any
    ) -> None:
        super().__init__(result, harmed)
        self._micro_batches = micro_batches
        self._group = group
        self._is_origin = False
        self.stop: SharedStop | None = None  # set by `decide`, if the ranks are to stop

    @property
    def is_clean(self) -> bool:
        return False

    def diagnose(self) -> CheckResult | None:
        """Pick the origin. The other ranks get their own result back, as the fault reaches them only in `decide`."""
        own = min(search(self._harmed, self._micro_batches, self._group), key=_priority, default=None)
        offer = NO_OFFER
        if own is not None:
            offer = _priority(own)
        best = distributed.smallest(offer, self._group)
        if best == NO_OFFER:
            return None
        if own is None or offer != best:
            return self.result
        self._is_origin = True
        if certainty_of(own) > Certainty.OP and not is_settled(own):
            own.fault.notes.append(say("note.rank_unsure"))
        return own

    def decide(self, origin: CheckResult, choose: Choose) -> Outcome:
        own = None
        message = None
        if self._is_origin:
            own = super().decide(origin, _always_answering(choose))
            message = [plain_report(own.fault), ALL_ACTIONS.index(own.action), own.needs_action, secrets.token_hex(8)]
        report, action_index, needs_action, name = distributed.from_one_rank(message, self._group)
        outcome = own
        if outcome is None:
            diagnosis = Diagnosis(from_plain(Fault, table.with_sentences(report)))
            action = ALL_ACTIONS[action_index]
            check = self.result.check
            outcome = Outcome(check, self.result.harms, diagnosis=diagnosis, action=action, needs_action=needs_action)
        if outcome.fault.rollback is not None and not self._all_have_the_snapshot(outcome):
            outcome.fault.rollback = None
            outcome.fault.notes.append(say("no_rollback.ranks_differ"))
            outcome = dataclasses.replace(outcome, action=STOP)
        if outcome.action.stops:
            self.stop = SharedStop(name, dist.get_world_size(self._group))
        return outcome

    def _all_have_the_snapshot(self, outcome: Outcome) -> bool:
        """Return whether every rank would go back to the same update."""
        updates = -1
        with suppress_internal_errors("agreement between ranks"):
            targets = rollback.targets_for(outcome.check.program, outcome.models, outcome.fault)
            if targets:
                updates = targets[0].snapshot.updates
        lowest, negated_highest = distributed.reduced([updates, -updates], dist.ReduceOp.MIN, self._group)
        return lowest >= 0 and lowest == -negated_highest

    def after_action(self, outcome: Outcome) -> None:
        """Average the gradients that a skip has left. They are from `no_sync` steps, so each rank has its own."""
        check = outcome.check
        if not outcome.action.skips or check.trigger is not Trigger.BACKWARD:
            return
        has_some = not check.program.gradients.were_all_dropped(check.parameters)
        if distributed.total(has_some, self._group):
            _average_gradients(check.parameters, self._group)
            check.program.gradients.note_kept(check.parameters)


def needs_no_action(result: CheckResult) -> bool:
    """Return whether this rank has acted on a result and goes on, so that the others need only hear of it."""
    return is_settled(result) and not is_stop(result)


def _always_answering(choose: Choose) -> Choose:
    """Turn an exception from the user's policy into a stop, since the other ranks are waiting for an answer."""

    def choose_or_stop(origin: CheckResult, check: Check) -> Decision:
        try:
            return choose(origin, check)
        except Exception as error:
            origin.fault.notes.append(say("note.policy_raised", error=repr(error)))
            return Decision(STOP, deciders=[origin.owner])

    return choose_or_stop


def _priority(result: CheckResult) -> int:
    """Pack into one integer how well a result suits as the origin. The lowest over all ranks wins."""
    age = result.owner.step - result.fault.step
    priority = int(certainty_of(result))
    if needs_no_action(result):
        priority += len(Certainty)
    # Ties go to the oldest fault, then to the one that was seen first within its step, then to the lowest rank.
    for field in (_FIELD - 1 - age, _first_flagged_output(result.check), dist.get_rank()):
        priority = priority * _FIELD + max(0, min(field, _FIELD - 1))
    return priority


def _first_flagged_output(check: Check) -> int:
    """Count the layer outputs before the first bad one. That tells in which order a value spread over the ranks."""
    earlier_outputs = 0
    for entry in check.backward_entries:
        if entry.readings is None:
            continue
        flagged = [index for index, counts in entry.readings.readings.bad.items() if not counts.only_neginf]
        if flagged:
            return earlier_outputs + min(flagged)
        earlier_outputs += len(entry.readings.layers)
    return _FIELD


def _average_gradients(parameters: Sequence[Tensor], group: Any) -> None:
    """Average each gradient over the ranks, and clear one that any rank lacks."""
    gradients = tensors.gradients_of(parameters)
    is_dense = [gradient is not None and gradient.is_dense() for gradient in gradients]
    is_dense_everywhere = distributed.reduced(is_dense, dist.ReduceOp.MIN, group)
    with execution_state.modes(amp=None, gradients=False):
        for parameter, gradient, all_have_it in zip(parameters, gradients, is_dense_everywhere):
            if all_have_it:
                total = tensors.copy_of(gradient)
                dist.all_reduce(total, group=group)
                tensors.overwrite(gradient, total / dist.get_world_size(group))
            else:
                tensors.clear_gradient(parameter, False)
