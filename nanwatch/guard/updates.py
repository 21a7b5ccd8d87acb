"""What nanwatch does when weights are updated, written, loaded or saved, and when a loss is scaled."""

from __future__ import annotations

from typing import Any, Callable, Mapping, Sequence

from ..capture.inventory import present
from ..capture.record import Group, Moment, Sink
from ..capture.tape import Scaling
from ..core.sites import Site, user_site
from ..errors import brief
from ..framework import optimizers, tensors
from ..framework.collectives import Collective
from ..framework.layers import Layer, buffers_of
from ..framework.observers import current, unobserved
from ..framework.optimizers import Optimizer
from ..framework.tensors import Tensor
from ..report.notices import contained
from ..scan.readings import Readings
from ..storage.journal import IDLE, UPDATE
from . import moments, saves
from .bounds import Bound
from .case import Case
from .late_stop import LateStops
from .models import WatchedModel, set_pass
from .optimizers import Optimizers, WatchedOptimizer
from .provenance import Way
from .session import Session, Thread
from .weights import Change, ChangeKind, state_group


class Updates:
    """Listens to Paddle's events on behalf of a session."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._late_stops = LateStops(session)
        self._optimizers = Optimizers(session)
        self.on_unwatched_save: Callable[[Any, Layer | None], None] = lambda content, layer: None
        self.on_unwatched_load: Callable[[Layer], None] = lambda layer: None
        self.on_detached: Callable[[WatchedModel], None] = lambda model: None

    def on_update(self, optimizer: Optimizer, run: Callable[[], Any], takes_closure: bool) -> Any:
        __tracebackhide__ = True
        session, thread = self._session, self._session.thread()
        if thread.is_updating or session.is_capturing():  # `step` and `minimize` call each other
            return run()
        observer, late, backup, watched = current.observer, thread.late, None, None
        with contained("check of an update"), unobserved():
            parameters = optimizers.parameters_of(optimizer)
            watched = self._optimizers.find(optimizer, parameters, observer)
            if late is not None and not takes_closure:
                backup = self._late_stops.back_up(late, watched, optimizer, parameters)
        if watched is None:
            watched, parameters = WatchedOptimizer(), []
        models, site = watched.models, user_site()
        is_done, result = False, None
        if late is not None and backup is not None:
            set_pass(models, UPDATE)
            is_done, result = self._late_stops.update_then_judge(late, backup, run)
        if not is_done:
            session.judge_late()
            if self._may_update(thread, watched, optimizer, parameters, takes_closure):
                is_done, result = True, self._run(thread, models, run, takes_closure)
        if is_done:
            session.updates += 1
            for model in models:
                self._after_update(thread, model, watched, optimizer, site)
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

    def _run(self, thread: Thread, models: list[WatchedModel], run: Callable[[], Any], takes_closure: bool) -> Any:
        __tracebackhide__ = True
        set_pass(models, UPDATE)
        thread.is_updating = True
        try:
            if takes_closure:  # it runs whole steps in here
                return run()
            with unobserved():
                return run()
        finally:
            thread.is_updating = thread.weights_have_moved = False

    def _may_update(
        self,
        thread: Thread,
        watched: WatchedOptimizer,
        optimizer: Optimizer,
        parameters: list[Tensor],
        takes_closure: bool,
    ) -> bool:
        """Check what the update will use and backward has not vouched for: edited gradients, weights and state."""
        __tracebackhide__ = True
        session, models, unchecked = self._session, watched.models, []
        for model in models:
            if model.change is not None and model.change.is_by_the_program:  # or the optimizer would get the blame
                session.scan_weights(model)
                session.judge_pending([model], wait=False)
            if model.gradients_checked_at != session.touches and not (model.is_update_cancelled or takes_closure):
                unchecked.append(model)
        is_meeting = bool(session.peers.due(models))
        if unchecked or is_meeting or not watched.is_state_checked:
            groups = self._unchecked_groups(watched, optimizer, unchecked)
            if is_meeting or any(group.tensors for group in groups):
                case = moments.before_update(thread.recorder, models, groups, parameters, is_meeting)
                case.has_scaler = is_meeting and optimizers.has_scaler(optimizer)
                for model in models:
                    model.history.has_scaler |= case.has_scaler
                session.judge_after_weights(case) if is_meeting else session.judge(case)
            watched.is_state_checked = True
        is_left_out = session.gradients.leaves_nothing_for(parameters)
        for model in models:
            is_left_out = is_left_out or model.is_update_cancelled
        return takes_closure or not is_left_out

    def _unchecked_groups(
        self, watched: WatchedOptimizer, optimizer: Optimizer, unchecked: list[WatchedModel]
    ) -> list[Group]:
        groups = []
        with contained("check of an update"), unobserved():
            if watched.models and not watched.is_state_checked:
                groups.append(state_group(optimizer, watched.models[0].inventory))
            if unchecked and not optimizers.scaler_found_overflow(optimizer):
                self._session.gradients.clear_stale()
                groups += [moments.gradient_group(each.inventory, *each.inventory.trainable()) for each in unchecked]
        return groups

    def _after_update(
        self, thread: Thread, model: WatchedModel, watched: WatchedOptimizer, optimizer: Optimizer, site: Site | None
    ) -> None:
        """Queue a scan of the weights, unless they can be shown to be finite."""
        earlier = model.bounds.pop(watched, None)
        if earlier is None:  # as after its first update
            model.has_had_optimizer, model.updaters[optimizer] = True, None
        model.writes += 1
        if model.change is not None and model.change.kind is ChangeKind.UPDATED:
            model.change = None
        thread.undo.after_update(model.inventory)
        thread.unwatched.after_update()
        with contained("check of the weights"):
            change = model.last_update = Change.by(optimizer, model.last_step, site)
            model.history.note_learning_rate(change.learning_rate)
            if model in watched.in_slices:  # its weights are whole again only by the next call
                model.note_change(change)
                earlier = None
            for other in list(model.bounds):
                if not other.ids.isdisjoint(watched.ids):
                    del model.bounds[other]
            bound = earlier and self._carried(earlier, model, optimizer, change.learning_rate)
            if bound is not None:
                model.bounds[watched] = bound
                return
            if earlier is not None and earlier.is_old:
                change = change._replace(unread_since=earlier.read_at)
            with unobserved():
                self._queue_scan(thread, model, watched, optimizer, change)

    def _carried(self, earlier: Bound, model: WatchedModel, optimizer: Optimizer, rate: float | None) -> Bound | None:
        is_checked = model.gradients_checked_at == self._session.touches and model.allowances.is_empty
        if rate is None or not is_checked or optimizers.signature_of(optimizer) != earlier.settings.signature:
            return None
        return earlier.after_update(rate, model.gradient_peak)

    def _queue_scan(
        self, thread: Thread, model: WatchedModel, watched: WatchedOptimizer, optimizer: Optimizer, change: Change
    ) -> None:
        items, found = present(watched.items[model])
        settings = optimizers.settings_of(optimizer, found) if model.has_trusted_kernels else None
        groups = [Group(Sink.WEIGHT, found, model.inventory, items)]
        if optimizer in model.optimizers:
            groups.append(state_group(optimizer, model.inventory))
        elif settings is not None:
            groups.append(state_group(optimizer, model.inventory, Sink.MEASURED))
        case = moments.after_change(thread.recorder, model, groups, change)

        def keep_bound(readings: Sequence[Readings]) -> None:
            bound = settings and Bound.measured(readings, settings, change.step)
            if bound and model.writes == writes:
                model.bounds[watched] = bound

        writes, case.on_clean = model.writes, keep_bound
        model.pending.append(case)

    def remove_detached(self, models: Sequence[WatchedModel]) -> None:
        for model in models:
            if model.is_detached and self._session.peers.may_leave(model):
                self.on_detached(model)

    def before_write(self, tensor: Tensor | None) -> None:
        """An in-place op or a collective, outside any layer call."""
        __tracebackhide__ = True
        session = self._session
        item = session.registry.item_of(tensor)
        if not session.steps.count and (item is not None or session.provenance.of(tensor) is not None):
            session.provenance.note(tensor, Way.SET)
        if item is None or tensor is None:
            if tensor is not None and not tensor.persistable:
                session.touches += 1
            return
        model, thread = session.models[item.layer.inventory], session.thread()
        if item.is_buffer or (item.is_state and tensor.stop_gradient):
            return  # the recorder copies it, and the step's own check covers it
        session.judge_late()
        if model.has_new_gradients and not tensor.stop_gradient:
            if not model.has_had_optimizer:
                self.meet_early(model, is_by_hand=True)
            model.note_change(Change(ChangeKind.UPDATED, model.last_step, user_site()))
            thread.undo.move_point(model.inventory)
        else:
            model.note_change(Change(ChangeKind.WRITTEN, model.step, user_site()))
        thread.weights_have_moved = thread.is_updating

    def meet_early(self, model: WatchedModel, is_by_hand: bool = False) -> None:
        """Every rank is at a point that comes once for each update, and cannot wait for the optimizer."""
        __tracebackhide__ = True
        self._session.judge_late()
        if self._session.peers.due([model]):
            case = moments.before_update(self._session.thread().recorder, [model], [], [], is_meeting=True)
            case.is_by_hand = is_by_hand
            self._session.judge_after_weights(case)

    def on_collective(self, spec: Collective, args: tuple) -> None:
        __tracebackhide__ = True
        for tensor in spec.written(args):
            self.before_write(tensor)

    def on_gradients_touched(self) -> None:
        self._session.touches += 1

    def on_rebind(self, layer: Layer, name: str, tensor: Tensor) -> None:
        with contained("recorder"):
            item = self._session.registry.rebind(buffers_of(layer)[name], tensor)
            if item is not None:
                self._session.thread().recorder.record_rebinding(item, tensor)

    def on_scale(self, scaler: Any, loss: Tensor, scaled: Tensor) -> None:
        with contained("recorder"):
            recorder = self._session.thread().recorder
            link = recorder.tape.link_of(scaled)
            entry = recorder.running if link is None else link.entry
            if entry is not None and optimizers.scale_of(scaler) is not None:
                entry.scaling = Scaling(scaler, tensors.detach(loss), recorder.tape.source_of(loss))

    def on_load(self, layer: Layer, given: Any) -> None:
        session, thread = self._session, self._session.thread()
        with contained("check of the weights"):
            self.on_unwatched_load(layer)
            if isinstance(given, Mapping):
                with unobserved():
                    session.provenance.note_load(dict(layer.named_parameters(), **dict(layer.named_buffers())), given)
            infos = filter(None, map(session.registry.find, layer.sublayers(include_self=True)))
            for model in session.models_of(info.inventory for info in infos):
                model.note_change(Change(ChangeKind.LOADED, model.step, user_site()))
                thread.undo.move_point(model.inventory)
                thread.recorder.end_step()
                session.renew_trace(thread.recorder)

    def on_file_read(self, path: Any, content: Any) -> None:
        with contained("check of the weights"):
            self._session.provenance.note_file(path, [value for _, value in saves.entries_in(content)])

    def on_new_tensor(self, tensor: Tensor) -> None:
        """A layer is given a weight or a buffer. Once training has begun, that is a step's own work."""
        if not self._session.steps.count and self._session.provenance.of(tensor) is None:
            self._session.provenance.note(tensor, Way.BUILT)

    def on_optimizer_load(self, optimizer: Optimizer, given: Any) -> None:
        self._optimizers.on_load(optimizer)

    def on_loader_error(self, error: BaseException) -> None:
        self._session.files.note_loader_exception(brief(error))

    def on_raw_write(self) -> None:
        """To memory whose tensor is not known."""
        if self._session.local.thread is not None:
            self._session.touches += 1
            self._session.provenance.note_raw_write()
            for model in self._session.models.values():
                model.note_change(model.change or Change(ChangeKind.WRITTEN, model.step, user_site()))

    def before_read(self) -> None:
        """The program waits for the device anyway, and its own check for NaN must not get in first."""
        __tracebackhide__ = True
        thread = self._session.local.thread
        if thread is not None and thread.late is not None and thread.late.models[0].stops_at_first_read:
            self._session.judge_late()

    def before_load(self) -> None:
        __tracebackhide__ = True
        self._session.judge_late()

    def on_export(self, layer: Layer, target: Any, run: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        self._check_content(layer.state_dict(), target, layer)
        return run()

    def on_save(self, content: Any, target: Any, run: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        models = self._check_content(content, target)
        with unobserved():
            result = run()
        with contained("journal"):
            path = saves.path_of(target)
            for model in models if path else ():
                model.history.note_checkpoint(model.loop.checkpoint_at(str(path)))
        return result

    def _check_content(self, content: Any, target: Any, layer: Layer | None = None) -> list[WatchedModel]:
        """Returns the models whose weights it holds, and not just their moments."""
        __tracebackhide__ = True
        session, groups = self._session, []
        with contained("check of a save"), unobserved():
            for inventory in session.registry.inventories:
                session.registry.refresh_if_stale(inventory, surely=True)
            groups = saves.watched_state(
                content, [each.inventory for each in session.models.values() if not each.is_detached]
            )
        models = session.models_of(group.inventory for group in groups if group.inventory)
        if not models:
            with contained("check of a save"), unobserved():
                self.on_unwatched_save(content, layer)
            return []
        if session.local.thread is not None:
            session.settle(models)  # the update that made a value says more than the save that meets it
        case = Case(moments.apart(Moment.SAVE, session.thread().recorder, groups), models)
        case.site, case.target = user_site(), saves.path_of(target)
        session.judge(case)
        return session.models_of(group.inventory for group in groups if group.inventory and saves.holds_weights(group))
