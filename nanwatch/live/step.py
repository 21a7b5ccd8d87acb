"""The handlers that run in every step of one thread. This is the hot path: it records and scans, and never waits."""

from __future__ import annotations

import math
import weakref
from typing import Any, Callable, Protocol, Sequence

from paddle import in_dynamic_mode

from .. import opnames
from ..diagnose.tape import Entry, Held
from ..diagnose.trace import Tracer
from ..framework import ambient, intercept
from ..framework.ambient import Ambient, RandomState, current_amp, grad_enabled
from ..framework.lane import lane, routed
from ..framework.ops import OpSpec
from ..framework.tensors import Tensor
from ..report.journal import EVALUATION, FORWARD, IDLE, LAYER, PASS
from ..sites import user_site
from ..trees import leaves
from .inventory import LayerInfo, size_of
from .progress import Progress
from .roster import Roster
from .snapshot import Snapshot
from .subject import Subject

_MAX_CALLS = 16  # training calls kept without a backward
_TRIAL_BYTES = 4 << 20  # inputs this small are copied in the first calls, in case the model overwrites them
_MAX_SLOTS = 1 << 15
_MAX_TRACED_OPS = 100_000
_UNRECORDED = opnames.UNINITIALISED | {"register_hook"}


class Overseer(Protocol):
    """What a step needs from the supervisor. Its methods raise only what is meant for the user."""

    roster: Roster

    def own_failure(self, error: Exception) -> None: ...

    def safely(self, work: Callable[..., Any], *args: Any) -> Any: ...

    def on_write(self, tensor: Any) -> None: ...

    def before_call(self, subject: Subject) -> None: ...

    def after_call(self, entry: Entry, result: Any, crowded: bool) -> None: ...

    def after_grad(self, inputs: Sequence[Any], results: Sequence[Any]) -> None: ...


def _nothing() -> None:
    return None


