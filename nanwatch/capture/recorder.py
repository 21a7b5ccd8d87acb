"""Records one thread's open step: layer calls and ops go on the tape, and state is copied before it changes."""

from __future__ import annotations

import functools
import threading
import weakref
from collections import deque
from typing import Any, Callable, Sequence

import numpy as np

from .. import native
from ..core.calls import GROUP
from ..core.sites import user_call, user_site
from ..core.trees import leaves, named_leaves
from ..framework import execution_state, intercept, tensors
from ..framework.collectives import Collective
from ..framework.execution_state import HostRandomState, RandomState, current_execution_state
from ..framework.layers import Layer
from ..framework.observers import SILENT, Observer, observing
from ..framework.ops import OpSpec, outs_in
from ..framework.tensors import Tensor, size_of
from ..messages import say
from ..report.notices import report_internal_error, suppress_internal_errors
from ..storage.journal import EVALUATION, FORWARD, IDLE, LAYER, PASS
from .inventory import Inventory, LayerInfo, TensorSlot
from .outputs import OutputScans
from .record import ScanGroup, Scans, Span, StepRecord, TensorRole, Trigger
from .registry import Registry
from .snapshot import CopyBudget, Saved, SavedTensor, Snapshot
from .tape import OBJECT_LEVELS, Entry, ExternalTensor, Scaling, Source, Tape, TapedTensor, Written, clock
from .unwatched import UnwatchedLayers, UnwatchedState

_MAX_WRITES = 4096
_MAX_SENT = 256  # tensors on their way through a pipeline
_WRITE_BYTES = 64 << 20  # of tensors that are overwritten in one step, so much is copied first
_WEIGHT_WRITE_BYTES = 4 << 20  # and so much of weights, which a hand-written update overwrites in every step
_STATE_WRITE_BYTES = 512 << 20  # and so much of large buffers, such as a queue of keys, and of weights inside a call
_TRIAL_CALLS, _TRIAL_BYTES = 2, 4 << 20  # in its first calls a model's small inputs are copied, in case it writes there


