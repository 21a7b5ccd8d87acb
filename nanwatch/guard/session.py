"""The one object per process that decides and acts. It exists while any model is watched."""

from __future__ import annotations

import functools
import threading
import weakref
from typing import Any, Callable, Iterable, Sequence

from ..capture.inventory import Inventory, bound_tensors
from ..capture.record import ScanGroup, Scans, TensorRole, Trigger
from ..capture.recorder import Recorder
from ..capture.registry import Registry
from ..capture.tape import Entry
from ..core.interruptions import defer_signals
from ..diagnose.intent import meant_infinities
from ..diagnose.swallowed import swallowed_nans
from ..diagnose.weight_writes import WeightWrite, WriteKind
from ..errors import NonFiniteError
from ..framework import gpu
from ..framework.observers import Observer, current, observing, unobserved
from ..messages import say
from ..replay.tracer import Tracer
from ..replay.values import Keep
from ..report.notices import suppress_internal_errors, warn
from ..storage.journal import DIAGNOSIS, IDLE
from ..watch import Counter
from . import fixed_points, publish
from .checks import backward
from .checks.check import Check
from .exit.files import Files
from .gradients import Gradients
from .harm import find_harm
from .inquiry import inquire
from .model import WatchedModel, set_pass
from .optimizers import Optimizers
from .policy import Action, Circumstances, decide
from .ranks.many import Ranks
from .ranks.vote import Vote
from .review import harm_in
from .undo.log import UndoLog, Undone
from .undo.unwatched import UnwatchedLog

_MAX_PENDING = 8
_IN_POLICY = Observer(is_watching=True)  # the user's callable may save a checkpoint, and that is still guarded


class ThreadState:
    """One thread's open step."""

    def __init__(self, registry: Registry, on_backward: Callable[..., Any]) -> None:
        self.undo, self.unwatched = UndoLog(), UnwatchedLog()
        self.recorder = Recorder(registry, self.undo.add, on_backward)
        self.late: Check | None = None  # a backward that has yet to be judged
        self.is_alive = threading.current_thread().is_alive
        self.is_updating = False
        self.weights_have_moved = False  # in the update that is now running
        self.survived: weakref.WeakKeyDictionary[Entry, Check] = weakref.WeakKeyDictionary()  # by the stand-in call

    def take_survived(self, entries: Sequence[Entry]) -> Check | None:
        cases = [self.survived.pop(entry) for entry in entries if entry in self.survived] if self.survived else []
        return cases[0] if cases else None


class _Local(threading.local):
    """Ops are taped only in threads that attach, call a model or run backward, which leaves data loaders alone."""

    thread: ThreadState | None = None


