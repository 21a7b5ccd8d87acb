"""Runs taped entries again under a tracer, and checks each against what the real step computed.

The rules of a replay:
1. State is rewound to what the entries met, inside a sandbox that puts it back.
2. A call is believed only if each layer output has the magnitude and the kinds of non-finite value that were scanned.
3. A result is believed only if it equals the real one, where that is still to be had.
4. Where a result is not believed, later entries go on from the real one. Blame stops there, and names no op.
5. State that was loaded between two entries is put in as it was, and owes nothing to the ops before.
"""

from __future__ import annotations

import contextlib
import sys
import time
from collections import defaultdict, deque
from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np
import paddle

from ..capture.inventory import LayerInfo
from ..capture.record import LayerReadings
from ..capture.registry import Registry
from ..capture.tape import OBJECT_LEVELS, Entry, ExternalArray, ExternalTensor, Source, TapedTensor, external_tensors
from ..core.trees import leaves, substitute
from ..errors import brief
from ..framework import execution_state, fleet, intercept, tensors
from ..framework.layers import Layer, parameters_of
from ..framework.observers import ReplayRefused, observing, unobserved
from ..framework.ops import outs_in
from ..framework.tensors import Tensor
from ..messages import say
from ..scan.choose import scan_now
from ..scan.readings import NOT_MEASURED
from .changes import Change
from .graph import Value, tolerance_of
from .partners import Partners
from .sandbox import inventories_of, layers_of, rewound_by, sandbox
from .tracer import Tracer
from .values import Keep

_COMPARED_BYTES = 1 << 20  # a larger result is compared by its scan alone


class Failure(NamedTuple):
    """Why an entry is not believed. `layer` is the first that was non-finite in the step and not so in the replay."""

    reason: str
    layer: LayerInfo | None = None
    values: Sequence[Value] = ()


