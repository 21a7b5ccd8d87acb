"""Defines the actions that a fault can lead to, and chooses among them.

To add a policy, add a subclass of `Action` here, put it in `ACTIONS`, and list its name in `options.ACTIONS`.
"""

from __future__ import annotations

import enum
import logging
from typing import Iterable, NamedTuple, Sequence

from ..capture.record import TensorRole, Trigger
from ..fault import Fault
from ..framework.observers import Observer, current, observing
from ..messages import say
from ..report.notices import suppress_internal_errors
from .checks.check import Check, CheckResult
from .model import WatchedModel
from .recovery import rollback
from .recovery.support import obstacle_to_rollbacks
from .undo.undone import Undone

_MAX_NAMES = 3
_IN_POLICY = Observer(is_watching=True)  # the user's callable may save a checkpoint, and that is still guarded


class Action:
    """What is done about a fault, and how the user hears of it."""

    name: str  # as in `Fault.action`
    stops = False
    skips = False  # it drops the gradients of the step, so the limits on skips hold and its update is left out
    is_announced = True  # it is printed and logged now, and not only added to the watch's list
    is_always_printed = False  # its whole report is printed even for a fault at a known place
    is_postponed = False  # the fault comes up again at a later check, and nobody hears of it until then
    lists_repeats = True  # the watch's list has each fault, and not only the first at each place
    log_level = logging.WARNING

    def carry_out(self, result: CheckResult, may_stop: bool) -> Action:
        """Act on the program, and say in the fault what became of the state. Return the action that was taken.

        With `may_stop`, that can be a stop after all. Without it, other ranks count on this very action.
        """
        raise NotImplementedError

    def count(self, model: WatchedModel, fault: Fault, headline: str, is_new: bool) -> None:
        """Count the fault, and warn of it. `is_new` says that it is the first at its place."""


class Warn(Action):
    """Lets the run go on with the harm."""

    name = "warn"
    lists_repeats = False

    def carry_out(self, result: CheckResult, may_stop: bool) -> Action:
        result.check.let_pass(result.harms)
        result.fault.state = result.check.describe_passing(result.fault, result.harms)
        return self

    def count(self, model: WatchedModel, fault: Fault, headline: str, is_new: bool) -> None:
        model.fault_counts.add_passed(headline, is_new)


class Skip(Action):
    """Takes the step out of the gradients and the state, as if its batch had never come."""

    name = "skip"
    skips = True

    def carry_out(self, result: CheckResult, may_stop: bool) -> Action:
        undone = _take_out_step(result)
        result.fault.state = _describe_state(result, undone, "state.skipped")
        if undone.harmed and may_stop:
            return STOP
        result.check.note_skip()
        return self

    def count(self, model: WatchedModel, fault: Fault, headline: str, is_new: bool) -> None:
        model.fault_counts.add_skip(headline)
        model.history.note_total("skips", model.fault_counts.skipped, fault.step)


class RollBack(Skip):
    """Goes back to the snapshot that `Fault.rollback` names, and lowers the learning rate."""

    name = "rollback"
    is_always_printed = True

    def carry_out(self, result: CheckResult, may_stop: bool) -> Action:
        check = result.check
        plan = result.fault.rollback
        assert plan is not None
        _take_out_step(result)  # this also reaches the layers that no snapshot holds
        check.note_skip()
        models = [result.owner, *check.models]
        rollback.roll_back(check.program, rollback.targets_for(check.program, models, result.fault))
        result.fault.state = say("state.rolled_back", step=plan.step, factor=plan.rate_factor)
        return self

    def count(self, model: WatchedModel, fault: Fault, headline: str, is_new: bool) -> None:
        assert fault.rollback is not None
        model.fault_counts.add_rollback(headline, fault.rollback)
        model.history.note_total("rollbacks", fault.rollback.count, fault.step)


class PostponeRollback(Skip):
    """Drops the step, and leaves the rollback to the next vote of the ranks."""

    is_postponed = True

    def carry_out(self, result: CheckResult, may_stop: bool) -> Action:
        assert result.diagnosis is not None
        _take_out_step(result)
        result.owner.rollbacks.ask_for_one(result.diagnosis)
        return self