class Session:
    """Holds the watched models and the run's files, and takes every moment through `judge`."""

    def __init__(self, on_backward: Callable[..., Any]) -> None:
        self.registry, self.files, self.peers, self.gradients = Registry(), Files(), Ranks(), Gradients()
        self.provenance = self.registry.provenance
        self.models: dict[Inventory, WatchedModel] = {}
        self.steps = Counter()  # of backward calls, which all watches share
        self.updates = 0
        self.optimizers = Optimizers(self)
        self.threads: weakref.WeakSet[ThreadState] = weakref.WeakSet()
        self._traced: list[WatchedModel] = []
        self._has_met_capture = False
        self.thread_error: BaseException | None = None  # that ended the training thread, if no step has come since
        self.local = _Local()
        self._on_backward = on_backward

    def judge(self, case: Check) -> None:
        """Find harm, let the ranks vote, diagnose, decide, undo and publish. With no harm, move the undo point."""
        __tracebackhide__ = True
        try:
            with unobserved():
                ballot = self._vote(case)
            if ballot is None:
                return
            with defer_signals(), unobserved():  # a handler that saves must find the step undone
                must_stop = self._act(case, ballot)
        finally:
            self._let_go(case)
        if must_stop:
            publish.stop(case, self.peers.exist)

    def _vote(self, case: Check) -> Vote | None:
        """Find harm on this rank and the others. With none to act on now, accept the case and return None."""
        case.harms = harm_in(case, self.updates)
        if case.survived is not None:
            case.harms, case.diagnosis = case.survived.harms, case.survived.diagnosis
        if case.harms or case.is_meeting or case.waits_for_vote:
            ballot = self.peers.ballot_for(case)
            if ballot.has_cases:
                return ballot
        self._accept(case)
        return None

    def _act(self, case: Check, ballot: Vote) -> bool:
        """Diagnose, decide, undo and publish. Returns whether the run must stop now."""
        __tracebackhide__ = True
        found = ballot.search(self._diagnose)
        if not ballot.elect(found):
            self._accept(case)
            return False
        if found is not None and ballot.is_origin and found.action is None:
            found.is_by_hand = case.is_by_hand
            self._decide(found, ballot)
        is_settled = ballot.share(found, case)
        if is_settled and case.action is not Action.RAISE:
            self._accept(case)
        else:
            self._undo(case, ballot)
        if not (is_settled and ballot.is_origin):
            publish.announce(case, self.files, self.peers.exist)
        case.is_settled = True
        is_put_off = not case.is_meeting and self.peers.tells_later(case)
        return case.action is Action.RAISE and not is_put_off

    def _let_go(self, case: Check) -> None:
        """Release the work of a step that has been judged, unless it is still needed."""
        if case.is_meeting:
            self.peers.end_meeting()
        if case.trigger is not Trigger.BACKWARD:
            return
        is_needed = case.is_held or case.is_kept
        spent = case.spent if case.is_spent and not is_needed else ()
        trace = None if case.is_kept and case.harms else case.record.trace
        self.thread().recorder.release_step(spent, trace)

    def _diagnose(self, case: Check) -> bool:
        if case.diagnosis is None:
            set_pass(case.models, DIAGNOSIS)
            try:
                self.inquire(case)
            except BaseException:  # Ctrl-C: the step still must not stand
                case.action = Action.RAISE
                self._put_back(case)
                raise
            finally:
                set_pass(case.models, IDLE)
        return case.diagnosis is not None

    def inquire(self, case: Check) -> bool:
        """Whether its harm is a fault, which it then has the diagnosis of."""
        case.set_diagnosis(inquire(case, self.registry, self.thread().undo))
        return case.diagnosis is not None

    def _decide(self, case: Check, ballot: Vote) -> None:
        publish.file_fault(case, self.files, self.peers.exist)
        harmed = [case.model_of(harm.inventory) for harm in case.harms if harm.inventory in self.models]
        asked = [model for model in dict.fromkeys([case.owner, *harmed]) if not model.allowances.is_ruined]
        try:
            with observing(_IN_POLICY):
                requests = {model: Action(model.options.action_for(case.fault)) for model in asked or [case.owner]}
        except BaseException as error:
            if not (ballot.is_shared and isinstance(error, Exception)):
                case.action = Action.RAISE
                self._put_back(case)
                raise
            requests = {case.owner: Action.RAISE}  # the other ranks are waiting for an answer
            case.fault.notes.append(say("note.policy_raised", error=repr(error)))
        strictest = max(requests, key=lambda model: list(Action).index(requests[model]))
        circumstances = Circumstances(
            case.trigger,
            case.fault.phase in ("parameter", "optimizer"),
            self.thread().weights_have_moved,
            strictest.skips_in_a_row,
            strictest.options.max_skips,
            case.is_by_hand,
        )
        case.action, note = decide(requests.values(), circumstances)
        case.deciders = [strictest]
        case.fault.notes += [note] if note else []

    def _undo(self, case: Check, ballot: Vote) -> None:
        undone = Undone()
        if case.action is Action.WARN:
            self._let_through(case)
        else:
            undone = self._put_back(case, ballot)
        if case.action is Action.SKIP and undone.harmed and not ballot.is_shared:
            case.action = Action.RAISE
        if publish.is_a_skip(case):
            for model in case.models:
                model.skips_in_a_row += 1
                model.is_update_cancelled = case.is_meeting and case.trigger is Trigger.UPDATE
        case.fault.state = publish.describe_state(case, undone, self.thread().weights_have_moved)

    def _put_back(self, case: Check, ballot: Vote | None = None) -> Undone:
        """The gradients first: should the rest fail, they still cannot reach the weights."""
        thread = self.thread()
        if case.action is Action.RAISE:
            self.gradients.leave_for_inspection(case.parameters)
        elif case.trigger is Trigger.UPDATE:
            self.gradients.drop_all(case.parameters)
        elif case.trigger is Trigger.BACKWARD:
            has_earlier = self.gradients.has_earlier(case.parameters)
            self.gradients.drop_last(case.parameters, keep_buffers=self.peers.exist and not case.is_meeting)
            if (
                ballot is not None
                and ballot.is_shared
                and self.peers.average(case.models, case.parameters, has_earlier)
            ):
                self.gradients.keep_last(case.parameters)
        if case.trigger is Trigger.SAVE:
            return Undone()
        entries = thread.recorder.calls if case.trigger is Trigger.WEIGHTS else case.own_entries()
        total = Undone()
        for model in case.models:
            still_harmed = list if case.trigger is Trigger.WEIGHTS else functools.partial(_harmed_state, model, case)
            if self._undo_in_other_thread(model, still_harmed):
                undone = Undone(harmed=still_harmed(), keeps_earlier_calls=True)
                case.spans_threads = False
            else:
                undone = thread.undo.undo(model.inventory, entries, still_harmed, case.trigger is Trigger.UPDATE)
            total = total.with_also(undone)
            if case.action is Action.RAISE:
                model.allowances.stopped_for.update(
                    undone.harmed, (harm.name for harm in case.harms if harm.is_in_state)
                )
            if case.action is Action.RAISE or publish.is_a_skip(case):
                thread.undo.move_point(model.inventory, keep_update=True)
            if case.trigger is Trigger.WEIGHTS:
                model.note_change(WeightWrite(WriteKind.REPORTED, model.step))  # to be said again, if the run goes on
        total = total.with_also(thread.unwatched.undo(entries, case.trigger is Trigger.UPDATE))
        if case.action is Action.RAISE:
            thread.recorder.calls = []
        self.registry.index_tensors()
        self.renew_trace(thread.recorder)
        return total

    def _undo_in_other_thread(self, model: WatchedModel, still_harmed: Callable[[], Sequence[str]]) -> bool:
        """Undo a call in another thread that has made the state non-finite. Returns whether there was one."""
        other = model.training_thread
        if other is None:
            return False
        is_last_writer = other.undo.last_copy_time(model.inventory) > self.thread().undo.last_copy_time(model.inventory)
        if not (is_last_writer and still_harmed()):
            return False
        other.undo.undo(model.inventory, [], still_harmed, whole_update=False)
        return True

    def _let_through(self, case: Check) -> None:
        for model in case.models if case.is_meeting else ():  # the gradients of another rank reach this one too
            model.allowances.expects_bad_update = True
        for harm in case.harms:
            allowances = case.model_of(harm.inventory).allowances
            if harm.role is TensorRole.GRADIENT:
                allowances.expects_bad_update = True
            elif harm.role not in (TensorRole.LOSS, TensorRole.OUTPUT):
                allowances.reported[harm.name] = harm
        self._move_undo_point(case)

    def _accept(self, case: Check) -> None:
        """No rank has harm to act on now."""
        if case.is_held:
            self.gradients.keep_last(case.parameters)
            self._let_step_stand(case)
            return
        self._move_undo_point(case)
        if case.is_meeting or (case.trigger in (Trigger.BACKWARD, Trigger.GRAD) and not case.waits_for_vote):
            for model in case.models:
                model.skips_in_a_row = 0
        if case.trigger is Trigger.BACKWARD:
            for model in case.trained:
                model.allowances.expects_bad_update = False
        if case.trigger in (Trigger.BACKWARD, Trigger.EVALUATION):
            with suppress_internal_errors("search for swallowed NaN"):
                self._learn(case)

    def _move_undo_point(self, case: Check) -> None:
        if case.trigger is Trigger.BACKWARD:
            self.gradients.keep_last(case.parameters)
        if case.trigger in (Trigger.BACKWARD, Trigger.GRAD):
            self._let_step_stand(case)
        elif case.trigger in (Trigger.EVALUATION, Trigger.CALLS):
            self.thread().undo.drop_checked([model.inventory for model in case.models])

    def _let_step_stand(self, case: Check) -> None:
        """Until the update, which may yet be skipped with all of its steps."""
        thread = self.thread()
        for model in case.models:
            thread.undo.after_clean_step(model.inventory, case.spent, case.sealed_at)
        if thread.recorder.unwatched.have_state:
            thread.unwatched.after_step(case.own_entries())

    def _learn(self, case: Check) -> None:
        """A NaN that a layer gave out and that did no harm was either masked on purpose or swallowed by accident."""
        trace, is_training = case.record.trace, case.trigger is Trigger.BACKWARD
        if trace is not None and not is_training:
            case.models[0].allowances.learn_infinities(meant_infinities(trace))
        for entry in case.spent if is_training else case.record.calls[-1:]:
            if entry.readings is None or not entry.readings.readings.bad:
                continue
            model = case.model_of(entry.snapshots[0].inventory)
            if model.allowances.reported:
                continue
            model.allowances.learn_from_healthy(entry, is_training, trace is not None)
            if model.allowances.traces_due and model not in self._traced:
                self._traced.append(model)
            for place, message in swallowed_nans(trace, case.step).items() if trace else ():
                if place not in model.places:
                    model.places.add(place)
                    warn(message)

    def judge_late(self) -> None:
        """Judge the last backward now, if that was put off."""
        __tracebackhide__ = True
        thread = self.local.thread
        if thread is not None and thread.late is not None:
            case, thread.late = thread.late, None
            self.judge_after_weights(case)

    def judge_after_weights(self, case: Check) -> None:
        """Bad weights explain all that follows, so their scans come first."""
        __tracebackhide__ = True
        if case.is_meeting:
            with unobserved():
                self.peers.poll_on_device(case, [each for model in self.models.values() for each in model.pending])
        try:
            self.judge_pending(self.models.values() if case.is_meeting else case.models, wait=True)
        except NonFiniteError:
            with unobserved():
                case.harms, case.action = harm_in(case, self.updates), Action.RAISE
                self._put_back(case)
            self._let_go(case)
            raise
        self.judge(case)

    def judge_pending(self, models: Iterable[WatchedModel], wait: bool) -> None:
        """Judge the steps that were sealed earlier; without `wait`, only those whose scans have finished."""
        __tracebackhide__ = True
        for model in models:
            pending = model.pending
            while pending and (wait or len(pending) > _MAX_PENDING or pending[0].record.scans.is_ready()):
                self.judge(pending.popleft())

    def scan_weights(self, model: WatchedModel) -> None:
        """Queue a scan of the weights, if they have changed. What the open step wrote is left to its own check."""
        change = model.change
        if change is None or (change.kind is WriteKind.REPORTED and self.peers.holds_a_stop()):
            return
        model.change = None
        thread, inventory = self.thread(), model.inventory
        with suppress_internal_errors("check of the weights"), unobserved():
            self.registry.refresh_if_stale(inventory)
            written = thread.undo.written_outside_calls(inventory)
            if inventory in thread.undo.unchecked:
                written.update(slot.name for slot in inventory.state if slot.is_running_statistic)
            groups = fixed_points.whole_model(model, left_out=written)
            model.pending.append(backward.after_change(thread.recorder, model, groups, change))

    def settle(self, models: Sequence[WatchedModel]) -> None:
        """Act now on all that has been put off: before a save, and at the end of a watch."""
        __tracebackhide__ = True
        thread = self.thread()
        if current.observer is _IN_POLICY:
            return
        self.settle_weights(models)
        unchecked = [model for model in models if model.inventory in thread.undo.unchecked]
        if unchecked and thread.recorder.running is None:
            self.judge(backward.without_backward(thread.recorder, unchecked))
        self.act_on_held()
        if thread.recorder.running is None:
            for model in models:
                self._take_last_look(model)
            self.act_on_held()

    def _take_last_look(self, model: WatchedModel) -> None:
        """Scan all of a model's state and its optimizers', whether or not a write to it was seen."""
        __tracebackhide__ = True
        if not model.has_been_used:
            return
        groups = []
        with suppress_internal_errors("check of the weights"), unobserved():
            self.registry.refresh_if_stale(model.inventory)
            groups += fixed_points.whole_model(model)
            groups += fixed_points.optimizer_state(model, self.optimizers.known())
        with unobserved():
            case = backward.after_change(
                self.thread().recorder, model, groups, WeightWrite(WriteKind.UNSEEN, model.step)
            )
        case.is_last_look = True
        case.optimizer_load = self.optimizers.unused_load(model)
        self.judge(case)

    def take_over_late(self, models: Sequence[WatchedModel]) -> None:
        """Judge a backward that a thread put off before it ended."""
        __tracebackhide__ = True
        for model in models:
            other = model.training_thread
            if other is None or other.late is None or other.is_alive():
                continue
            late = other.late
            other.late = None
            self.judge_after_weights(late)

    def settle_weights(self, models: Sequence[WatchedModel]) -> None:
        __tracebackhide__ = True
        self.take_over_late(models)
        self.judge_late()
        for model in models:
            if model.change and model.change.kind is not WriteKind.REPORTED and model.has_been_used:
                self.scan_weights(model)
        self.judge_pending(models, wait=True)

    def act_on_held(self, only_stops: bool = False) -> None:
        """The ranks will not meet in time, so this one acts alone."""
        __tracebackhide__ = True
        for case in self.peers.take_held(only_stops):
            with defer_signals(), unobserved():
                if not case.is_settled and self._diagnose(case):
                    self._decide(case, Vote([case]))
                    self._undo(case, Vote([case]))
                    publish.announce(case, self.files, True)
            self._let_go(case)
            if case.action is Action.RAISE:
                publish.stop(case, True)

    def note_end_of_training(self, error: BaseException) -> None:
        """Remember the exception that has ended the training thread. The main thread may still end normally."""
        self.thread_error = error

    def count_step(self) -> None:
        self.steps.count += 1
        self.thread_error = None

    def is_capturing(self) -> bool:
        """While a CUDA graph is captured, nothing may be launched or waited for."""
        if not gpu.is_capturing():
            return False
        if not self._has_met_capture:
            self._has_met_capture = True
            warn(say("graph_capture"))
        return True

    def thread(self) -> ThreadState:
        thread = self.local.thread
        if thread is None:
            thread = self.local.thread = ThreadState(self.registry, self._on_backward)
            self.threads.add(thread)
            self.renew_trace(thread.recorder)
        return thread

    def renew_trace(self, recorder: Recorder) -> None:
        """Every op is traced at level "op", and in a few steps after a layer has given out a harmless NaN."""
        if recorder.running is not None:
            return
        if recorder.trace is not None:
            recorder.trace.close()
            recorder.trace = None
        if not self._traced:
            return
        attached = [model for model in self._traced if not model.is_detached]
        self._traced = [model for model in attached if model.options.level == "op" or model.allowances.traces_due]
        for model in self._traced:
            model.allowances.traces_due = max(0, model.allowances.traces_due - 1)
        if self._traced:
            keeps = any(model.options.level == "op" for model in self._traced)
            self.begin_trace(recorder, Keep.FORWARD if keeps else Keep.NON_FINITE)

    def begin_trace(self, recorder: Recorder, keep: Keep) -> Tracer:
        """Have every op traced as it runs, until the trace is renewed."""
        recorder.trace = Tracer(self.registry.layers, is_live=True, keep=keep)
        return recorder.trace

    def models_of(self, inventories: Iterable[Inventory]) -> list[WatchedModel]:
        found = {}
        for inventory in inventories:
            if inventory in self.models:
                found[inventory] = self.models[inventory]
        return list(found.values())

    def add(self, model: WatchedModel) -> None:
        self.files.open(model.history.journal, model.out_dir)
        model.inventory.now = model.history.journal.now
        model.watch.count_with(self.steps)
        self.models = {**self.models, model.inventory: model}
        self.registry.add(model.inventory)
        if model.options.may_skip:
            self.gradients.prepare_for_skips()
        recorder = self.thread().recorder
        if model.options.level == "op":
            self._traced.append(model)
            if recorder.trace is None:
                self.renew_trace(recorder)

    def remove(self, model: WatchedModel) -> None:
        self.models = {inventory: each for inventory, each in self.models.items() if each is not model}
        self._traced = [each for each in self._traced if each is not model]
        self.registry.remove(model.inventory)
        self.peers.forget(model)
        for thread in list(self.threads):
            thread.undo.forget(model.inventory)
            if thread.late is not None and thread.late.models == [model]:
                thread.late.record.scans.discard()
                thread.late = None
        while model.pending:
            model.pending.pop().record.scans.discard()


def _harmed_state(model: WatchedModel, case: Check) -> list[str]:
    """The names of the statistics and buffers that are non-finite now, and of weights that the step has written to."""
    written = [harm.slot for harm in case.harms if harm.role is TensorRole.STATE and harm.inventory is model.inventory]
    slots, found = bound_tensors([*model.inventory.state, *(slot for slot in written if slot and not slot.is_state)])
    scans = Scans([ScanGroup(TensorRole.STATE, found, model.inventory, slots)])
    harms = find_harm(scans.groups, scans.read())
    older = {
        harm.name for harm in case.harms if harm.role is TensorRole.STATE and harm.mask is None
    }  # no undo reaches these
    return [harm.name for harm in harms if not model.allowances.covers_state(harm, is_start=harm.name not in older)]
