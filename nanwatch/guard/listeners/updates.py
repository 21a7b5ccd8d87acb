"""Listens to the optimizers. Each update is checked before it runs, and what it has written is checked after."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

from ...capture.record import ScanGroup
from ...core.sites import user_site
from ...framework import optimizers
from ...framework.events import IN_FLEET
from ...framework.observers import current, unobserved
from ...framework.optimizers import Optimizer, OptimizerState
from ...framework.tensors import Tensor
from ...report.notices import suppress_internal_errors
from ...storage.journal import IDLE, UPDATE
from .. import scan_groups
from ..checks.update import UpdateCheck
from ..checks.weights import WeightsCheck
from ..late_stop import LateStops
from ..model import WatchedModel, note_phase
from ..optimizers import WatchedOptimizer
from ..outcome import is_stop
from ..queue import Until
from ..session import Session
from ..update import LEFT_OUT, Update, UpdateResult


class UpdateListener:
    """Runs each update, unless a check forbids it. `after_update` is then given the optimizer's models."""

    def __init__(self, session: Session, after_update: Callable[[Sequence[WatchedModel]], None]) -> None:
        self._session = session
        self._program = session.program
        self._late_stops = LateStops(session)
        self._after_update = after_update

    def on_update(self, optimizer: Optimizer, run: Callable[[], Any], takes_closure: bool) -> Any:
        __tracebackhide__ = True
        if self._program.thread().is_updating:  # `step` and `minimize` call each other
            return run()
        if self._program.is_capturing_graph():
            return run()
        update = self._describe(optimizer, run, takes_closure)
        models = update.watched.models
        result = self._check_and_run(update)
        if result.was_made:
            self._note_update(update)
            self._defer_checks_of_written(update, result.checks)
            self._program.thread().recorder.end_update()
        for model in models:
            model.count_update()
        note_phase(models, IDLE)
        for model in models:
            if model.is_named(optimizer):  # naming it asks for a bad update to be raised here, and not at the next call
                self._session.run_finished(model)
        self._after_update(models)
        return result.returned

    def _describe(self, optimizer: Optimizer, run: Callable[[], Any], takes_closure: bool) -> Update:
        is_in_fleet = current.observer is IN_FLEET
        site = user_site()
        parameters: list[Tensor] = []
        with suppress_internal_errors("check of an update"), unobserved():
            parameters = optimizers.parameters_of(optimizer)
            due = self._session.ranks.due(list(self._program.models.values()))
            watched = self._program.optimizers.match(optimizer, parameters, due, is_in_fleet)
            if watched.unused_load is not None:
                for model in watched.models:
                    self._session.snapshot_keeper.before_first_update(model, optimizer)
            if any(model.options.may_roll_back for model in watched.models):
                run = functools.partial(_run_at_present_rate, run, optimizer, watched)
            return Update(optimizer, watched, parameters, run, takes_closure, site)
        # This is reached only after an internal error. The update then runs with no check of its own.
        return Update(optimizer, WatchedOptimizer(), parameters, run, takes_closure, site)

    def _check_and_run(self, update: Update) -> UpdateResult:
        __tracebackhide__ = True
        session = self._session
        models = update.watched.models
        session.run_late_checks_of_ended_threads(models)
        if not self._late_stops.may_queue_behind_backward(update):
            session.run_late_check()
        if not models:
            return self._run_unless_left_out(update)
        for model in models:
            write = model.unscanned_write
            if write is not None and write.is_by_the_program:  # a check of its own knows the line
                session.queue_weights_check(model)
        check = self._seal_check(update)
        try:
            if self._late_stops.try_to_queue_undo(check, update):
                return self._late_stops.update_then_check(check, update)
            session.run_late_check()  # if it is still waiting; one wait then serves both checks
            outcome = session.run_in_order(check)
        finally:
            check.record.scans.discard()
        if is_stop(outcome):  # it is not raised until the other ranks have heard of it
            return LEFT_OUT
        return self._run_unless_left_out(update)

    def _seal_check(self, update: Update) -> UpdateCheck:
        """Queue the scans of all that the update is about to read."""
        watched = update.watched
        groups: list[ScanGroup] = []
        # These are two blocks so that one list is still scanned if making the other fails.
        with suppress_internal_errors("check of an update"), unobserved():
            groups += scan_groups.read_by_update(watched, update.optimizer)
        with suppress_internal_errors("check of an update"), unobserved():
            groups += self._gradients_read_by(update)
        sync = self._session.ranks.sync_for_update(watched.models, update.optimizer)
        if sync.has_scaler:
            for model in watched.models:
                model.history.note_scaler()
        with unobserved():
            return UpdateCheck.seal(
                self._program, watched.models, groups, update.parameters, sync, update.optimizer, watched.unused_load
            )

    def _gradients_read_by(self, update: Update) -> list[ScanGroup]:
        """List the gradients. An update that takes a closure reads none of those that exist now."""
        if update.takes_closure:
            return []
        self._program.gradients.clear_stale(update.parameters)
        models = [model for model in update.watched.models if not model.is_update_cancelled]
        return [scan_groups.gradients_for_update(update.watched, model) for model in models]

    def _run_unless_left_out(self, update: Update) -> UpdateResult:
        __tracebackhide__ = True
        models = update.watched.models
        has_no_gradients = self._program.gradients.leaves_nothing_for(update.parameters)
        is_cancelled = any(model.is_update_cancelled for model in models)
        if (has_no_gradients or is_cancelled) and not update.takes_closure:
            return LEFT_OUT
        note_phase(models, UPDATE)
        thread = self._program.thread()
        thread.begin_update()
        try:
            if update.takes_closure:  # it runs whole steps, which must be watched
                returned = update.run()
            else:
                with unobserved():
                    returned = update.run()
        finally:
            thread.end_update()
        return UpdateResult(True, returned, update.seal_checks_of_written(self._program))

    def _note_update(self, update: Update) -> None:
        program = self._program
        models = update.watched.models
        program.count_update()
        program.thread().undo.after_update(model.inventory for model in models)
        update.watched.note_update()
        for model in models:
            model.note_update_by(update.optimizer)
            with suppress_internal_errors("journal"):
                model.history.note_learning_rate(program.optimizers.rate_of(model))
        if not models:  # a rescue checkpoint holds the weights of this optimizer too
            for model in program.models_free_here():
                model.note_other_optimizer(update.optimizer)

    def _defer_checks_of_written(self, update: Update, checks: Sequence[WeightsCheck]) -> None:
        for check in checks:
            (model,) = check.models
            if model in update.watched.sharded_models:  # its weights are whole again only by the next call
                model.note_write(check.write)
            self._session.queue.defer(check, Until.SCANS_FINISH, model)

    def on_new_state(self, optimizer: Optimizer, new: OptimizerState) -> None:
        self._session.snapshot_keeper.on_new_state(optimizer, new)

    def on_scale(self, scaler: Any, loss: Tensor, scaled: Tensor) -> None:
        with suppress_internal_errors("recorder"):
            recorder = self._program.thread().recorder
            if optimizers.scale_of(scaler) is not None:
                recorder.record_scaling(scaler, loss, scaled)

    def before_read(self) -> None:
        """Run a late check before the program reads a value.

        The program then waits for the device anyway, and its own test for NaN must not come first.
        """
        __tracebackhide__ = True
        late = self._session.late_check()
        if late is not None and late.models[0].stops_at_first_read:
            self._session.run_late_check()

    def before_gradient_read(self) -> None:
        """Run a late check if the program may be about to update the weights by hand.

        Under a skip, the new weights would be computed from the bad gradients before the write could be seen.
        """
        __tracebackhide__ = True
        late = self._session.late_check()
        if late is not None and any(model.options.may_skip or not model.has_optimizer for model in late.models):
            self._session.run_late_check()


def _run_at_present_rate(run: Callable[[], Any], optimizer: Optimizer, watched: WatchedOptimizer) -> Any:
    """Run an update at the rate that the rollbacks so far have left."""
    __tracebackhide__ = True
    if watched.rate_factor == 1:
        return run()
    with optimizers.scaled_rate(optimizer, watched.rate_factor):
        return run()