class UndoAndWarn(Action):
    """Stands in for a skip when a call has returned its result. The call's changes to the state can still be undone."""

    name = "warn"

    def carry_out(self, result: CheckResult, may_stop: bool) -> Action:
        undone = result.check.undo(result.harms)
        result.fault.state = _describe_state(result, undone, "state.returned")
        if undone.harmed and may_stop:
            return STOP
        return self

    def count(self, model: WatchedModel, fault: Fault, headline: str, is_new: bool) -> None:
        model.fault_counts.add_passed(headline, is_new)


class Stop(Action):
    """Undoes the step, and has NonFiniteError raised."""

    name = "raise"
    stops = True
    is_always_printed = True
    log_level = logging.ERROR

    def carry_out(self, result: CheckResult, may_stop: bool) -> Action:
        undone = result.check.undo_for_stop(result.harms)
        result.fault.state = _describe_state(result, undone)
        return self


class Record(Action):
    """Only keeps the fault for the post-mortem, since another exception is already ending the run."""

    name = "raise"
    is_announced = False

    def carry_out(self, result: CheckResult, may_stop: bool) -> Action:
        return self


WARN = Warn()
UNDO_AND_WARN = UndoAndWarn()
SKIP = Skip()
ROLL_BACK = RollBack()
POSTPONE_ROLLBACK = PostponeRollback()
STOP = Stop()
RECORD = Record()

# These are the actions that a user can ask for, the mildest first.
ACTIONS = {"warn": WARN, "skip": SKIP, "rollback": ROLL_BACK, "raise": STOP}
ALL_ACTIONS = (*ACTIONS.values(), UNDO_AND_WARN, RECORD)  # ranks tell each other an action by its place here


class RollbackTime(enum.Enum):
    """When a rollback can be made."""

    NOW = "this rank is alone, or all ranks are at this check"
    AT_NEXT_VOTE = "the other ranks must hear of it first"
    NEVER = "the other ranks would not hear of it"


class Decision(NamedTuple):
    """An action, and why it was chosen."""

    action: Action
    note: str | None = None  # why it is not what was asked for
    deciders: Sequence[WatchedModel] = ()  # the models whose policy it is


class Circumstances(NamedTuple):
    """What limits the choice of an action."""

    trigger: Trigger
    weights_are_harmed: bool = False
    weights_have_moved: bool = False  # in the middle of an update that runs whole steps, as LBFGS does
    skips_in_a_row: int = 0
    max_skips: int = 0
    is_by_hand: bool = False


def choose(origin: CheckResult, check: Check, rollback_time: RollbackTime) -> Decision:
    """Ask the policy of each harmed model, and decide. `origin` has the fault, and `check` is running now."""
    if check.trigger is Trigger.CRASH:
        return Decision(RECORD)
    if _is_only_a_prediction(origin):
        return Decision(WARN)
    requests = {}
    with observing(_IN_POLICY):
        for model in _models_to_ask(origin):
            requests[model] = ACTIONS[model.options.action_for(origin.fault)]
    strictest = max(requests, key=lambda model: _strictness(requests[model]))
    circumstances = Circumstances(
        trigger=origin.check.trigger,
        weights_are_harmed=origin.fault.phase in ("parameter", "optimizer"),
        weights_have_moved=check.program.thread().weights_have_moved,
        skips_in_a_row=strictest.skips_in_a_row,
        max_skips=strictest.options.max_skips,
        is_by_hand=check.is_update_by_hand,
    )
    origin.owner.rollbacks.forget_due()
    if requests[strictest] is ROLL_BACK and _calls_for_rollback(origin):
        decision = _decide_on_rollback(origin, check, rollback_time)
    else:
        decision = decide(requests.values(), circumstances)
    if decision.note is not None:
        origin.fault.notes.append(decision.note)
    return decision._replace(deciders=[strictest])


def decide(requests: Iterable[Action], circumstances: Circumstances) -> Decision:
    """Take the strictest request, unless the circumstances rule it out."""
    action = max(requests, key=_strictness)
    if action is ROLL_BACK:  # the fault is no divergence
        action = SKIP
    if circumstances.trigger is Trigger.SAVE and action.skips:  # the program counts on its file
        return Decision(STOP)
    if not action.skips:
        return Decision(action)
    if circumstances.trigger is Trigger.EVALUATION:
        return Decision(UNDO_AND_WARN)
    obstacle = _obstacle_to_skip(circumstances)
    if obstacle is not None:
        return Decision(STOP, obstacle)
    if circumstances.trigger is Trigger.CALLS:
        return Decision(UNDO_AND_WARN)
    return Decision(action)


