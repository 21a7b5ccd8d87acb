"""Records one thread's open step: layer calls and ops go on the tape, and state is copied before it changes."""

from __future__ import annotations

import functools
import weakref
from typing import Any, Callable, Sequence

import numpy as np

from .. import native
from ..core.api_calls import NO_API_CALL
from ..core.calls import GROUP
from ..core.sites import user_call, user_site
from ..core.trees import leaves, named_leaves
from ..framework import execution_state, intercept, tensors
from ..framework.collectives import Collective
from ..framework.execution_state import HostRandomState, RandomState, current_execution_state
from ..framework.layers import Layer
from ..framework.observers import SILENT, Observer, observing
from ..framework.ops import OpSpec, outs_in
from ..framework.tensors import Tensor
from ..report.notices import report_internal_error, suppress_internal_errors
from .clock import clock
from .inventory import Inventory, LayerInfo, TensorSlot
from .outputs import OutputScans
from .record import ScanGroup, Scans, Span, StepRecord, Trigger
from .registry import Registry
from .sent import SentScans
from .snapshot import CopyBudget, Saved, Snapshot
from .tape import OBJECT_LEVELS, Entry, Scaling, Source, Tape, TapedTensor
from .unwatched import UnwatchedLayers, UnwatchedState
from .writes import WRITE_BYTES, SavedTensor, WriteLog

# In one step, so much is copied of large buffers, such as a queue of keys, and of the weights that a call writes to.
_STATE_WRITE_BYTES = 512 << 20
# In a model's first calls its small inputs are copied, in case it turns out to write to them.
_TRIAL_CALLS = 2
_TRIAL_BYTES = 4 << 20


