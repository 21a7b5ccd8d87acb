"""What nanwatch does when weights are updated, written, loaded or saved, and when a loss is scaled."""

from __future__ import annotations

import threading
from typing import Any, Callable, Mapping, Sequence

from ...capture.inventory import TensorSlot
from ...capture.provenance import Way
from ...capture.record import ScanGroup
from ...capture.tape import Scaling
from ...core.sites import Site, user_site
from ...diagnose.weight_writes import WeightWrite, WriteKind
from ...errors import brief
from ...framework import optimizers, tensors
from ...framework.collectives import Collective
from ...framework.events import IN_SAVE
from ...framework.layers import Layer, buffers_of
from ...framework.observers import current, observing, unobserved
from ...framework.optimizers import Optimizer
from ...framework.tensors import Tensor
from ...report.notices import suppress_internal_errors
from ...storage.journal import IDLE, UPDATE
from .. import fixed_points, saved_state
from ..checks import backward
from ..checks.check import Check
from ..late_stop import LateStops
from ..model import WatchedModel, set_pass
from ..optimizers import Update, WatchedOptimizer
from ..policy import Action
from ..session import Session, ThreadState
from ..weights import update_by
from .saves import SaveGuard


class Updates:
    """Listens to Paddle's events on behalf of a session."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._late_stops = LateStops(session)
        self._save_guard = SaveGuard(session)
        self.on_unwatched_save: Callable[[Any, Layer | None], None] = lambda content, layer: None
        self.on_unwatched_load: Callable[[Layer], None] = lambda layer: None
        self.on_detached: Callable[[WatchedModel], None] = lambda model: None

    def on_update(self, optimizer: Optimizer, run: Callable[[], Any], takes_closure: bool) -> Any:
        __tracebackhide__ = True
        session, thread = self._session, self._session.thread()
        if thread.is_updating or session.is_capturing():  # `step` and `minimize` call each other
            return run()
        observer = current.observer
        watched = WatchedOptimizer()
        parameters: list[Tensor] = []
        with suppress_internal_errors("check of an update"), unobserved():
            parameters = optimizers.parameters_of(optimizer)
            watched = session.optimizers.find(optimizer, parameters, observer)
        models = watched.models
        site = user_site()
        is_done, result = self._check_and_run(Update(optimizer, watched, parameters, run, takes_closure))
        if is_done:
            session.updates += 1
            self._after_update(thread, watched, optimizer, site)
            if not models:
                for model in session.models.values():
                    model.note_other_updater(optimizer)
            thread.recorder.end_update()
        for model in models:
            model.updates += model.has_new_gradients
            model.has_new_gradients = False
        set_pass(models, IDLE)
        for model in models:
            if model.pending and optimizer in model.optimizers:
                session.judge_pending([model], wait=False)
        self.remove_detached(models)
        return result

    def _check_and_run(self, update: Update) -> tuple[bool, Any]:
        """Run the update unless a check forbids it. Returns whether it was made, and its result."""
        __tracebackhide__ = True
        session = self._session
        thread = session.thread()
        models = update.watched.models
        session.take_over_late(models)
        if not self._late_stops.may_go_first(update):
            session.judge_late()
        if not models:
            return self._run_unless_left_out(update)
        for model in models:
            if model.change is not None and model.change.is_by_the_program:  # its own scan knows the line
                session.scan_weights(model)
        check = self._seal_check(update)
        try:
            late = thread.late
            backup = None
            if late is not None:
                with suppress_internal_errors("check of an update"), unobserved():
                    backup = self._late_stops.back_up(late, check, update)
            if late is not None and backup is not None:
                set_pass(models, UPDATE)
                return self._late_stops.update_then_judge(late, check, backup, update)
            session.judge_late()
            session.judge_after_weights(check)
        finally:
            check.record.scans.discard()
        if check.action is Action.RAISE:  # the stop waits for the other ranks
            return False, None
        return self._run_unless_left_out(update)

    def _seal_check(self, update: Update) -> Check:
        """Queue the scans of all that the update is about to read."""
        session = self._session
        optimizer = update.optimizer
        models = update.watched.models
        is_meeting = bool(session.peers.due(models))
        groups: list[ScanGroup] = []
        with suppress_internal_errors("check of an update"), unobserved():
            groups += fixed_points.read_by_update(update.watched, optimizer)
        with suppress_internal_errors("check of an update"), unobserved():
            if not (update.takes_closure or optimizers.scaler_found_overflow(optimizer)):
                session.gradients.clear_stale()
                for model in models:
                    if not model.is_update_cancelled:
                        groups.append(fixed_points.gradients_for_update(update.watched, model))
        with unobserved():
            check = backward.before_update(session.thread().recorder, models, groups, update.parameters, is_meeting)
        check.optimizer_load = update.watched.load
        check.has_scaler = is_meeting and optimizers.has_scaler(optimizer)
        for model in models:
            model.history.has_scaler |= check.has_scaler
        return check

    def _run_unless_left_out(self, update: Update) -> tuple[bool, Any]:
        __tracebackhide__ = True
        thread = self._session.thread()
        models = update.watched.models
        has_no_gradients = self._session.gradients.leaves_nothing_for(update.parameters)
        is_left_out = has_no_gradients or any(model.is_update_cancelled for model in models)
        if is_left_out and not update.takes_closure:
            return False, None
        set_pass(models, UPDATE)
        thread.is_updating = True
        try:
            if update.takes_closure:  # it runs whole steps in here
                return True, update.run()
            with unobserved():
                return True, update.run()
        finally:
            thread.is_updating = thread.weights_have_moved = False

    def _after_update(
        self, thread: ThreadState, watched: WatchedOptimizer, optimizer: Optimizer, site: Site | None
    ) -> None:
        """Queue the scans of all that the update has written."""
        watched.load = None
        thread.unwatched.after_update()
        for model in watched.models:
            model.has_had_optimizer = True
            model.updaters[optimizer] = None
            if model.change is not None and model.change.kind is WriteKind.UPDATED:
                model.change = None
            thread.undo.after_update(model.inventory)
        with suppress_internal_errors("check of the weights"), unobserved():
            groups = fixed_points.written_by_update(watched, optimizer)
            for model in watched.models:
                change = update_by(optimizer, model.last_step, site)
                model.history.note_learning_rate(change.learning_rate)
                if model in watched.in_slices:  # its weights are whole again only by the next call
                    model.note_change(change)
                own = [group for group in groups if group.inventory is model.inventory]
                model.pending.append(backward.after_change(thread.recorder, model, own, change))

    def remove_detached(self, models: Sequence[WatchedModel]) -> None:
        for model in models:
            if model.is_detached and self._session.peers.may_leave(model):
                self.on_detached(model)

    def before_write(self, tensor: Tensor | None) -> None:
        """An in-place op or a collective, outside any layer call."""
        __tracebackhide__ = True
        session = self._session
        slots = []
        with suppress_internal_errors("check of the weights"):
            slots = session.registry.slots_sharing(tensor)
        if not session.steps.count and not slots and session.provenance.of(tensor) is not None:
            session.provenance.note(tensor, Way.SET)
        for slot in slots:
            self._before_write_to(slot)

    def _before_write_to(self, slot: TensorSlot) -> None:
        __tracebackhide__ = True
        session = self._session
        tensor = slot.fetch()
        if not session.steps.count:
            session.provenance.note(tensor, Way.SET)
        if slot.is_buffer or (slot.is_state and tensor.stop_gradient):
            return  # the recorder copies it, and the step's own check covers it
        model = session.models[slot.layer.inventory]
        thread = session.thread()
        session.judge_late()
        if model.has_new_gradients and not tensor.stop_gradient:
            if not model.has_had_optimizer:
                self.meet_early(model, is_by_hand=True)
            model.note_change(WeightWrite(WriteKind.UPDATED, model.last_step, user_site()))
            thread.undo.move_point(model.inventory)
        else:
            model.note_change(WeightWrite(WriteKind.WRITTEN, model.step, user_site()))
            if not tensor.stop_gradient:
                model.note_other_weights()
        thread.weights_have_moved = thread.is_updating

    def meet_early(self, model: WatchedModel, is_by_hand: bool = False) -> None:
        """Every rank is at a point that comes once for each update, and cannot wait for the optimizer."""
        __tracebackhide__ = True
        self._session.judge_late()
        if self._session.peers.due([model]):
            case = backward.before_update(self._session.thread().recorder, [model], [], [], is_meeting=True)
            case.is_by_hand = is_by_hand
            self._session.judge_after_weights(case)

    def on_collective(self, spec: Collective, args: tuple) -> None:
        __tracebackhide__ = True
        for tensor in spec.written(args):
            self.before_write(tensor)

    def on_rebind(self, layer: Layer, name: str, tensor: Tensor) -> None:
        with suppress_internal_errors("recorder"):
            slot = self._session.registry.rebind(buffers_of(layer)[name], tensor)
            if slot is not None:
                self._session.thread().recorder.record_rebinding(slot, tensor)

    def on_scale(self, scaler: Any, loss: Tensor, scaled: Tensor) -> None:
        with suppress_internal_errors("recorder"):
            recorder = self._session.thread().recorder
            link = recorder.tape.taped_tensor_of(scaled)
            entry = recorder.running if link is None else link.entry
            if entry is not None and optimizers.scale_of(scaler) is not None:
                entry.scaling = Scaling(scaler, tensors.detach(loss), recorder.tape.source_of(loss))

    def on_load(self, layer: Layer, given: Any) -> None:
        session = self._session
        with suppress_internal_errors("check of the weights"):
            self.on_unwatched_load(layer)
            if isinstance(given, Mapping):
                with unobserved():
                    session.provenance.note_load(dict(layer.named_parameters(), **dict(layer.named_buffers())), given)
            infos = filter(None, map(session.registry.find, layer.sublayers(include_self=True)))
            self._note_load(session.models_of(info.inventory for info in infos))

    def on_load_in_place(self, content: Any, path: Any) -> None:
        """Note that the tensors in `content` have been filled from a distributed checkpoint."""
        session = self._session
        with suppress_internal_errors("check of the weights"), unobserved():
            inventories = []
            has_moments = False
            for _, value in saved_state.entries_in(content):
                slots = session.registry.slots_sharing(value) if isinstance(value, Tensor) else []
                has_moments = has_moments or not slots
                for slot in slots:
                    session.provenance.note(slot.fetch(), Way.LOADED, saved_state.path_of(path))
                    inventories.append(slot.layer.inventory)
            self._note_load(session.models_of(inventories))
            if has_moments:
                for optimizer in session.optimizers.known():
                    self.on_optimizer_load(optimizer, content)

    def _note_load(self, models: Sequence[WatchedModel]) -> None:
        thread = self._session.thread()
        for model in models:
            model.note_change(WeightWrite(WriteKind.LOADED, model.step, user_site()))
            model.note_other_weights()
            thread.undo.move_point(model.inventory)
            thread.recorder.end_step()
            self._session.renew_trace(thread.recorder)

    def on_file_read(self, path: Any, content: Any) -> None:
        with suppress_internal_errors("check of the weights"):
            self._session.provenance.note_file(path, [value for _, value in saved_state.entries_in(content)])

    def on_new_tensor(self, tensor: Tensor) -> None:
        """A layer is given a weight or a buffer. Once training has begun, that is a step's own work."""
        if not self._session.steps.count and self._session.provenance.of(tensor) is None:
            self._session.provenance.note(tensor, Way.BUILT)

    def on_optimizer_load(self, optimizer: Optimizer, given: Any) -> None:
        load = WeightWrite(WriteKind.LOADED, 0, user_site())
        self._session.optimizers.on_load(optimizer, load)

    def on_thread_error(self, error: BaseException, is_loaders: bool) -> None:
        """Note an exception that is ending the present thread."""
        session = self._session
        if is_loaders:
            session.files.note_in_all(loader_exception=brief(error))
            return
        session.files.note_in_all(thread_exception=brief(error), thread=threading.current_thread().name)
        thread = session.local.thread
        if thread is not None and any(model.training_thread is thread for model in session.models.values()):
            session.note_end_of_training(error)

    def on_raw_write(self) -> None:
        """To memory whose tensor is not known."""
        __tracebackhide__ = True
        if self._session.local.thread is not None:
            self._session.judge_late()
            self._session.provenance.note_raw_write()
            for model in self._session.models.values():
                model.note_change(model.change or WeightWrite(WriteKind.WRITTEN, model.step, user_site()))

    def before_read(self) -> None:
        """The program waits for the device anyway, and its own check for NaN must not get in first."""
        __tracebackhide__ = True
        thread = self._session.local.thread
        if thread is not None and thread.late is not None and thread.late.models[0].stops_at_first_read:
            self._session.judge_late()

    def before_gradient_read(self) -> None:
        """Judge a backward that was put off, if the program may be about to update the weights by hand.

        Under a skip, the new weights would be computed from the bad gradients before the write could be seen.
        """
        __tracebackhide__ = True
        thread = self._session.local.thread
        if thread is None or thread.late is None:
            return
        if any(model.options.may_skip or not model.has_optimizer for model in thread.late.models):
            self._session.judge_late()

    def before_load(self) -> None:
        __tracebackhide__ = True
        self._session.judge_late()

    def before_save(self, content: Any, target: Any) -> None:
        __tracebackhide__ = True
        self._check_save(content, target)

    def on_export(self, layer: Layer, target: Any, run: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        self._check_save(layer.state_dict(), target, layer)
        return run()

    def on_save(self, content: Any, target: Any, run: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        models = self._check_save(content, target)
        with observing(IN_SAVE):
            result = run()
        path = saved_state.path_of(target)
        if path is not None:
            with suppress_internal_errors("journal"):
                for model in models:
                    model.history.note_checkpoint(model.loop.checkpoint_at(path))
        return result

    def _check_save(self, content: Any, target: Any, layer: Layer | None = None) -> list[WatchedModel]:
        """Check the content, and return the watched models whose weights it holds."""
        __tracebackhide__ = True
        models = self._save_guard.check(content, target)
        if models is None:
            with suppress_internal_errors("check of a save"), unobserved():
                self.on_unwatched_save(content, layer)
            return []
        return models
