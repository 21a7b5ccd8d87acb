"""Runs taped entries again under a tracer, and checks each against what the real step computed.

The rules of a replay:
1. State is rewound to what the entries saw, inside a sandbox that restores it afterwards.
2. A call is believed only if each layer output has the magnitude and the kinds of non-finite value that were scanned.
3. A result is believed only if it equals the real one, where the real one still exists.
4. Where a result is not believed, later entries continue from the real one. Blame stops there, and names no op.
5. State that was loaded between two entries is written back as it was, and does not depend on the ops before it.
"""

from __future__ import annotations

import contextlib
import sys
import time
from types import FrameType
from typing import Any, Hashable, Iterator, NamedTuple, Sequence

import paddle

from ..capture.inventory import LayerInfo
from ..capture.registry import Registry
from ..capture.tape import OBJECT_LEVELS, Entry, ExternalArray, ExternalTensor, Source, TapedTensor, external_tensors
from ..core.paddle_errors import plain_cause
from ..core.trees import leaves, substitute
from ..framework import fleet, intercept, tensors
from ..framework.layers import Layer, parameters_of
from ..framework.names import fresh_names
from ..framework.observers import ReplayRefused, observing, unobserved
from ..framework.ops import outs_in
from ..framework.tensors import Tensor
from ..messages import say
from .changes import StepChange
from .graph import Value
from .matching import are_equal, first_mismatch
from .partners import Partners
from .sandbox import inventories_of, layers_of, rewound_by, sandbox
from .tracer import Tracer
from .values import Keep


class ReplayFailure(NamedTuple):
    """Says why an entry is not believed."""

    reason: str
    layer: LayerInfo | None = None  # the first layer that was non-finite in the step, and different in the replay
    values: Sequence[Value] = ()  # the replay's outputs of the first layer that differed


class Unreplayable(Exception):
    """A part of the step could not be run again, or gave a different result."""

    def __init__(self, failure: ReplayFailure) -> None:
        self.failure = failure


@contextlib.contextmanager
def replayed(
    entries: Sequence[Entry],
    registry: Registry,
    keep: Keep,
    handed_over: Sequence[TapedTensor] = (),
    partners: Partners | None = None,
    change: StepChange | None = None,
) -> Iterator[Playback]:
    """Run the forward work of the entries again, and yield the replay. After the block, the program is as it was.

    `handed_over` are results that reach a later call through an attribute or a closure, and not as its arguments.
    With a `change` the replay is meant to differ from the step, and is not checked against it.
    """
    inventories = inventories_of(entries)
    arguments = [entry.arguments for entry in entries if entry.is_call]
    with contextlib.ExitStack() as stack:
        stack.enter_context(intercept.intercepting())
        stack.enter_context(unobserved())
        stack.enter_context(_whole_weights(layers_of(inventories), partners))
        stack.enter_context(sandbox(inventories, rewound_by(entries), arguments))
        tracer = Tracer(registry.layers, keep=keep, partners=partners, change=change)
        try:
            playback = Playback(tracer, registry, handed_over)
            playback.run(entries)
            yield playback
        finally:
            tracer.close()


def _whole_weights(layers: Sequence[Layer], partners: Partners | None) -> contextlib.AbstractContextManager:
    """Return a block in which the weights that sharding stage 3 has split across ranks are whole."""
    group = fleet.stage3_group(layers)
    if group is None:
        return contextlib.nullcontext()
    if partners is None:
        raise ReplayRefused(say("refused.collective"))
    weights = fleet.WholeWeights(layers, group)
    partners.synchronize(group.ranks, "weights")
    return weights.in_place()