def _is_only_a_prediction(origin: CheckResult) -> bool:
    """Return whether `nanwatch run` has found the fault in a script that has not trained. It then stops nothing."""
    attachment = origin.owner.attachment
    check = origin.check
    if not attachment.is_automatic or check.program.steps.count > 0:
        return False
    if attachment.only_predicts:
        return check.trigger not in (Trigger.BACKWARD, Trigger.GRAD, Trigger.UPDATE)
    if check.trigger is not Trigger.EVALUATION or check.program.thread().recorder.has_training_call:
        return False
    return all(harm.role is TensorRole.OUTPUT for harm in origin.harms)


def _calls_for_rollback(origin: CheckResult) -> bool:
    """Return whether the weights are to blame for a fault, and not its batch."""
    fault = origin.fault
    if origin.check.trigger in (Trigger.SAVE, Trigger.GRAD):
        return False
    if origin.check.trigger is Trigger.EVALUATION:  # other weights may be swapped in; training will show the fault too
        return False
    return fault.onset is not None or fault.phase == "optimizer" or fault.cause.kind == "divergence"


def _decide_on_rollback(origin: CheckResult, check: Check, time: RollbackTime) -> Decision:
    owner = origin.owner
    if owner.rollbacks.count >= owner.options.max_rollbacks:
        return Decision(STOP, say("no_rollback.count", count=owner.rollbacks.count))
    if time is RollbackTime.AT_NEXT_VOTE:
        return Decision(POSTPONE_ROLLBACK)
    obstacle = obstacle_to_rollbacks(owner)
    if time is RollbackTime.NEVER:
        obstacle = say("no_rollback.ranks")
    elif not owner.has_optimizer:
        obstacle = say("no_rollback.by_hand")
    if obstacle is None:
        with suppress_internal_errors("rollback"):
            origin.fault.rollback = rollback.plan(check.program, check.models, owner)
        if origin.fault.rollback is not None:
            return Decision(ROLL_BACK)
        obstacle = say("no_rollback.no_snapshot")
    if origin.fault.is_finite:
        return Decision(WARN, obstacle)
    return Decision(STOP, obstacle)


def is_user_policy_running() -> bool:
    return current.observer is _IN_POLICY


def _strictness(action: Action) -> int:
    return list(ACTIONS.values()).index(action)


def _models_to_ask(origin: CheckResult) -> list[WatchedModel]:
    """List the fault's owner and the other harmed models, but for those whose weights are already ruined."""
    check = origin.check
    models = [origin.owner]
    for harm in origin.harms:
        if harm.inventory in check.program.models:
            models.append(check.model_of(harm.inventory))
    sound = [model for model in dict.fromkeys(models) if not model.allowances.is_ruined]
    return sound or [origin.owner]


def _obstacle_to_skip(circumstances: Circumstances) -> str | None:
    if circumstances.weights_are_harmed:
        return say("no_skip.weights")
    if circumstances.trigger is Trigger.GRAD:
        return say("no_skip.grad")
    if circumstances.is_by_hand:
        return say("no_skip.by_hand")
    if circumstances.weights_have_moved:
        return say("no_skip.closure")
    if circumstances.skips_in_a_row >= circumstances.max_skips:
        return say("no_skip.limit", count=circumstances.skips_in_a_row)
    return None


def _take_out_step(result: CheckResult) -> Undone:
    """Drop the gradients of the checked work, and undo its changes to the state."""
    check = result.check
    # The gradients come first. Should the rest fail, they still cannot reach the weights.
    check.drop_gradients()
    undone = check.undo(result.harms)
    check.close_undo()
    return undone


def _describe_state(result: CheckResult, undone: Undone, going_on: str | None = None) -> str:
    """Say what became of the state, from what the undo did and then measured.

    `going_on` is the id of a sentence that adds how the run goes on.
    """
    trouble = result.check.describe_state(result.fault, undone)
    if trouble is not None:
        return trouble
    if undone.uncopied:
        state = say("state.uncopied", names=", ".join(undone.uncopied[:_MAX_NAMES]))
    elif undone.keeps_other_threads:
        state = say("state.other_thread")
    elif undone.keeps_earlier_calls:
        state = say("state.earlier_calls")
    else:
        state = say("state.untouched")
    if undone.unwatched:
        state = say("state.unwatched", state=state, names=list(undone.unwatched[:_MAX_NAMES]))
    if going_on is None:
        return state
    return say(going_on, state=state)
