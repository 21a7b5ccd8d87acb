"""Seals the open step: what is scanned at each moment."""

from __future__ import annotations

from typing import Any, Sequence

from ...capture.inventory import Inventory, TensorSlot, bound_tensors
from ...capture.record import ScanGroup, Scans, StepRecord, TensorRole, Trigger
from ...capture.recorder import Recorder, is_handed_back
from ...capture.registry import Registry
from ...capture.tape import OBJECT_LEVELS, Entry, ExternalTensor, Scaling, Source, ancestors
from ...core.sites import user_site
from ...core.trees import named_leaves
from ...diagnose.weight_writes import WeightWrite, WriteKind
from ...framework import fused_shards, intercept, optimizers, tensors
from ...framework.tensors import Tensor
from ...messages import say
from ..model import WatchedModel
from .check import Check

_THE_LOSS = say("harm.loss")


class Graph:
    """What a backward pass runs through, as far as the tape knows it."""

    unwatched: Sequence[Tensor] = ()  # the weights in it that are not watched
    received: Sequence[Tensor] = ()  # the variables in it that came from another rank

    def __init__(self, roots: Sequence[Tensor], recorder: Recorder, registry: Registry) -> None:
        self.roots: list[Source] = list(map(recorder.tape.source_of, roots))
        self.entries = ancestors(self.roots, through_gradients=True)
        self.inventories: dict[Inventory, None] = {}  # the watched models in it, in order
        self.scalings: list[Scaling] = []
        self.has_gaps = False
        sources: list[Source] = []
        for entry in self.entries:
            sources += entry.sources
            if entry.is_released or (entry.is_call and _hides_its_models(entry)):
                self.has_gaps = True
        variables = _variables_among(sources + self.roots)
        if variables:
            self._add_variables(variables, recorder, registry)
        self._add_calls(self.entries)
        if self.has_gaps:
            self._add_calls(recorder.calls)
        if recorder.running is not None:
            self._add_calls([recorder.running])
        if self.has_gaps:
            self.inventories.update({each: None for each in registry.inventories if each.was_called_elsewhere})
        if variables:
            self.inventories.update(dict.fromkeys(registry.owners_of(variables)))

    def _add_variables(self, variables: list[Tensor], recorder: Recorder, registry: Registry) -> None:
        registry.on_weights(variables)
        distinct = {id(each): each for each in variables}.values()
        self.has_gaps |= any(not each.is_leaf for each in distinct)
        self.unwatched = [each for each in distinct if each.persistable and registry.slot_of(each) is None]
        self.received = [each for each in distinct if not each.persistable and recorder.tape.sender_of(each)]

    def _add_calls(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            for snapshot in entry.snapshots:
                self.inventories[snapshot.inventory] = None
            if entry.scaling is not None:
                self.scalings.append(entry.scaling)


def _variables_among(sources: Sequence[Source]) -> list[Tensor]:
    """The tensors from outside the tape that take gradients."""
    return [source.tensor for source in sources if type(source) is ExternalTensor and not source.tensor.stop_gradient]


def _hides_its_models(entry: Entry) -> bool:
    """Where Paddle's compiler gives up on a function, that runs unseen, and no program shows its weights."""
    return not entry.snapshots and entry.spec is not None and entry.spec.attribute == intercept.STATIC


def state_groups(models: Sequence[WatchedModel], calls: Sequence[Entry] = ()) -> list[ScanGroup]:
    """With the weights that `calls` wrote to, as a call does that initialises one from the first batch."""
    groups = []
    for model in models:
        if model.inventory.state:
            slots, found = bound_tensors(model.inventory.state)
            groups.append(ScanGroup(TensorRole.STATE, found, model.inventory, slots))
    for entry in calls:
        for snapshot in entry.snapshots:
            if snapshot.written:
                slots, found = bound_tensors(slot for slot in snapshot.written if not (slot.is_buffer or slot.is_state))
                groups.append(ScanGroup(TensorRole.STATE, found, snapshot.inventory, slots))
    return groups


def gradient_group(inventory: Inventory, slots: Sequence[TensorSlot], parameters: list[Tensor]) -> ScanGroup:
    """Of what `Inventory.trainable` gives."""
    found = tensors.gradients_of(parameters)
    if fused_shards.are_in_use():
        found = list(map(fused_shards.gradient_part, parameters, found))
    if not tensors.holds_only_tensors(found):
        slots = [slot for slot, gradient in zip(slots, found) if gradient is not None]
        found = [gradient for gradient in found if gradient is not None]
    return ScanGroup(TensorRole.GRADIENT, found, inventory, slots)


def after_backward(
    recorder: Recorder,
    graph: Graph,
    roots: list[Tensor],
    seeds: list[Tensor | None],
    trained: Sequence[WatchedModel],
    models: list[WatchedModel],
) -> Check:
    """`trained` are the models whose gradients may have changed, and `models` also those whose state may have."""
    groups, sent = [], recorder.take_sent(graph.roots)
    if graph.scalings:  # a scaled loss may overflow by design; what counts is the loss before scaling
        losses, sources = [each.loss for each in graph.scalings], [each.source for each in graph.scalings]
        groups.append(ScanGroup(TensorRole.MEASURED, [optimizers.scale_of(graph.scalings[-1].scaler)]))
    else:
        losses, sources = roots, graph.roots
        if recorder.trace is None:  # to free the graph takes long, and must not wait for a late stop
            losses = list(map(recorder.tape.value_of, sources, roots))
    is_watched = graph.inventories or any(entry.snapshots for entry in ancestors(graph.roots))  # if only by its values
    if is_watched and not sent:
        groups.append(ScanGroup(TensorRole.LOSS, losses, names=[_THE_LOSS] * len(losses), sources=sources))
    groups += state_groups(models, recorder.calls)
    parameters = list(graph.unwatched)
    for model in trained:
        slots, trainable = model.inventory.trainable()
        groups.append(gradient_group(model.inventory, slots, trainable))
        parameters += trainable
    for tensor in graph.received:
        gradient = tensors.gradient_of(tensor)
        if gradient is not None:
            groups.append(
                ScanGroup(
                    TensorRole.SENT_BACK, [gradient], names=[say("harm.sent_back")], sources=[ExternalTensor(tensor)]
                )
            )
    case = Check(recorder.seal(Trigger.BACKWARD, groups, graph.roots, seeds), models)
    case.parameters, case.trained, case.spent = parameters, trained, graph.entries
    case.scaler = graph.scalings[-1].scaler if graph.scalings else None
    case.received, case.sent = graph.received, sent
    case.spans_threads = graph.has_gaps and any(each.was_called_elsewhere and each.state for each in graph.inventories)
    return case


def after_grad(
    recorder: Recorder, registry: Registry, models: list[WatchedModel], weights: list[Tensor], gradients: list[Tensor]
) -> Check:
    """A weight's gradient is as harmful from `paddle.grad` as from `backward`."""
    slots = [registry.slot_of(weight) for weight in weights]
    sources = [recorder.tape.source_of(gradient) for gradient in gradients]
    groups = [ScanGroup(TensorRole.GRADIENT, gradients, None, slots, sources=sources), *state_groups(models)]
    return Check(recorder.seal(Trigger.GRAD, groups, sources), models)


def after_evaluation(recorder: Recorder, models: list[WatchedModel], entry: Entry | None, result: Any) -> Check:
    """With no loss, the output stands in for it. Without `entry`, it is that of a method that is no layer call."""
    named = named_leaves(result, Tensor, "", OBJECT_LEVELS)
    outputs = {path: tensor for path, tensor in named if entry is None or not is_handed_back(entry, tensor)}
    sources = [recorder.tape.taped_tensor_of(tensor) or ExternalTensor(tensor) for tensor in outputs.values()]
    groups = [
        ScanGroup(TensorRole.OUTPUT, list(outputs.values()), models[0].inventory, names=list(outputs), sources=sources)
    ]
    calls = [] if entry is None else [entry]
    if entry is None or any(snapshot.may_change for snapshot in entry.snapshots):
        groups += state_groups(models, calls)
    record = recorder.seal(Trigger.EVALUATION, groups, sources, calls=[*recorder.calls, *calls])
    return Check(record, models)


def without_backward(recorder: Recorder, models: list[WatchedModel]) -> Check:
    """Calls that have not reached a backward can still have harmed running statistics."""
    return Check(recorder.seal(Trigger.CALLS, state_groups(models, recorder.calls)), models)


def apart(trigger: Trigger, recorder: Recorder, groups: Sequence[ScanGroup]) -> StepRecord:
    """For scans that have nothing to do with the open step's calls."""
    return StepRecord(trigger, Scans(groups), recorder.tape, writes=tuple(recorder.writes))


def before_update(
    recorder: Recorder,
    models: list[WatchedModel],
    groups: Sequence[ScanGroup],
    parameters: list[Tensor],
    is_meeting: bool,
) -> Check:
    """Where ranks meet, a skip drops all of the models' gradients: sharding gives the optimizer only some."""
    case = Check(apart(Trigger.UPDATE, recorder, groups), models)
    case.parameters, case.site = parameters, user_site()
    case.is_meeting, case.update = is_meeting, models[0].updates
    case.change = WeightWrite(WriteKind.UNSEEN, case.step)  # a write that was seen has had a scan of its own
    if is_meeting:
        case.parameters = [*parameters, *(weight for model in models for weight in model.inventory.trainable()[1])]
    return case


def after_change(recorder: Recorder, model: WatchedModel, groups: Sequence[ScanGroup], change: WeightWrite) -> Check:
    case = Check(apart(Trigger.WEIGHTS, recorder, groups), [model])
    case.change = change
    return case