class Recorder:
    """Only appends. `keep` is handed each copy of a model's state, and `on_backward` any backward inside a call."""

    __slots__ = ("__dict__", "tape", "trace")  # the compiled core reads these

    def __init__(self, registry: Registry, keep: Callable[[Saved], None], on_backward: Callable[..., Any]) -> None:
        self.tape = Tape()
        self.calls: list[Entry] = []  # of watched models, with gradients on, since the last backward
        self.writes: deque[Entry] = deque(maxlen=_MAX_WRITES)
        self.last_call: Entry | None = None
        self.running: Entry | None = None
        self.trace: Any = None  # a Tracer, while every op is to be recorded
        self._registry, self._keep = registry, keep
        self.unwatched = UnwatchedLayers(registry, self._keep_strangers_state)
        self._outputs = OutputScans(registry, self._join, self.unwatched.call, self._forget_spans)
        self._spans: list[Span] = []
        self._first_slot = 0  # of the running call
        self._bytes_copied = 0
        self._state_copies = CopyBudget(_STATE_WRITE_BYTES)
        self._in_call = Observer(None, self._outputs.on_layer, on_backward, self._before_write, self._on_program, True)
        self._in_call = self._in_call.replace(on_collective=self._on_collective, on_infinity=self._on_infinity)
        self._sent: deque[Scans] = deque()

    @property
    def unread_scans(self) -> int:
        return len(self._outputs.layers) + len(self._spans)

    def record_op(self, spec: OpSpec, args: tuple, kwargs: dict) -> Any:
        """An op outside any layer call."""
        __tracebackhide__ = True
        try:
            entry = self._begin_op(spec, args, kwargs)
        except Exception as error:
            report_internal_error("recorder", error)
            entry = None
        if self.trace is not None:
            result = self.trace.on_op(spec, args, kwargs)
        elif spec.writes:  # `set_value` is Python code, and runs ops of its own
            with observing(SILENT):
                result = spec.function(*args, **kwargs)
        else:
            result = spec.function(*args, **kwargs)
        if entry is not None:
            try:
                self.tape.finish(entry, self._outputs_of(spec, args, kwargs, result))
            except Exception as error:
                report_internal_error("recorder", error)
        return result

    def record_collective(self, spec: Collective, args: tuple, kwargs: dict) -> Any:
        """Outside any layer call. It is taped if it carries the step's work on, and can be run again."""
        __tracebackhide__ = True
        links = list(map(self.tape.taped_tensor_of, spec.sent(args)))
        is_steps_work = any(link is not None and not link.entry.is_released for link in links)
        if spec.owner != GROUP or (is_steps_work and not spec.is_between_two):
            return self.record_op(spec, args, kwargs)
        with suppress_internal_errors("recorder"), observing(SILENT):
            for tensor in spec.written(args):
                self.tape.note_received(tensor, spec.source)
            for link in links:
                if link is not None and link.is_differentiable:
                    self._sent.append(
                        Scans([ScanGroup(TensorRole.SENT, [link()], names=[say("harm.sent")], sources=[link])])
                    )
            while len(self._sent) > _MAX_SENT:
                self._sent.popleft().discard()
        return spec.function(*args, **kwargs)

    def take_sent(self, roots: Sequence[Source]) -> list[Scans]:
        """The scans of those of the roots that went to another rank. Their memory may have been freed since."""
        if not self._sent:
            return []
        taken = [scans for scans in self._sent if any(scans.groups[0].sources[0] is root for root in roots)]
        for scans in taken:
            self._sent.remove(scans)
        return taken

    def _on_collective(self, spec: Collective, args: tuple) -> None:
        for tensor in spec.written(args) or [None]:
            self._before_write(tensor)
        if self.running is not None:
            self.running.ranks = self.running.ranks.union(spec.ranks)

    def _on_infinity(self, value: float) -> None:
        if self.running is not None:
            self.running.infinities |= {value}

    def _outputs_of(self, spec: OpSpec, args: tuple, kwargs: dict, result: Any) -> list[Tensor | None]:
        """A model's buffer is known by its owner, and not as the result of all the writes that it has had."""
        outs = outs_in(kwargs)
        if spec.is_in_place or outs:
            return [None if self._registry.slot_of(each) else each for each in [*spec.results(args, result), *outs]]
        return [result] if type(result) is Tensor else leaves(result, Tensor)

    def _begin_op(self, spec: OpSpec, args: tuple, kwargs: dict) -> Entry | None:
        written = spec.written(args) if spec.writes else []
        if kwargs:
            written = [*written, *outs_in(kwargs)]
        is_overwrite = bool(written) and (spec.is_in_place or not spec.writes)  # and not a write on the side
        if spec.name == "register_hook" or (is_overwrite and self._is_strangers_weight(written)):
            return None
        state = current_execution_state().with_random(RandomState()) if spec.random else current_execution_state()
        site, api_call = user_call()
        entry = self.tape.begin(spec, args, kwargs, site, state)
        entry.api_call = api_call
        if type(spec) is Collective:
            entry.ranks = frozenset(spec.ranks)
        is_load = bool(written) and any(isinstance(each, np.ndarray) for each in args)
        for tensor in written:
            overwritten = self._note_write(entry, tensor, is_load)
            if is_overwrite:
                entry.written = [*entry.written, *overwritten]
        return entry

    def _is_strangers_weight(self, written: Sequence[Tensor]) -> bool:
        """As in an EMA, which writes to each in every step."""
        return any(tensor.persistable and not self._registry.slots_sharing(tensor) for tensor in written)

    def _note_write(self, entry: Entry, tensor: Tensor, is_load: bool) -> list[Written]:
        """Copy what the op is about to overwrite. Returns those of the tensors that are older than the tape."""
        source = entry.source_for(tensor)
        self.tape.unlink(tensor)
        given = [each for each in entry.sources if each is not source]
        rebinds = entry.spec is not None and entry.spec.attribute == intercept.SET_DATA
        if rebinds:  # the memory that it shares stays as it is
            slots = list(filter(None, [self._registry.slot_of(tensor)]))
            self._registry.forget_addresses()
        else:
            slots = self._registry.slots_sharing(tensor)
        targets: list[tuple[ExternalTensor, TensorSlot | None]] = []
        for slot in slots:
            if isinstance(source, ExternalTensor) and source.tensor is slot.fetch():
                targets.append((source, slot))
            else:  # it is written through another tensor, so the op does not name it
                targets.append((ExternalTensor(slot.fetch()), slot))
                entry.sources.append(targets[-1][0])
        if isinstance(source, ExternalTensor) and not slots:
            targets.append((source, None))
        written = []
        for held, owner in targets:
            held.content = self._copy_within_limit(held.tensor, owner)
            written.append(Written(held.tensor, tensors.detach(held.tensor) if rebinds else None))
            if owner is not None and (owner.is_buffer or held.tensor.stop_gradient):
                self._keep_state(entry, SavedTensor(owner, entry.time, held.content, given), is_load)
        if entry.is_load or not is_load:
            self.writes.append(entry)
        return written

    def _keep_state(self, entry: Entry, saved: SavedTensor, is_load: bool) -> None:
        """Hand on the copy of a buffer or a frozen weight that an op is about to write to."""
        self._keep(saved)
        saved.inventory.written.add(saved.slot.name)
        entry.writes_to_state = saved.slot.is_state
        if is_load:
            entry.is_load = True
            entry.arguments = ((), {})

    def _copy_within_limit(self, tensor: Tensor, slot: TensorSlot | None) -> Tensor | None:
        """Copy a tensor that is about to be overwritten, unless this step has had its share of such copies."""
        if slot is not None and slot.is_buffer:
            return self._state_copies.take(tensor)
        size = size_of(tensor)
        if not size or self._bytes_copied + size > (_WEIGHT_WRITE_BYTES if tensor.persistable else _WRITE_BYTES):
            return None
        self._bytes_copied += size
        return tensors.copy_of(tensor)

    def record_rebinding(self, slot: TensorSlot, tensor: Tensor) -> None:
        """A buffer is about to be bound to `tensor`."""
        slot.layer.inventory.written.add(slot.name)
        if self.running is not None:
            for snapshot in self._snapshots_of(slot):
                snapshot.before_rebinding(slot)
            return
        source = self.tape.source_of(tensor)
        self._keep(SavedTensor(slot, next(clock), None, [source], is_rebinding=True))
        if isinstance(source, TapedTensor) and slot.is_state and tensor.stop_gradient:
            source.state_name = slot.name

    def record_layer(
        self, info: LayerInfo | None, call: Callable[..., Any], layer: Layer, args: tuple, kwargs: dict
    ) -> tuple[Entry | None, Any]:
        """The outermost call of a layer; without `info`, of one that is not watched. Returns its entry and result."""
        __tracebackhide__ = True
        entry = self._begin_call(None, info.inventory if info else None, args, kwargs)
        if entry is None:
            return None, call(layer, *args, **kwargs)
        entry.layer = weakref.ref(layer)
        entry.is_training = is_training_call(info, layer)
        observer = self._call_observer()
        try:
            result = self._run(entry, observer, functools.partial(observer.on_layer, call, layer, args, kwargs), info)
        finally:
            if info is not None:
                self._learn(info.inventory, entry)
        return entry, result

    def record_composite(self, spec: OpSpec, args: tuple, kwargs: dict) -> tuple[Entry | None, Any]:
        """A PyLayer, `paddle.grad` or a compiled function, outside any layer call. It may call watched layers."""
        __tracebackhide__ = True
        entry = self._begin_call(spec, None, args, kwargs)
        if entry is None:
            return None, spec.function(*args, **kwargs)
        entry.is_training = entry.execution_state.gradients
        observer = self._call_observer()
        if spec.attribute == intercept.GRAD:  # a backward inside it is part of it
            observer = observer.replace(on_backward=self.trace and self.trace.on_backward)

        def run() -> Any:
            __tracebackhide__ = True
            return self.trace.on_op(spec, args, kwargs) if self.trace else spec.function(*args, **kwargs)

        return entry, self._run(entry, observer, run, None)

    def _begin_call(self, spec: OpSpec | None, inventory: Inventory | None, args: tuple, kwargs: dict) -> Entry | None:
        """Put a call on the tape. Its inputs are copied only for a model that is new, or turns out to write to them."""
        with suppress_internal_errors("recorder"):
            is_new = inventory is not None and inventory.calls < _TRIAL_CALLS
            entry = self.tape.begin(
                spec, args, kwargs, user_site(), current_execution_state().with_random(HostRandomState())
            )
            if inventory is not None and (is_new or inventory.writes_to_inputs):
                _copy_inputs(entry, _WRITE_BYTES if inventory.writes_to_inputs else _TRIAL_BYTES)
            return entry
        return None

    def _learn(self, inventory: Inventory, entry: Entry) -> None:
        if entry.time < inventory.first_call_at:
            inventory.first_call_at = entry.time
        inventory.calls += 1
        for source in entry.sources:
            if type(source) is ExternalTensor and source.has_changed:
                inventory.writes_to_inputs = True

    def _call_observer(self) -> Any:
        if self.trace is None:
            return self._in_call
        self.trace.call_layers_with(self._outputs.on_layer)
        return self._in_call.replace(on_op=self.trace.on_op, on_layer=self.trace.on_layer)

    def _run(self, entry: Entry, observer: Observer, run: Callable[[], Any], info: LayerInfo | None) -> Any:
        __tracebackhide__ = True
        self._first_slot = len(self._outputs.layers)
        self._outputs.begin_call()
        try:
            self.running = entry
            with observing(observer):
                result = run()
            with suppress_internal_errors("recorder"):
                self._finish_call(entry, result, info)
        finally:
            self.running = None
            self._outputs.flush()  # an output whose scan was put off would add to the step's peak memory
            self._close_span(entry)
        for snapshot in entry.snapshots:
            snapshot.inventory.now[PASS], snapshot.inventory.now[LAYER] = IDLE, -1
        return result

    def _finish_call(self, entry: Entry, result: Any, info: LayerInfo | None) -> None:
        paths, outputs = [""], [result]
        if type(result) is not Tensor:
            named = list(named_leaves(result, Tensor, "", OBJECT_LEVELS))
            paths, outputs = [path for path, _ in named], [tensor for _, tensor in named]
        if info is not None and entry.is_training:
            slot = self._outputs.scan_result(info, outputs)
            if slot is not None:
                entry.first_output, entry.output_paths = slot - self._first_slot, paths
        self.tape.finish(entry, [None if is_handed_back(entry, tensor) else tensor for tensor in outputs])

    def _close_span(self, call: Entry | None) -> None:
        if call is not None and call.snapshots and call.readings is None:
            self._spans.append(Span(weakref.ref(call), self._first_slot, len(self._outputs.layers)))

    def _forget_spans(self) -> None:
        """The scans so far have been dropped, and later ones will take their slots."""
        self._spans = []
        self._first_slot = 0

    def _join(self, inventory: Inventory, layer: Layer) -> None:
        """A watched model joins the running call: copy the state that it is about to change."""
        entry = self.running
        if entry is None or entry.has_called(inventory):
            return
        with suppress_internal_errors("recorder"):
            if entry.layer is None or entry.layer() is not layer:  # more of this model than the one layer may follow
                layer = inventory.model()
            self._registry.refresh_if_stale(inventory, layer)
            snapshot = Snapshot(inventory, layer, entry.time, entry.execution_state.gradients)
            if entry.execution_state.gradients and not entry.snapshots:
                self.calls.append(entry)
            if entry.is_training:
                inventory.trains_in = threading.get_ident()
            entry.snapshots = [*entry.snapshots, snapshot]
            self.last_call = entry
            self._keep(snapshot)
            inventory.now[PASS] = FORWARD if entry.is_training else EVALUATION

    def _keep_strangers_state(self, state: UnwatchedState, result: Any) -> None:
        if self.running is not None:
            entries = {self.running}
        else:
            links = map(self.tape.taped_tensor_of, leaves(result, Tensor, OBJECT_LEVELS))
            entries = {link.entry for link in links if link is not None and not link.entry.is_released}
        for entry in entries:
            if all(earlier.key != state.key for earlier in entry.unwatched):
                entry.unwatched = [*entry.unwatched, state]

    def _on_program(self, parameters: Sequence[Tensor]) -> None:
        """A compiled program hides which models it runs, but not their weights."""
        self._registry.on_weights(parameters)
        for inventory in self._registry.owners_of(parameters):
            self._join(inventory, inventory.model())

    def _before_write(self, tensor: Tensor | None) -> None:
        self._outputs.flush()
        if self.running is None:
            return
        with suppress_internal_errors("recorder"):
            for slot in self._registry.slots_sharing(tensor):
                slot.layer.inventory.written.add(slot.name)
                for snapshot in self._snapshots_of(slot):
                    snapshot.before_write(slot, self._state_copies)

    def _snapshots_of(self, slot: TensorSlot) -> list[Snapshot]:
        """Find the running call's copy of the model that holds the item, and make it if the call has none yet."""
        assert self.running is not None
        self._join(slot.layer.inventory, slot.layer.ref())
        return [snapshot for snapshot in self.running.snapshots if snapshot.inventory is slot.layer.inventory]

    def seal(
        self,
        trigger: Trigger,
        groups: Sequence[ScanGroup],
        roots: Sequence[Source] = (),
        seeds: Sequence[Tensor | None] = (),
        calls: Sequence[Entry] | None = None,
    ) -> StepRecord:
        """Queue the scans of `groups` behind those of the layer outputs, and hand over the step as it stands."""
        self._close_span(self.running)
        spans, self._spans, self._first_slot = self._spans, [], 0
        scanner, layers = self._outputs.take()
        scans = Scans(groups, scanner, layers, spans)
        calls = tuple(self.calls if calls is None else calls)
        return StepRecord(trigger, scans, self.tape, calls, tuple(self.writes), roots, seeds, self.trace)

    @property
    def has_training_call(self) -> bool:
        """Whether a call of the open step still waits for its backward."""
        return any(call.is_training for call in self.calls)

    def forget_calls(self) -> None:
        self.calls = []

    def forget_call(self, call: Entry) -> None:
        self.calls = [other for other in self.calls if other is not call]

    def forget_all_calls_but_the_last(self) -> None:
        """A call whose result is still in use lives on through the tape."""
        del self.calls[:-1]

    def begin_trace(self, tracer: Any) -> None:
        """Show every op to the tracer, until the trace is closed or handed over."""
        self.trace = tracer

    def close_trace(self) -> None:
        if self.trace is not None:
            self.trace.close()
            self.trace = None

    def hand_over_trace(self) -> None:
        """Leave the open trace to the step that was just sealed, whose check will close it."""
        self.trace = None

    def record_scaling(self, scaler: Any, loss: Tensor, scaled: Tensor) -> None:
        """Note that a GradScaler has made `scaled` from `loss`."""
        taped = self.tape.taped_tensor_of(scaled)
        entry = self.running
        if taped is not None:
            entry = taped.entry
        if entry is not None:
            entry.scaling = Scaling(scaler, tensors.detach(loss), self.tape.source_of(loss))

    def end_update(self) -> None:
        """The check after an update covers the weights, so writes to the state wait for the next backward."""
        if self.writes:
            self.writes = deque((entry for entry in self.writes if entry.writes_to_state), _MAX_WRITES)
        self._renew_budgets()

    def end_step(self) -> None:
        self.calls, self.last_call = [], None
        self.writes.clear()
        self._renew_budgets()

    def _renew_budgets(self) -> None:
        self._bytes_copied = 0
        self._state_copies = CopyBudget(_STATE_WRITE_BYTES)
        self._registry.forget_addresses()

    def release_step(self, spent: Sequence[Entry], trace: Any) -> None:
        """A backward has been judged."""
        self.tape.after_backward(spent)
        if trace is not None and trace is not self.trace:
            trace.close()

    def clear(self) -> None:
        self.end_step()
        self._spans = []
        while self._sent:
            self._sent.pop().discard()
        self.tape.clear()
        if self.trace is not None:
            self.trace.close()
        scanner, _ = self._outputs.take()
        if scanner is not None:
            scanner.close()


def _copy_inputs(entry: Entry, limit: int) -> None:
    for source in entry.sources:
        if isinstance(source, ExternalTensor) and not source.tensor.persistable and 0 < size_of(source.tensor) <= limit:
            source.content = tensors.copy_of(source.tensor)


def is_training_call(info: LayerInfo | None, layer: Layer) -> bool:
    """Whether a backward may be expected to follow a call of the layer now."""
    if not execution_state.grad_enabled():
        return False
    model = info.inventory.model() if info else None
    return layer.training or (model is not None and model.training)


def is_handed_back(entry: Entry, tensor: Tensor) -> bool:
    """Whether a result of a call is one of its arguments, untouched, and so none of its work."""
    source = entry.source_for(tensor) if tensor.stop_gradient else None
    return source is not None and source.version == tensors.version(tensor)


# For native/recorder.c
native.share(
    Recorder=Recorder, record_op=Recorder.record_op, OpSpec=OpSpec, report_internal_error=report_internal_error
)
native.share(current_execution_state=current_execution_state)
native.use_twin_methods(Recorder)
