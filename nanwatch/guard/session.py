"""Takes every check through one pipeline, `run_check`, and decides when each waiting check has its turn."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Sequence

from ..core.interruptions import defer_signals
from ..diagnose.weight_writes import WeightWrite, WriteKind
from ..errors import NonFiniteError
from ..framework import distributed
from ..framework.layers import Layer
from ..framework.observers import unobserved
from ..report.notices import suppress_internal_errors
from . import policy, scan_groups
from .checks.backward import BackwardCheck
from .checks.calls import CallsCheck
from .checks.check import Check, CheckResult
from .checks.weights import AllStateCheck, WeightsCheck
from .exit.files import Files
from .model import WatchedModel
from .outcome import Outcome
from .program import Program
from .publish import Publisher
from .queue import Queue, Until
from .ranks.many import ManyRanks
from .ranks.single import Ranks
from .ranks.vote import Vote
from .recovery.keeper import SnapshotKeeper

_MAX_WAITING = 8  # checks of one model whose scans the device has not finished


class Session:
    """The one object in a process that decides and acts. It exists while any model is watched.

    `on_backward` is given each backward inside a layer call, and `on_stop` each stop that is about to be raised.
    """

    def __init__(
        self, on_backward: Callable[..., Any], on_stop: Callable[[WatchedModel, NonFiniteError], None]
    ) -> None:
        self.program = Program(on_backward)
        self.files = Files()
        self.queue = Queue()
        self.snapshot_keeper = SnapshotKeeper(self.program)
        self.ranks = Ranks()
        self._publisher = Publisher(self.files)
        self._on_stop = on_stop

    # The pipeline.

    def run_check(self, check: Check) -> Outcome | None:
        """Find harm, let the ranks vote, and act on a fault. Raise for a stop. Return None if there is no fault."""
        __tracebackhide__ = True
        try:
            with unobserved():
                result = check.find_harm()
                vote = self.ranks.vote(result)
                if vote.is_clean:
                    check.accept(result)
                    return None
            with defer_signals(), unobserved():  # a signal handler that saves must find the step undone
                outcome = self._act(vote)
                if outcome is None:
                    check.accept(result)
                    return None
                if not outcome.needs_action:  # the fault was in an earlier step, and its rank has dealt with it
                    check.accept(result)
                if self.ranks.defer_until_vote(outcome):  # a stop is then raised at that vote, on all ranks
                    return outcome
        finally:
            self.ranks.finish(check)
        if outcome.action.stops:
            self._stop(outcome)
        return outcome

    def _act(self, vote: Vote) -> Outcome | None:
        """Diagnose, decide, carry out the action, and publish. Return None if the harm is no fault."""
        __tracebackhide__ = True
        try:
            origin = vote.diagnose()
            if origin is None:
                return None
            outcome = vote.decide(origin, self._write_bundle_and_choose)
        except BaseException:  # Ctrl-C, or an error in the user's policy: the step still must not stand
            vote.result.check.undo_for_stop(vote.result.harms)
            raise
        if outcome.needs_action:
            outcome = outcome.carried_out(may_stop=not vote.is_shared)
            vote.after_action(outcome)
        if outcome.needs_report and not outcome.action.is_postponed:
            self._publisher.publish(outcome)
        return outcome

    def _write_bundle_and_choose(self, origin: CheckResult, check: Check) -> policy.Decision:
        self._publisher.file_fault(origin, check.frames())
        return policy.choose(origin, check, self.ranks.time_for_rollback(check))

    def _stop(self, outcome: Outcome) -> None:
        __tracebackhide__ = True
        error = self._publisher.error_for(outcome.fault)
        try:
            self._on_stop(outcome.owner, error)
            outcome.owner.call_after_stop(error)
            raise error
        finally:
            del error  # or its traceback would hold it through this frame, and a caught stop would keep its rescue open

    # The order of the checks. `queue.py` describes each way to wait.
    #
    # - A check of the weights, or of a backward that ranks vote on later, waits for its scans. `run_finished` runs it
    #   if that takes no wait, and `run_waiting` in any case.
    # - Under a late stop, the check of a backward waits for the update. `run_late_check` runs it.

    def run_in_order(self, check: Check) -> Outcome | None:
        """Run the models' waiting checks, and then this one. Bad weights explain all that follows, so they go first."""
        __tracebackhide__ = True
        models = check.models
        if check.sync.is_sync_point:
            models = list(self.program.models.values())
            waiting = [each for model in models for each in self.queue.waiting(Until.SCANS_FINISH, model)]
            with unobserved():
                self.ranks.begin_vote(check, waiting)
        try:
            self.run_waiting(models)
        except NonFiniteError:
            with unobserved():
                check.undo_for_stop(check.find_harm().harms)
            self.ranks.finish(check)
            raise
        return self.run_check(check)

    def run_waiting(self, models: Iterable[WatchedModel]) -> None:
        """Run all the checks that wait for these models' scans."""
        __tracebackhide__ = True
        for model in models:
            while self.queue.first(Until.SCANS_FINISH, model) is not None:
                self.run_check(self.queue.take_first(Until.SCANS_FINISH, model))

    def run_finished(self, model: WatchedModel) -> None:
        """Run those of the model's checks whose scans have finished. Wait for the device only if too many have not."""
        __tracebackhide__ = True
        while True:
            waiting = self.queue.waiting(Until.SCANS_FINISH, model)
            if not waiting:
                return
            if len(waiting) <= _MAX_WAITING and not waiting[0].record.scans.is_ready():
                return
            self.run_check(self.queue.take_first(Until.SCANS_FINISH, model))

    def late_check(self) -> BackwardCheck | None:
        """Return the check of this thread's last backward, if that waits for the update."""
        thread = self.program.local.thread
        if thread is None:
            return None
        return self.queue.first(Until.UPDATE, thread)

    def run_late_check(self) -> Outcome | None:
        """Run the check of this thread's last backward now, if it is still waiting."""
        __tracebackhide__ = True
        if self.late_check() is None:
            return None
        return self.run_in_order(self.queue.take_first(Until.UPDATE, self.program.thread()))

    def run_late_checks_of_ended_threads(self, models: Sequence[WatchedModel]) -> None:
        """Run the late checks of these models that other threads have left behind."""
        __tracebackhide__ = True
        for other in self.queue.owners(Until.UPDATE):
            late = self.queue.first(Until.UPDATE, other)
            if late is None or other.thread.is_alive() or not any(model in late.models for model in models):
                continue
            self.program.thread().undo.take_gradients_from(other.undo)
            self.run_in_order(self.queue.take_first(Until.UPDATE, other))

    def queue_weights_check(self, model: WatchedModel) -> None:
        """Queue a check of the weights, if a write was seen. What the open step wrote is left to its own check."""
        write = model.unscanned_write
        if write is None:
            return
        # Bad weights are reported again at each call. That is of no use while their stop waits for the other ranks.
        if write.kind is WriteKind.REPORTED and self.ranks.holds_a_stop():
            return
        model.note_scan_of_weights()
        undo = self.program.thread().undo
        inventory = model.inventory
        with suppress_internal_errors("check of the weights"), unobserved():
            self.program.registry.refresh_if_stale(inventory)
            left_out = undo.names_written_outside_calls(inventory)
            if inventory in undo.unchecked:
                left_out.update(slot.name for slot in inventory.state if slot.is_running_statistic)
            check = WeightsCheck.seal(self.program, model, scan_groups.whole_model(model, left_out), write)
            self.queue.defer(check, Until.SCANS_FINISH, model)

    # Before a save, and at the end of a watch.

    def settle(self, models: Sequence[WatchedModel]) -> None:
        """Act now on all that has been put off, and check all of the models' state."""
        __tracebackhide__ = True
        thread = self.program.thread()
        if policy.is_user_policy_running():
            return
        self.settle_weights(models)
        is_between_calls = thread.recorder.running is None
        unchecked = [model for model in models if model.inventory in thread.undo.unchecked]
        if unchecked and is_between_calls:
            self.run_check(CallsCheck.seal(self.program, unchecked))
        self.act_alone()
        if is_between_calls:
            for model in models:
                if model.has_been_used:
                    self.run_check(self._seal_check_of_all_state(model))
            self.act_alone()  # on what those last checks have deferred

    def settle_weights(self, models: Sequence[WatchedModel]) -> None:
        """Act now on the last backward, and on each write to the weights that was seen since."""
        __tracebackhide__ = True
        self.run_late_checks_of_ended_threads(models)
        self.run_late_check()
        for model in models:
            write = model.unscanned_write
            if write is not None and write.kind is not WriteKind.REPORTED and model.has_been_used:
                self.queue_weights_check(model)
        self.run_waiting(models)

    def _seal_check_of_all_state(self, model: WatchedModel) -> Check:
        """Queue a scan of all of a model's state and its optimizers', whether or not a write to it was seen."""
        optimizers = self.program.optimizers
        groups = []
        with suppress_internal_errors("check of the weights"), unobserved():
            self.program.registry.refresh_if_stale(model.inventory)
            groups += scan_groups.whole_model(model)
            groups += scan_groups.optimizer_state(model, optimizers.known())
        write = WeightWrite(WriteKind.UNSEEN, model.step)
        with unobserved():
            return AllStateCheck.seal(self.program, model, groups, write, optimizers.unused_load(model))

    def act_alone(self, only_stops: bool = False) -> None:
        """Finish the checks that wait for the other ranks, since no vote will come in time."""
        __tracebackhide__ = True
        for result in self.ranks.take_held(only_stops):
            outcome = None
            if isinstance(result, Outcome):  # it has been acted on, and only its stop is left to raise
                outcome = result
            else:
                with defer_signals(), unobserved():
                    outcome = self._act(Vote(result, [result]))
            self.ranks.finish(result.check)
            if outcome is not None and outcome.action.stops:
                self._stop(outcome)

    # The watched models.

    def add(self, model: WatchedModel) -> None:
        self.files.open(model.history.journal, model.out_dir)
        model.inventory.report_to(model.history.journal.now)
        self.program.add(model)

    def join_ranks(self, model: WatchedModel, wrapper: Layer | None = None, is_call: bool = True) -> None:
        """Join the other ranks, if there are any. Call this often: a model may be watched before the job has ranks."""
        if not self.ranks.exist and distributed.has_peers():
            self.ranks = ManyRanks(self.queue)
            self._publisher.name_ranks()
        self.ranks.join(model, wrapper, is_call)

    def remove(self, model: WatchedModel) -> None:
        self.program.remove(model)
        model.snapshots.drop_all()
        self.ranks.forget(model)
        dropped = self.queue.take_all(Until.SCANS_FINISH, model)
        for thread in self.queue.owners(Until.UPDATE):
            late = self.queue.first(Until.UPDATE, thread)
            if late is not None and not any(other.inventory in self.program.models for other in late.models):
                dropped += self.queue.take_all(Until.UPDATE, thread)
        for check in dropped:
            check.record.scans.discard()