class Playback:
    """Runs one replay, and knows its counterpart of each tensor of the real step."""

    def __init__(self, tracer: Tracer, registry: Registry, handed_over: Sequence[TapedTensor]) -> None:
        self.tracer = tracer
        self.began = time.monotonic()
        self.failures: dict[Entry, ReplayFailure] = {}  # the entries that are not believed, oldest first

        self._registry = registry
        self._handed_over = handed_over
        self._outputs: dict[Entry, list[Tensor]] = {}  # of the entries that are believed
        self._results: list[Any] = []  # keeps alive the tensors that a layer's result hides, as a closure does
        self._resolved: dict[Hashable, Tensor] = {}
        self._rewound_storages: set[int] = set()
        self._loaded: dict[Entry, list[tuple[Tensor, Tensor]]] = {}  # what each load wrote to, and the values it left
        self._mesh_ranks: list[int] = []  # the ranks that share the step's distributed tensors

    def run(self, entries: Sequence[Entry]) -> None:
        """Rewind the state to before the entries, and run each of them."""
        self._mesh_ranks = _mesh_ranks_of(entries)
        self._synchronize_mesh("forward")
        for entry in reversed(entries):
            self._rewind(entry)
        with self._traced(sys._getframe()):
            for entry in entries:
                first_op = len(self.tracer.ops)
                failure = self._replay_entry(entry)
                if failure is not None:
                    self.failures[entry] = failure
                    for op in self.tracer.ops[first_op:]:
                        op.mark_as_doubtful(failure.reason)

    def backward(self, roots: Sequence[Source], seeds: Sequence[Tensor | None]) -> None:
        """Run backward from the replay's counterparts of the roots. Raise Unreplayable if it fails."""
        self.tracer.end_entries()
        self._synchronize_mesh("backward")
        root_gradients = None
        if seeds:
            root_gradients = list(seeds)
        try:
            with self._traced(sys._getframe()):
                root_tensors = [self.resolve(root) for root in roots]
                paddle.autograd.backward(root_tensors, root_gradients)
        except (Unreplayable, ReplayRefused):
            raise
        except Exception as error:
            if error is self.tracer.broken:  # this one is a failure of the tracer, and not of the step
                raise
            raise Unreplayable(_failure_from(error)) from None

    def _synchronize_mesh(self, purpose: str) -> None:
        """Wait for the ranks that share distributed tensors with this one.

        Ops on such tensors communicate from C++, so the ranks can only check on each other before each pass.
        """
        partners = self.tracer.partners
        if self._mesh_ranks and partners is not None:
            partners.synchronize(self._mesh_ranks, f"{purpose} after {len(self.failures)} failures")

    @contextlib.contextmanager
    def _traced(self, frame: FrameType) -> Iterator[None]:
        """Show the tracer the ops of a block, which runs in `frame`. Afterwards, raise any error of the tracer."""
        self.tracer.ignore_callers_of(frame)
        with observing(self.tracer.observer, is_replay=True), fresh_names():
            yield
        if self.tracer.broken:
            raise self.tracer.broken

    # State

    def _rewind(self, entry: Entry) -> None:
        """Undo what an entry wrote (rule 1). All later entries must have been rewound already."""
        if entry.is_load:  # its tensors now hold just what it loaded
            targets = [source.tensor for source in entry.copied_sources()]
            self._loaded[entry] = [(tensor, tensors.copy_of(tensor)) for tensor in targets]
        for snapshot in entry.snapshots:
            snapshot.restore()
        for tensor, memory in entry.written:
            if memory is not None:
                tensors.restore_memory(tensor, memory)
        for source in entry.copied_sources():
            tensors.overwrite(source.tensor, source.content)
            self._rewound_storages.add(tensors.storage(source.tensor))

    def _restore_state_for(self, entry: Entry) -> None:
        """Give the models the state that they had just before an entry.

        State that the replay itself has made non-finite stays, so that blame can follow it from call to call.
        """
        values = self.tracer.values
        for snapshot in entry.snapshots:
            if not any(values.was_made_non_finite(tensor) for tensor in snapshot.present_tensors()):
                with self._untraced_write(snapshot.targets()):
                    snapshot.restore()
            snapshot.prepare_for_replay()
            for tensor, _ in snapshot.weights.values():
                values.of(tensor)  # once the weight is known, a write through `.data` or a view is traced to it

    def _repeat_load(self, entry: Entry) -> None:
        """Write back what a load wrote (rule 5)."""
        for tensor, loaded in self._loaded[entry]:
            with self._untraced_write([tensor]):
                tensors.overwrite(tensor, loaded)

    @contextlib.contextmanager
    def _untraced_write(self, targets: Sequence[Tensor]) -> Iterator[None]:
        """Wrap a block that overwrites state, and make the trace forget the targets that it changed.

        Otherwise the next op that reads one would seem to have made whatever is new in it.
        """
        values = self.tracer.values
        with unobserved():
            before = []
            for tensor in targets:
                if values.knows(tensor):
                    before.append((tensor, tensors.copy_of(tensor), values.copy_kept(tensor)))
            yield
            for tensor, earlier, kept_copies in before:
                if not are_equal(earlier, tensor):
                    values.forget(tensor, kept_copies)

    # Entries

    def _replay_entry(self, entry: Entry) -> ReplayFailure | None:
        """Run one entry and check it. Return why it is not believed, or None if it is."""
        if entry.is_released:
            return ReplayFailure(say("unknown.released", place=_place_of(entry)))
        if entry.is_load:
            self._repeat_load(entry)
            return None

        first_output = len(self.tracer.layer_outputs)
        try:
            outputs = self._run_entry(entry)
        except Unreplayable as error:
            return error.failure
        except (Exception, ReplayRefused) as error:
            if entry.is_finished:
                return _failure_from(error)
            outputs = []  # the real call had not returned either, so the trace up to here is the evidence

        if entry.readings and self.tracer.change is None:  # rule 2
            mismatch = first_mismatch(entry.readings, self.tracer.layer_outputs[first_output:])
            if mismatch is not None:
                return ReplayFailure(say("unknown.not_reproduced"), mismatch.layer, mismatch.values)

        self._outputs[entry] = outputs
        self.tracer.finish_entry(entry, outputs)
        for taped in self._handed_over:
            if taped.entry is entry:
                self._hand_over(taped)
        return None

    def _run_entry(self, entry: Entry) -> list[Tensor]:
        """Run the op or the layer call of an entry, and return its output tensors."""
        with unobserved():
            args, kwargs = self._arguments_for(entry)
            self._restore_state_for(entry)
            model = None
            if entry.site is not None:
                model = self._registry.model_running(entry.site.code)
            self.tracer.begin_entry(entry, model)
        with entry.execution_state.resumed():
            if entry.spec is not None:
                result = self.tracer.on_op(entry.spec, args, kwargs)
            else:
                layer = _layer_of(entry)
                if layer is None:
                    raise Unreplayable(ReplayFailure(say("unknown.model_gone")))
                result = layer(*args, **kwargs)
                self._results.append(result)
        if entry.spec is not None and not entry.is_call:
            return [*entry.spec.results(args, result), *outs_in(kwargs)]
        return leaves(result, Tensor, OBJECT_LEVELS)

    def _arguments_for(self, entry: Entry) -> tuple[tuple, dict]:
        """Return the args and kwargs of an entry, with the replay's counterpart of each tensor and array."""
        object_levels = 0
        if entry.is_call:
            object_levels = OBJECT_LEVELS
        return substitute(entry.arguments, (ExternalTensor, TapedTensor, ExternalArray), self.resolve, object_levels)

    def _hand_over(self, taped: TapedTensor) -> None:
        """Make later ops use the replay's result where the program passes them the real one."""
        tensor = taped()
        if tensor is None:
            return
        result = self.resolve(taped)
        # If the shapes differ, the op wrote to a part of the tensor. That part is in the tensor's memory already.
        if result.shape == tensor.shape:
            self.tracer.add_stand_in(tensor, result)

    # The replay's counterparts of the real step's tensors

    def resolve(self, source: Source | ExternalArray) -> Any:
        """Return the replay's counterpart of an argument of the real step. Raise Unreplayable if it has none."""
        if isinstance(source, ExternalArray):
            array = source.as_it_was()
            if array is None:
                raise Unreplayable(ReplayFailure(say("unknown.array_changed")))
            return array
        key = self._key_of(source)
        if key not in self._resolved:
            with unobserved():
                if isinstance(source, TapedTensor):
                    self._resolved[key] = self._resolve_taped(source)
                else:
                    self._resolved[key] = self._resolve_external(source)
        return self._resolved[key]

    def output_of(self, taped: TapedTensor) -> Tensor:
        """Return what the replay computed for a taped tensor, whether or not that equals the real result."""
        outputs = self._outputs.get(taped.entry)
        if outputs is None:
            if taped.entry in self.failures:
                raise Unreplayable(self.failures[taped.entry])
            raise Unreplayable(ReplayFailure(say("unknown.unseen")))
        if taped.index >= len(outputs):
            raise Unreplayable(ReplayFailure(say("unknown.not_reproduced")))
        return outputs[taped.index]

    def _key_of(self, source: Source) -> Hashable:
        """Return a key that is equal for two sources that stand for the same tensor."""
        if isinstance(source, TapedTensor):
            return (source.entry, source.index)
        tensor = source.tensor
        # `weight.grad` is a new object each time, so memory that the entries write to is known by its address.
        address = tensors.address(tensor)
        if address and self._was_rewound(tensor) and not self._is_model_state(tensor):
            return (address, tuple(tensor.shape), tensor.stop_gradient)
        return (id(tensor), source.version)

    def _was_rewound(self, tensor: Tensor) -> bool:
        return tensors.storage(tensor) in self._rewound_storages

    def _is_model_state(self, tensor: Tensor) -> bool:
        return self._registry.slot_of(tensor) is not None

    def _resolve_taped(self, taped: TapedTensor) -> Tensor:
        """Return the replay's result if it is believed, and otherwise a stand-in for the real one (rule 4)."""
        real = taped.real_value()
        if real is not None and self.tracer.values.has_overwritten(real):
            real = None
        try:
            return self._believed_output(taped, real)
        except Unreplayable as error:
            if real is None:
                raise
            stand_in = self.tracer.values.alias(real, self._with_change(real), opaque=error.failure.reason)
            stand_in.stop_gradient = not taped.is_differentiable
            return stand_in

    def _believed_output(self, taped: TapedTensor, real: Tensor | None) -> Tensor:
        """Return the replay's result. Raise Unreplayable if it should equal the real one and does not (rule 3)."""
        output = self.output_of(taped)
        if real is None or self.tracer.change is not None or are_equal(output, real):
            return output
        failure = self.failures.setdefault(taped.entry, ReplayFailure(say("unknown.not_reproduced")))
        raise Unreplayable(failure)

    def _resolve_external(self, external: ExternalTensor) -> Tensor:
        """Return what the replay uses for a tensor that came from outside the tape."""
        tensor = external.tensor
        values = self.tracer.values
        if tensor.persistable or not tensors.address(tensor) or self._is_model_state(tensor):
            return tensor
        if id(tensor) in self.tracer.stand_ins:
            return self.tracer.stand_ins[id(tensor)]
        if external.has_changed and not self._was_rewound(tensor):
            return values.alias(tensor, tensors.copy_of(tensor), opaque=say("unknown.overwritten"))
        if tensor.is_leaf:
            return values.alias(tensor, self._with_change(tensor))
        equal_result = self._find_equal_result(tensor)
        if equal_result is not None:
            return equal_result
        return values.alias(tensor, opaque=say("unknown.unseen"))

    def _with_change(self, tensor: Tensor) -> Tensor:
        """Apply the trial's change, if there is one, to a tensor that enters the step."""
        if self.tracer.change is None:
            return tensor
        return self.tracer.change.change_input(tensor)

    def _find_equal_result(self, tensor: Tensor) -> Tensor | None:
        """Find a differentiable result of the replay that equals a tensor of the real step.

        A model can give out a result through an attribute or a hook. The replay has then given out an equal one.
        """
        for candidate in self.tracer.values.alive():
            if candidate.stop_gradient or candidate.is_leaf:
                continue
            if are_equal(candidate, tensor):
                return candidate
        return None


def _mesh_ranks_of(entries: Sequence[Entry]) -> list[int]:
    """List the ranks that share the distributed tensors which the entries use."""
    weights: list[Any] = []
    for layer in layers_of(inventories_of(entries)):
        weights.extend(parameters_of(layer).values())
    used = [*leaves(weights, Tensor), *external_tensors(entries)]
    return sorted(fleet.mesh_ranks(used))


def _failure_from(error: BaseException) -> ReplayFailure:
    """Describe an exception that the replay raised."""
    if isinstance(error, ReplayRefused):
        return ReplayFailure(error.args[0])
    return ReplayFailure(say("unknown.replay_failed", error=plain_cause(error)))


def _layer_of(entry: Entry) -> Layer | None:
    """Return the layer that an entry calls, or None if it calls none or the layer no longer exists."""
    if entry.layer is None:
        return None
    return entry.layer()


def _place_of(entry: Entry) -> str:
    """Name an entry's op or layer class, with its line if that is known."""
    if entry.spec is not None:
        name = entry.spec.name
    else:
        name = type(_layer_of(entry)).__name__
    if entry.site is None:
        return name
    return f"{name} ({entry.site})"