class Unreplayable(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


@contextlib.contextmanager
def replayed(
    entries: Sequence[Entry],
    registry: Registry,
    keep: Keep,
    handed_over: Sequence[TapedTensor] = (),
    partners: Partners | None = None,
    change: Change | None = None,
) -> Iterator[Playback]:
    """The entries' forward work, run again. On leaving, the program is as it was.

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
        tracer = Tracer(registry.layers, keep=keep)
        tracer.partners, tracer.change = partners, change
        try:
            playback = Playback(tracer, registry, handed_over)
            playback.run(entries)
            yield playback
        finally:
            tracer.close()


def _whole_weights(layers: Sequence[Layer], partners: Partners | None) -> contextlib.AbstractContextManager:
    group = fleet.stage3_group(layers)
    if group is None:
        return contextlib.nullcontext()
    if partners is None:
        raise ReplayRefused(say("refused.collective"))
    weights = fleet.WholeWeights(layers, group)
    partners.meet(group.ranks, "weights")
    return weights.in_place()


class Playback:
    """One replay. `failures` holds the entries that it does not believe, oldest first."""

    def __init__(self, tracer: Tracer, registry: Registry, handed_over: Sequence[TapedTensor]) -> None:
        self.tracer, self._registry, self._handed_over = tracer, registry, handed_over
        self.began = time.monotonic()
        self.failures: dict[Entry, Failure] = {}
        self._outputs: dict[Entry, list[Tensor]] = {}
        self._returned: list[Any] = []  # keeps alive the tensors that a result hides, as a closure does
        self._resolved: dict[Any, Tensor] = {}
        self._rewound: set[int] = set()  # storages
        self._loaded: dict[Entry, list[tuple[Tensor, Tensor]]] = {}  # what each load wrote to, and the values it left
        self._mesh: list[int] = []

    def run(self, entries: Sequence[Entry]) -> None:
        weights = [each for layer in layers_of(inventories_of(entries)) for each in parameters_of(layer).values()]
        self._mesh = sorted(fleet.mesh_ranks([*leaves(weights, Tensor), *external_tensors(entries)]))
        self._meet_mesh("forward")
        for entry in reversed(entries):
            self._rewind(entry)
        with self._traced():
            for entry in entries:
                first_op = len(self.tracer.ops)
                failure = self._attempt(entry)
                if failure is not None:
                    self.failures[entry] = failure
                    for op in self.tracer.ops[first_op:]:
                        op.doubt = failure.reason

    def backward(self, roots: Sequence[Source], seeds: Sequence[Tensor | None]) -> None:
        self.tracer.site = self.tracer.layer = None
        self._meet_mesh("backward")
        try:
            with self._traced():
                paddle.autograd.backward([self.resolve(root) for root in roots], list(seeds) or None)
        except (Unreplayable, ReplayRefused):
            raise
        except Exception as error:
            if error is self.tracer.broken:
                raise
            raise Unreplayable(Failure(say("unknown.replay_failed", error=brief(error)))) from None

    def _meet_mesh(self, purpose: str) -> None:
        """Ops on distributed tensors talk from C++, so their ranks can meet only before each pass."""
        if self._mesh and self.tracer.partners is not None:
            self.tracer.partners.meet(self._mesh, f"{purpose} after {len(self.failures)} failures")

    @contextlib.contextmanager
    def _traced(self) -> Iterator[None]:
        self.tracer.boundary = sys._getframe(2)
        with observing(self.tracer.observer, is_replay=True), execution_state.fresh_names():
            yield
        if self.tracer.broken:
            raise self.tracer.broken

    def _rewind(self, entry: Entry) -> None:
        if entry.is_load:  # all that came after it has been rewound
            self._loaded[entry] = [(each.tensor, tensors.copy_of(each.tensor)) for each in entry.copied_sources()]
        for snapshot in entry.snapshots:
            snapshot.restore()
        for tensor, memory in entry.written:
            if memory is not None:
                tensors.restore_memory(tensor, memory)
        for source in entry.copied_sources():
            tensors.overwrite(source.tensor, source.content)
            self._rewound.add(tensors.storage(source.tensor))

    def _attempt(self, entry: Entry) -> Failure | None:
        if entry.is_released:
            return Failure(say("unknown.released", place=_place_of(entry)))
        if entry.is_load:
            for tensor, values in self._loaded[entry]:
                with self._behind_the_tracer([tensor]):
                    tensors.overwrite(tensor, values)
            return None
        first_output = len(self.tracer.layer_outputs)
        try:
            outputs = self._run_entry(entry)
        except Unreplayable as error:
            return error.failure
        except (Exception, ReplayRefused) as error:
            if entry.is_finished:
                refused = isinstance(error, ReplayRefused)
                return Failure(error.args[0] if refused else say("unknown.replay_failed", error=brief(error)))
            outputs = []  # the real call had not returned either, and its trace so far is the evidence
        failure = None
        if entry.readings and self.tracer.change is None:
            failure = _first_disagreement(entry.readings, self.tracer.layer_outputs[first_output:])
        if failure is None:
            self._outputs[entry] = outputs
            for link in self._handed_over:
                if link.entry is entry:
                    self._hand_over(link)
        return failure

    def _hand_over(self, link: TapedTensor) -> None:
        """Have later ops use the replay's result. A write to a part of a tensor is in that tensor's memory already."""
        tensor = link()
        if tensor is None:
            return
        result = self.resolve(link)
        if result.shape == tensor.shape:
            self.tracer.stand_ins[id(tensor)] = result

    def _run_entry(self, entry: Entry) -> list[Tensor]:
        levels = OBJECT_LEVELS if entry.is_call else 0
        with unobserved():
            args, kwargs = substitute(
                entry.arguments, (ExternalTensor, TapedTensor, ExternalArray), self.resolve, levels
            )
            self._set_the_stage(entry)
        with entry.execution_state.resumed():
            if entry.spec is not None:
                result = self.tracer.on_op(entry.spec, args, kwargs)
            else:
                layer = entry.layer and entry.layer()
                if layer is None:
                    raise Unreplayable(Failure(say("unknown.model_gone")))
                result = layer(*args, **kwargs)
                self._returned.append(result)
        if entry.spec is not None and not entry.is_call:
            return [*entry.spec.results(args, result), *outs_in(kwargs)]
        return leaves(result, Tensor, OBJECT_LEVELS)

    def _set_the_stage(self, entry: Entry) -> None:
        """State that the replay itself has made non-finite stays, so that blame can follow it from call to call."""
        for snapshot in entry.snapshots:
            if not any(map(self.tracer.values.was_made_non_finite, snapshot.present_tensors())):
                with self._behind_the_tracer(snapshot.targets()):
                    snapshot.restore()
            snapshot.prepare_for_replay()
            for tensor, _ in snapshot.weights.values():  # so that a write through `.data` or a view is traced to it
                self.tracer.values.of(tensor)
        self.tracer.site, self.tracer.entry = entry.site, entry
        self.tracer.layer = entry.site and self._registry.model_running(entry.site.code)

    @contextlib.contextmanager
    def _behind_the_tracer(self, targets: Sequence[Tensor]) -> Iterator[None]:
        """For a block that overwrites state. An op that read it next would seem to have made whatever is new in it."""
        values = self.tracer.values
        with unobserved():
            known = [(each, tensors.copy_of(each), values.copy_kept(each)) for each in filter(values.knows, targets)]
            yield
            for tensor, earlier, kept in known:
                if not _are_equal(earlier, tensor):
                    values.start_afresh(tensor, kept)

    def resolve(self, source: Source | ExternalArray) -> Any:
        """The replay's counterpart of an argument of the real step."""
        if isinstance(source, ExternalArray):
            array = source.as_it_was()
            if array is None:
                raise Unreplayable(Failure(say("unknown.array_changed")))
            return array
        key = self._key_of(source)
        if key not in self._resolved:
            with unobserved():
                self._resolved[key] = self._result(source) if isinstance(source, TapedTensor) else self._leaf(source)
        return self._resolved[key]

    def output_of(self, link: TapedTensor) -> Tensor:
        """What the replay gave for a link, whether or not that equals the real result."""
        if link.entry not in self._outputs:
            raise Unreplayable(self.failures.get(link.entry) or Failure(say("unknown.unseen")))
        if link.index >= len(self._outputs[link.entry]):
            raise Unreplayable(Failure(say("unknown.not_reproduced")))
        return self._outputs[link.entry][link.index]

    def _key_of(self, source: Source) -> Any:
        """`weight.grad` is a new object each time, so memory that the entries write to goes by its address."""
        if isinstance(source, TapedTensor):
            return (source.entry, source.index)
        tensor = source.tensor
        if (
            tensors.address(tensor)
            and tensors.storage(tensor) in self._rewound
            and self._registry.slot_of(tensor) is None
        ):
            return (tensors.address(tensor), tuple(tensor.shape), tensor.stop_gradient)
        return (id(tensor), source.version)

    def _result(self, link: TapedTensor) -> Tensor:
        real = link.real_value()
        try:
            replayed = self.output_of(link)
            if real is None or self.tracer.change is not None or _are_equal(replayed, real):
                return replayed
            self.failures.setdefault(link.entry, Failure(say("unknown.not_reproduced")))
            raise Unreplayable(self.failures[link.entry])
        except Unreplayable as error:
            if real is None:
                raise
            stand_in = self.tracer.values.alias(real, self._changed(real), opaque=error.failure.reason)
            stand_in.stop_gradient = not link.is_differentiable
            return stand_in

    def _leaf(self, held: ExternalTensor) -> Tensor:
        tensor, values = held.tensor, self.tracer.values
        if tensor.persistable or not tensors.address(tensor) or self._registry.slot_of(tensor) is not None:
            return tensor
        if id(tensor) in self.tracer.stand_ins:
            return self.tracer.stand_ins[id(tensor)]
        if held.has_changed and tensors.storage(tensor) not in self._rewound:
            return values.alias(tensor, tensors.copy_of(tensor), say("unknown.overwritten"))
        if tensor.is_leaf:
            return values.alias(tensor, self._changed(tensor))
        twin = self._twin(tensor)
        return values.alias(tensor, opaque=say("unknown.unseen")) if twin is None else twin

    def _changed(self, tensor: Tensor) -> Tensor:
        return tensor if self.tracer.change is None else self.tracer.change.given(tensor)

    def _twin(self, tensor: Tensor) -> Tensor | None:
        """A model can hand out a result through an attribute or a hook. The replay has then handed out an equal one."""
        for candidate in self.tracer.values.alive():
            if not (candidate.stop_gradient or candidate.is_leaf) and _are_equal(candidate, tensor):
                return candidate
        return None


def _place_of(entry: Entry) -> str:
    name = entry.spec.name if entry.spec else type(entry.layer and entry.layer()).__name__
    return f"{name} ({entry.site})" if entry.site else name


def _are_equal(replayed: Tensor, real: Tensor) -> bool:
    if (replayed.shape, replayed.dtype) != (real.shape, real.dtype):
        return False
    readings = scan_now([replayed, real])
    tolerance = tolerance_of(tensors.name_of_dtype(real.dtype))
    if tensors.size_of(real) > _COMPARED_BYTES:
        same_peak = abs(readings.peaks[0] - readings.peaks[1]) <= tolerance * readings.peaks[1]
        return same_peak and readings.bad.get(0) == readings.bad.get(1)
    with np.errstate(all="ignore"):
        ours, theirs = tensors.to_host(replayed).data, tensors.to_host(real).data
        return ours.shape == theirs.shape and np.allclose(ours, theirs, 0, tolerance * readings.peaks[1], True)


def _first_disagreement(real: LayerReadings, replayed: list[tuple[LayerInfo, list[Value]]]) -> Failure | None:
    """The scan passes over some outputs, so each that it read is looked for among the replay's, in order."""
    remaining: dict[LayerInfo, deque[Value]] = defaultdict(deque)
    for layer, values in replayed:
        remaining[layer].extend(values)
    turned_bad = {layer for layer, values in remaining.items() if any(value.bad for value in values)}
    readings = real.readings
    for slot, layer in enumerate(real.layers):
        candidates, passed = remaining[layer], []
        while candidates and readings.kinds[slot] != NOT_MEASURED:
            passed.append(candidates.popleft())
            if passed[-1].agrees_with(readings.peaks[slot], readings.bad.get(slot)):
                break
        else:
            if readings.kinds[slot] != NOT_MEASURED:
                return Failure(say("unknown.not_reproduced"), layer if slot in readings.bad else None, passed)
    if (turned_bad & set(real.layers)) - {layer for layer, _ in real.flagged()}:
        return Failure(say("unknown.not_reproduced"))
    return None