class Recorder:
    """Records what one thread does, and decides nothing.

    It hands each copy of a model's state to `keep`, and any backward inside a call to `on_backward`.
    """

    __slots__ = ("__dict__", "tape", "trace")  # the compiled core reads the last two

    def __init__(self, registry: Registry, keep: Callable[[Saved], None], on_backward: Callable[..., Any]) -> None:
        self.tape = Tape()
        self.trace: Any = None  # a Tracer, while every op is to be recorded
        self.calls: list[Entry] = []  # of watched models, with gradients on, since the last backward
        self.last_call: Entry | None = None  # of a watched model
        self.running: Entry | None = None  # the outermost call
        self.unwatched = UnwatchedLayers(registry, self._keep_unwatched_state)
        self._registry = registry
        self._keep = keep
        self._writes = WriteLog(registry, self.tape, keep)
        self._sent = SentScans()
        self._outputs = OutputScans(registry, self._join, self.unwatched.call, self._forget_spans)
        self._spans: list[Span] = []
        self._first_index = 0  # of the running call's layer outputs
        self._state_budget = CopyBudget(_STATE_WRITE_BYTES)
        self._observer_in_call = Observer(
            on_layer=self._outputs.on_layer,
            on_backward=on_backward,
            before_write=self._before_write,
            on_program=self._on_program,
            on_collective=self._on_collective,
            on_infinity=self._on_infinity,
            is_watching=True,
        )

    @property
    def writes(self) -> Sequence[Entry]:
        """Return the in-place ops outside any layer call, since the last backward or update."""
        return self._writes.entries

    @property
    def unread_scans(self) -> int:
        """Return how many layer outputs and calls wait for the step to be sealed."""
        return len(self._outputs.layers) + len(self._spans)

    # Ops outside any layer call

    def record_op(self, spec: OpSpec, args: tuple, kwargs: dict) -> Any:
        """Run an op that is outside any layer call, and put it on the tape. native/recorder.c has a twin."""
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

    def _begin_op(self, spec: OpSpec, args: tuple, kwargs: dict) -> Entry | None:
        """Make the op's entry, and copy what the op will overwrite. Return None if the op is not to be taped."""
        if spec.name == "register_hook":
            return None
        written = []
        if spec.writes:
            written = spec.written(args)
        if kwargs:
            written = [*written, *outs_in(kwargs)]
        # Some ops write only on the side, as BatchNorm does to its statistics. Their results are new tensors.
        is_overwrite = spec.is_in_place or not spec.writes
        if written and is_overwrite and self._writes.has_unwatched_weight(written):
            return None

        state = current_execution_state()
        if spec.random:
            state = state.with_random(RandomState())
        site, api_call = user_call()
        entry = self.tape.begin(spec, args, kwargs, site, api_call, state)
        if type(spec) is Collective:
            entry.note_ranks(spec.ranks)
        if written:
            is_load = any(isinstance(argument, np.ndarray) for argument in args)
            for tensor in written:
                older_than_tape = self._writes.before_write(entry, tensor, is_load, self._state_budget)
                if is_overwrite:
                    entry.note_overwritten(older_than_tape)
        return entry

    def _outputs_of(self, spec: OpSpec, args: tuple, kwargs: dict, result: Any) -> list[Tensor | None]:
        """List an op's outputs for `Tape.finish`.

        None stands in place of a model's own tensor, which is known by its slot and not as the result of its writes.
        """
        outs = outs_in(kwargs)
        if not spec.is_in_place and not outs:
            if type(result) is Tensor:
                return [result]
            return leaves(result, Tensor)
        outputs: list[Tensor | None] = []
        for tensor in [*spec.results(args, result), *outs]:
            if self._registry.slot_of(tensor) is None:
                outputs.append(tensor)
            else:
                outputs.append(None)
        return outputs

    def record_collective(self, spec: Collective, args: tuple, kwargs: dict) -> Any:
        """Run a collective that is outside any layer call.

        It is taped if it carries on the step's work and can be run again. Otherwise, what it sends is scanned, and
        what it receives is marked with its sender.
        """
        __tracebackhide__ = True
        found = map(self.tape.taped_tensor_of, spec.sent(args))
        sent = [taped for taped in found if taped is not None]
        is_work_of_step = any(not taped.entry.is_released for taped in sent)
        if spec.owner != GROUP or (is_work_of_step and not spec.is_between_two):
            return self.record_op(spec, args, kwargs)
        with suppress_internal_errors("recorder"), observing(SILENT):
            for tensor in spec.written(args):
                self.tape.note_received(tensor, spec.source)
            self._sent.add(sent)
        return spec.function(*args, **kwargs)

    def take_sent(self, roots: Sequence[Source]) -> list[Scans]:
        """Hand over the scans of those of the roots that went to another rank. Their memory may have been freed."""
        return self._sent.take(roots)

    def record_rebinding(self, slot: TensorSlot, tensor: Tensor) -> None:
        """Keep the present tensor of a buffer that is about to be bound to `tensor`."""
        slot.layer.inventory.note_write(slot)
        if self.running is not None:
            for snapshot in self._snapshots_of(slot):
                snapshot.before_rebinding(slot)
            return
        source = self.tape.source_of(tensor)
        self._keep(SavedTensor(slot, next(clock), None, [source], is_rebinding=True))
        if isinstance(source, TapedTensor) and slot.is_state and tensor.stop_gradient:
            source.note_bound_to(slot.name)

    def record_scaling(self, scaler: Any, loss: Tensor, scaled: Tensor) -> None:
        """Note that a GradScaler has made `scaled` from `loss`."""
        taped = self.tape.taped_tensor_of(scaled)
        entry = self.running
        if taped is not None:
            entry = taped.entry
        if entry is not None:
            entry.note_scaling(Scaling(scaler, tensors.detach(loss), self.tape.source_of(loss)))

    # Outermost calls

    def record_layer(
        self, info: LayerInfo | None, call: Callable[..., Any], layer: Layer, args: tuple, kwargs: dict
    ) -> tuple[Entry | None, Any]:
        """Run the outermost call of a layer, and return its entry and its result. An unwatched layer has no `info`."""
        __tracebackhide__ = True
        entry = self._begin_call(None, info, args, kwargs)
        if entry is None:
            return None, call(layer, *args, **kwargs)
        entry.note_call(layer, is_training_call(info, layer))
        observer = self._call_observer()
        run = functools.partial(observer.on_layer, call, layer, args, kwargs)
        try:
            result = self._run(entry, observer, run, info)
        finally:
            if info is not None:
                info.inventory.note_call(entry.time, wrote_to_inputs=entry.has_changed_inputs())
        return entry, result

    def record_composite(self, spec: OpSpec, args: tuple, kwargs: dict) -> tuple[Entry | None, Any]:
        """Run a PyLayer, `paddle.grad` or a compiled function that is outside any layer call.

        It may call watched layers. Return its entry and its result.
        """
        __tracebackhide__ = True
        entry = self._begin_call(spec, None, args, kwargs)
        if entry is None:
            return None, spec.function(*args, **kwargs)
        entry.note_call(None, is_training=entry.execution_state.gradients)
        observer = self._call_observer()
        if spec.attribute == intercept.GRAD:  # a backward inside it is part of it, so only a tracer is told of that
            on_backward = None
            if self.trace is not None:
                on_backward = self.trace.on_backward
            observer = observer.replace(on_backward=on_backward)

        def run() -> Any:
            __tracebackhide__ = True
            if self.trace is not None:
                return self.trace.on_op(spec, args, kwargs)
            return spec.function(*args, **kwargs)

        return entry, self._run(entry, observer, run, None)

    def _begin_call(self, spec: OpSpec | None, info: LayerInfo | None, args: tuple, kwargs: dict) -> Entry | None:
        """Make a call's entry, or return None on an internal error.

        The inputs are copied only for a model that is new, or that has turned out to write to them.
        """
        with suppress_internal_errors("recorder"):
            site = user_site()
            state = current_execution_state().with_random(HostRandomState())
            entry = self.tape.begin(spec, args, kwargs, site, NO_API_CALL, state)
            if info is not None:
                if info.inventory.writes_to_inputs:
                    entry.copy_inputs(WRITE_BYTES)
                elif info.inventory.calls < _TRIAL_CALLS:
                    entry.copy_inputs(_TRIAL_BYTES)
            return entry
        return None

    def _call_observer(self) -> Any:
        """Return the observer for the inside of a call. While there is a tracer, it sees each op and layer first."""
        if self.trace is None:
            return self._observer_in_call
        self.trace.call_layers_with(self._outputs.on_layer)
        return self._observer_in_call.replace(on_op=self.trace.on_op, on_layer=self.trace.on_layer)

    def _run(self, entry: Entry, observer: Observer, run: Callable[[], Any], info: LayerInfo | None) -> Any:
        """Run the entry's call under the observer, and return its result."""
        __tracebackhide__ = True
        self._first_index = len(self._outputs.layers)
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
            snapshot.inventory.note_idle()
        return result

    def _finish_call(self, entry: Entry, result: Any, info: LayerInfo | None) -> None:
        """Put the call's outputs on the tape, and scan them if it is a training call of a watched layer."""
        paths, outputs = _paths_and_tensors(result)
        if info is not None and entry.is_training:
            index = self._outputs.scan_result(info, outputs)
            if index is not None:
                entry.note_outputs(index - self._first_index, paths)
        own_outputs: list[Tensor | None] = []
        for tensor in outputs:
            if is_handed_back(entry, tensor):
                own_outputs.append(None)
            else:
                own_outputs.append(tensor)
        self.tape.finish(entry, own_outputs)

    def _close_span(self, call: Entry | None) -> None:
        """Note which of the layer outputs so far belong to the call, if a watched model has run in it."""
        if call is not None and call.snapshots and call.readings is None:
            self._spans.append(Span(weakref.ref(call), self._first_index, len(self._outputs.layers)))

    def _forget_spans(self) -> None:
        """Forget which outputs belong to which call, since the next output will have index 0 again."""
        self._spans = []
        self._first_index = 0

    # Events inside a call

    def _join(self, inventory: Inventory, layer: Layer) -> None:
        """Copy the state of a watched model that begins to run in the running call, unless it has run there before."""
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
            entry.add_snapshot(snapshot)
            self.last_call = entry
            self._keep(snapshot)
            inventory.note_running(entry.is_training)

    def _keep_unwatched_state(self, state: UnwatchedState, result: Any) -> None:
        """Give the state of an unwatched layer to the running call, or else to the entries that made its result."""
        if self.running is not None:
            self.running.add_unwatched_state(state)
            return
        for tensor in leaves(result, Tensor, OBJECT_LEVELS):
            taped = self.tape.taped_tensor_of(tensor)
            if taped is not None and not taped.entry.is_released:
                taped.entry.add_unwatched_state(state)

    def _on_program(self, parameters: Sequence[Tensor]) -> None:
        """Find the models that a compiled program runs. It hides their layers, but not their weights."""
        self._registry.on_weights(parameters)
        for inventory in self._registry.owners_of(parameters):
            self._join(inventory, inventory.model())

    def _on_collective(self, spec: Collective, args: tuple) -> None:
        written = spec.written(args)
        if not written:
            self._before_write(None)
        for tensor in written:
            self._before_write(tensor)
        if self.running is not None:
            self.running.note_ranks(spec.ranks)

    def _on_infinity(self, value: float) -> None:
        if self.running is not None:
            self.running.note_infinity(value)

    def _before_write(self, tensor: Tensor | None) -> None:
        """Scan the outputs that were put off, and copy the weights and buffers that a write to the tensor changes."""
        self._outputs.flush()
        if self.running is None:
            return
        with suppress_internal_errors("recorder"):
            for slot in self._registry.slots_sharing(tensor):
                slot.layer.inventory.note_write(slot)
                for snapshot in self._snapshots_of(slot):
                    snapshot.before_write(slot, self._state_budget)

    def _snapshots_of(self, slot: TensorSlot) -> list[Snapshot]:
        """Find the running call's snapshot of the model that has the slot, and make it if the call has none yet."""
        assert self.running is not None
        inventory = slot.layer.inventory
        self._join(inventory, slot.layer.ref())
        return [snapshot for snapshot in self.running.snapshots if snapshot.inventory is inventory]

    # The open step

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
        spans = self._spans
        self._forget_spans()
        scanner, layers = self._outputs.take()
        scans = Scans(groups, scanner, layers, spans)
        if calls is None:
            calls = self.calls
        return StepRecord(trigger, scans, self.tape, tuple(calls), tuple(self.writes), roots, seeds, self.trace)

    @property
    def has_training_call(self) -> bool:
        """Return whether a call of the open step still waits for its backward."""
        return any(call.is_training for call in self.calls)

    def forget_calls(self) -> None:
        self.calls = []

    def forget_call(self, call: Entry) -> None:
        self.calls = [other for other in self.calls if other is not call]

    def forget_all_calls_but_the_last(self) -> None:
        """Forget the earlier calls. One whose result is still in use lives on through the tape."""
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

    def end_update(self) -> None:
        """Forget the writes to weights, which the check after an update covers, and allow new copies."""
        self._writes.end_update()
        self._renew_state_budget()
        self._registry.forget_addresses()

    def end_step(self) -> None:
        """Forget the step's calls and writes, and allow new copies."""
        self.calls = []
        self.last_call = None
        self._writes.end_step()
        self._renew_state_budget()
        self._registry.forget_addresses()

    def _renew_state_budget(self) -> None:
        self._state_budget = CopyBudget(_STATE_WRITE_BYTES)

    def release_step(self, spent: Sequence[Entry], trace: Any) -> None:
        """Release the entries and the trace of a backward that has been checked."""
        self.tape.after_backward(spent)
        if trace is not None and trace is not self.trace:
            trace.close()

    def clear(self) -> None:
        """Let go of all that has been recorded, and of the scans that have not been read."""
        self.end_step()
        self._spans = []
        self._sent.clear()
        self.tape.clear()
        if self.trace is not None:
            self.trace.close()
        scanner, _ = self._outputs.take()
        if scanner is not None:
            scanner.close()


def _paths_and_tensors(result: Any) -> tuple[list[str], list[Tensor]]:
    """Return the path of each tensor in a call's result, and those tensors."""
    if type(result) is Tensor:
        return [""], [result]
    paths = []
    outputs = []
    for path, tensor in named_leaves(result, Tensor, "", OBJECT_LEVELS):
        paths.append(path)
        outputs.append(tensor)
    return paths, outputs


def is_training_call(info: LayerInfo | None, layer: Layer) -> bool:
    """Return whether a backward is expected to follow, if the layer is called now."""
    if not execution_state.grad_enabled():
        return False
    if layer.training:
        return True
    if info is None:
        return False
    model = info.inventory.model()
    return model is not None and model.training


def is_handed_back(entry: Entry, tensor: Tensor) -> bool:
    """Return whether an output of a call is one of its arguments, unchanged, and so not the call's work."""
    if not tensor.stop_gradient:
        return False
    source = entry.source_for(tensor)
    return source is not None and source.version == tensors.version(tensor)


# For native/recorder.c
native.share(
    Recorder=Recorder,
    record_op=Recorder.record_op,
    OpSpec=OpSpec,
    current_execution_state=current_execution_state,
    report_internal_error=report_internal_error,
)
native.use_twin_methods(Recorder)