class Step:
    def __init__(self, supervisor: Overseer) -> None:
        self.supervisor, self.roster, self.registry = supervisor, supervisor.roster, supervisor.roster.layers
        self.progress = Progress()
        self.closed = False
        self.entry: Entry | None = None  # the call now running
        self._subject: Subject | None = None
        self._bookkeeping = False
        self._last_output: Callable[[], Any] = _nothing

    def tracer(self) -> Tracer | None:
        progress = self.progress
        if progress.tracer is not None and len(progress.tracer.ops) > _MAX_TRACED_OPS and self.entry is None:
            progress.drop_trace()
        if progress.tracer is None and self.roster.traces_ops:
            progress.tracer = Tracer(self.registry, live=True)
        return progress.tracer

    def on_op(self, spec: OpSpec, args: tuple, kwargs: dict) -> Any:
        """An op outside the model."""
        __tracebackhide__ = True
        if self.closed or not in_dynamic_mode():
            return spec.function(*args, **kwargs)
        if spec.owner == "python":
            return self._composite(spec, args, kwargs)
        try:
            entry = self._begin_op(spec, args, kwargs)
        except Exception as error:
            self.supervisor.own_failure(error)
            entry = None
        tracer = self.tracer() if entry and self.roster.traces_ops else None
        handler, lane.on_op = lane.on_op, None
        try:
            result = tracer.on_op(spec, args, kwargs) if tracer else spec.function(*args, **kwargs)
        finally:
            lane.on_op = handler
        if entry:
            self._finish(entry, args[0] if result is None and spec.writes else result)
        return result

    def _begin_op(self, spec: OpSpec, args: tuple, kwargs: dict) -> Entry | None:
        written = [id(args[index]) for index in spec.writes if index < len(args)] if spec.writes else ()
        if 0 in spec.writes and args and getattr(args[0], "persistable", False):
            self.supervisor.on_write(args[0])
            return None
        gradients = grad_enabled()
        # Between steps, work on weights under no_grad is bookkeeping, with several ops for each weight: an EMA, say.
        self._bookkeeping = not (gradients or self.progress.calls) and (
            self._bookkeeping or any(tensor.persistable for tensor in leaves(args, Tensor))
        )
        if self._bookkeeping or spec.name in _UNRECORDED:
            return None
        if spec.random and all(tensor.stop_gradient for tensor in leaves(args, Tensor)):
            return None
        random = RandomState(python=False, numpy=False) if spec.random else None
        return self.progress.tape.begin(
            spec, args, kwargs, user_site(), Ambient(current_amp(), gradients, random), written
        )

    def _finish(self, entry: Entry, result: Any) -> None:
        try:
            self.progress.tape.finish(entry, (result,) if type(result) is Tensor else leaves(result, Tensor))
        except Exception as error:
            self.supervisor.own_failure(error)

    def _composite(self, spec: OpSpec, args: tuple, kwargs: dict) -> Any:
        """A PyLayer, `paddle.grad` or a compiled function, outside the model. It may call watched layers."""
        __tracebackhide__ = True
        entry = self._begin_call(spec, None, args, kwargs)
        if entry is None:
            return spec.function(*args, **kwargs)

        def run(tracer: Tracer | None) -> Any:
            __tracebackhide__ = True
            if spec.attribute == intercept.STATIC:  # it hides which models it calls
                for subject in self.roster.subjects:
                    self._involve(subject, subject.inventory.model())
            return tracer.on_op(spec, args, kwargs) if tracer else spec.function(*args, **kwargs)

        result = self._run_call(entry, run, nested_backward=spec.attribute == intercept.GRAD)
        if spec.attribute == intercept.GRAD and not args[4]:
            self.supervisor.after_grad(args[1], result)
        return result

    def call_model(self, info: LayerInfo, call: Callable[..., Any], layer: Any, args: tuple, kwargs: dict) -> Any:
        """The outermost call of a watched layer."""
        __tracebackhide__ = True
        subject = info.subject
        learning = subject.calls < 2
        subject.calls += 1
        entry = self._begin_call(None, subject, args, kwargs, learning)
        if entry is None:
            return call(layer, *args, **kwargs)
        entry.layer, entry.training = weakref.ref(layer), layer.training
        mark = ambient.host_random_mark()
        handler = self.on_layer

        def run(tracer: Tracer | None) -> Any:
            __tracebackhide__ = True
            return (tracer.on_layer if tracer else handler)(call, layer, args, kwargs)

        try:
            return self._run_call(entry, run)
        finally:
            subject.draws_from_numpy = subject.draws_from_numpy or mark != ambient.host_random_mark()
            if any(type(source) is Held and source.changed for source in entry.sources):
                subject.writes_to_inputs = True

    def _begin_call(
        self, spec: OpSpec | None, subject: Subject | None, args: tuple, kwargs: dict, learning: bool = True
    ) -> Entry | None:
        """Copying inputs and NumPy's random state is costly, so it is done only for models that turn out to need it."""
        try:
            random = RandomState(numpy=subject is None or learning or subject.draws_from_numpy)
            limit = 0 if subject is None else math.inf if subject.writes_to_inputs else _TRIAL_BYTES * learning
            given = leaves((args, kwargs), Tensor) if limit else ()
            copied = {id(tensor) for tensor in given if not tensor.persistable and size_of(tensor) <= limit}
            state = Ambient(current_amp(), grad_enabled(), random)
            entry = self.progress.tape.begin(spec, args, kwargs, user_site(), state, copied)
        except Exception as error:
            self.supervisor.own_failure(error)
            return None
        entry.snapshots = []
        return entry

    def _run_call(self, entry: Entry, run: Callable[[Tracer | None], Any], nested_backward: bool = False) -> Any:
        __tracebackhide__ = True
        progress, tracer = self.progress, self.tracer()
        if progress.calls:  # an output whose scan was put off would keep the last call's whole graph alive
            self.supervisor.safely(self._before_write)
        handlers: dict[str, Any] = {"on_op": None, "on_layer": self.on_layer, "before_write": self._before_write}
        if tracer:
            tracer.call_layer = self.on_layer
            handlers.update(on_op=tracer.on_op, on_layer=tracer.on_layer)
        if nested_backward:
            handlers["on_backward"] = tracer and tracer.on_backward
        self.entry, self._subject, start = entry, None, len(progress.layers)
        try:
            with routed(**handlers):
                result = run(tracer)
        finally:
            self.entry, self._last_output = None, _nothing
            if entry.snapshots:
                progress.spans.append((weakref.ref(entry), start, len(progress.layers)))
        entry.finished = True
        if entry.ambient.gradients or entry.spec:
            self._finish(entry, result)
        if entry.snapshots:
            for snapshot in entry.snapshots:
                now = snapshot.subject.logbook.journal.now
                now[PASS], now[LAYER] = IDLE, -1
            crowded = len(progress.calls) >= _MAX_CALLS or len(progress.layers) > _MAX_SLOTS
            self.supervisor.after_call(entry, result, crowded)
        return result

    def _before_write(self) -> None:
        self._last_output = _nothing
        self.progress.flush()

    def _involve(self, subject: Subject, layer: Any) -> None:
        """A watched model joins the running call: check its weights, and copy the state that it is about to change."""
        __tracebackhide__ = True
        self._subject, entry, progress = subject, self.entry, self.progress
        if entry is None or layer is None or any(snapshot.subject is subject for snapshot in entry.snapshots):
            return
        self.supervisor.before_call(subject)
        try:
            if entry.layer is None or entry.snapshots:  # more of this model than the one layer may follow
                layer = subject.inventory.model()
            entry.training = entry.training or (entry.layer is None and layer.training)
            snapshot = self._snapshot(subject, layer)
            entry.snapshots = [*entry.snapshots, snapshot]
            is_training = entry.training and entry.ambient.gradients
            if is_training or progress.calls:
                progress.snapshots.setdefault(snapshot.owner, snapshot)
            if is_training and len(entry.snapshots) == 1:
                progress.calls.append(entry)
            progress.last_call = entry
            journal = subject.logbook.journal
            journal.now[PASS] = FORWARD if is_training else EVALUATION
            subject.logbook.note_site(entry.site)
        except Exception as error:
            self.supervisor.own_failure(error)

    def _snapshot(self, subject: Subject, layer: Any) -> Snapshot:
        state = subject.inventory.copied
        sheet = (
            self.progress.sheet_near(state[0].fetch())
            if state and state[0].fetch() is not None
            else self.progress.sheet
        )
        snapshot = Snapshot(subject, layer, sheet, layer.training)
        if subject.snapshot_shapes.setdefault(snapshot.owner[1], snapshot.shape) == snapshot.shape:
            return snapshot
        self.roster.refresh(subject)
        return self._snapshot(subject, layer)

    def on_layer(self, call: Callable[..., Any], layer: Any, args: tuple, kwargs: dict) -> Any:
        """Any layer call inside a watched one."""
        __tracebackhide__ = True
        info = self.registry.get(id(layer))
        if info is None or info.ref() is not layer:
            if self._subject is not None:
                self.supervisor.safely(self.roster.meet, self._subject, layer)
            info = self.roster.find(layer)
            if info is None:
                return call(layer, *args, **kwargs)
        subject = info.subject
        if subject is not self._subject:
            self._involve(subject, layer)
        if info.is_norm and args and self._last_output() is args[0] and self.progress.layers:
            self.progress.layers[-1].feeds_norm = self.progress.layers[-1].is_conv
        now = info.now
        outer = now[LAYER]
        now[LAYER] = info.column
        result = call(layer, *args, **kwargs)
        now[LAYER] = outer
        if subject.scans_layers and result is not self._last_output():
            try:
                self._scan(info, result)
            except Exception as error:
                self.supervisor.own_failure(error)
        return result

    def _scan(self, info: LayerInfo, result: Any) -> None:
        progress = self.progress
        if type(result) is Tensor:
            self._last_output = weakref.ref(result)
            if info.scanned:
                sheet = progress.sheet or progress.sheet_near(result)
                if info.feeds_norm:
                    sheet.add_behind(result)
                else:
                    sheet.add(result)
                progress.layers.append(info)
            return
        outputs = leaves(result, Tensor)
        if len(outputs) == 1 and outputs[0] is self._last_output():
            return
        for tensor in outputs:  # all or none, or a replay would find bad a layer that had been called clean
            progress.sheet_near(tensor).add(tensor)
            progress.layers.append(info)
