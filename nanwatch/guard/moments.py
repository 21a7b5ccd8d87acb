"""Seals the open step: what is scanned at each moment."""

from __future__ import annotations

from typing import Any, Sequence

from ..capture.inventory import Inventory, Item, present
from ..capture.record import Group, Moment, Scans, Sink, StepRecord
from ..capture.recorder import Recorder, is_handed_back
from ..capture.registry import Registry
from ..capture.tape import OBJECT_LEVELS, Entry, Held, Scaling, Source, ancestors
from ..core.sites import user_site
from ..core.trees import named_leaves
from ..framework import fused_shards, intercept, optimizers, tensors
from ..framework.tensors import Tensor
from ..messages import say
from .case import Case
from .models import WatchedModel
from .weights import Change, ChangeKind

_THE_LOSS = say("harm.loss")


class Graph:
    """What a backward pass runs through, as far as the tape knows it."""

    strangers: Sequence[Tensor] = ()  # the weights in it that are not watched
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
        self.strangers = [each for each in distinct if each.persistable and registry.item_of(each) is None]
        self.received = [each for each in distinct if not each.persistable and recorder.tape.sender_of(each)]

    def _add_calls(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            for snapshot in entry.snapshots:
                self.inventories[snapshot.inventory] = None
            if entry.scaling is not None:
                self.scalings.append(entry.scaling)


def _variables_among(sources: Sequence[Source]) -> list[Tensor]:
    """The tensors from outside the tape that take gradients."""
    return [source.tensor for source in sources if type(source) is Held and not source.tensor.stop_gradient]


def _hides_its_models(entry: Entry) -> bool:
    """Where Paddle's compiler gives up on a function, that runs unseen, and no program shows its weights."""
    return not entry.snapshots and entry.spec is not None and entry.spec.attribute == intercept.STATIC


def state_groups(models: Sequence[WatchedModel], calls: Sequence[Entry] = ()) -> list[Group]:
    """With the weights that `calls` wrote to, as a call does that initialises one from the first batch."""
    groups = []
    for model in models:
        if model.inventory.state:
            items, found = present(model.inventory.state)
            groups.append(Group(Sink.STATE, found, model.inventory, items))
    for entry in calls:
        for snapshot in entry.snapshots:
            if snapshot.written:
                items, found = present(item for item in snapshot.written if not (item.is_buffer or item.is_state))
                groups.append(Group(Sink.STATE, found, snapshot.inventory, items))
    return groups


def gradient_group(inventory: Inventory, items: Sequence[Item], parameters: list[Tensor]) -> Group:
    """Of what `Inventory.trainable` gives."""
    found = tensors.gradients_of(parameters)
    if fused_shards.are_in_use():
        found = list(map(fused_shards.gradient_part, parameters, found))
    if not tensors.holds_only_tensors(found):
        items = [item for item, gradient in zip(items, found) if gradient is not None]
        found = [gradient for gradient in found if gradient is not None]
    return Group(Sink.GRADIENT, found, inventory, items)


def after_backward(
    recorder: Recorder,
    graph: Graph,
    roots: list[Tensor],
    seeds: list[Tensor | None],
    trained: Sequence[WatchedModel],
    models: list[WatchedModel],
) -> Case:
    """`trained` are the models whose gradients may have changed, and `models` also those whose state may have."""
    groups, sent = [], recorder.take_sent(graph.roots)
    if graph.scalings:  # a scaled loss may overflow by design; what counts is the loss before scaling
        losses, sources = [each.loss for each in graph.scalings], [each.source for each in graph.scalings]
        groups.append(Group(Sink.MEASURED, [optimizers.scale_of(graph.scalings[-1].scaler)]))
    else:
        losses, sources = roots, graph.roots
        if recorder.trace is None:  # to free the graph takes long, and must not wait for a late stop
            losses = list(map(recorder.tape.value_of, sources, roots))
    is_watched = graph.inventories or any(entry.snapshots for entry in ancestors(graph.roots))  # if only by its values
    if is_watched and not sent:
        groups.append(Group(Sink.LOSS, losses, names=[_THE_LOSS] * len(losses), sources=sources))
    groups += state_groups(models, recorder.calls)
    parameters = list(graph.strangers)
    for model in trained:
        items, trainable = model.inventory.trainable()
        groups.append(gradient_group(model.inventory, items, trainable))
        parameters += trainable
    for tensor in graph.received:
        gradient = tensors.gradient_of(tensor)
        if gradient is not None:
            groups.append(Group(Sink.SENT_BACK, [gradient], names=[say("harm.sent_back")], sources=[Held(tensor)]))
    case = Case(recorder.seal(Moment.BACKWARD, groups, graph.roots, seeds), models)
    case.parameters, case.trained, case.spent = parameters, trained, graph.entries
    case.scaler = graph.scalings[-1].scaler if graph.scalings else None
    case.received, case.sent = graph.received, sent
    case.spans_threads = graph.has_gaps and any(each.was_called_elsewhere and each.state for each in graph.inventories)
    return case


def after_grad(
    recorder: Recorder, registry: Registry, models: list[WatchedModel], weights: list[Tensor], gradients: list[Tensor]
) -> Case:
    """A weight's gradient is as harmful from `paddle.grad` as from `backward`."""
    items = [registry.item_of(weight) for weight in weights]
    sources = [recorder.tape.source_of(gradient) for gradient in gradients]
    groups = [Group(Sink.GRADIENT, gradients, None, items, sources=sources), *state_groups(models)]
    return Case(recorder.seal(Moment.GRAD, groups, sources), models)


def after_evaluation(recorder: Recorder, models: list[WatchedModel], entry: Entry | None, result: Any) -> Case:
    """With no loss, the output stands in for it. Without `entry`, it is that of a method that is no layer call."""
    named = named_leaves(result, Tensor, "", OBJECT_LEVELS)
    outputs = {path: tensor for path, tensor in named if entry is None or not is_handed_back(entry, tensor)}
    sources = [recorder.tape.link_of(tensor) or Held(tensor) for tensor in outputs.values()]
    groups = [Group(Sink.OUTPUT, list(outputs.values()), models[0].inventory, names=list(outputs), sources=sources)]
    calls = [] if entry is None else [entry]
    if entry is None or any(snapshot.may_change for snapshot in entry.snapshots):
        groups += state_groups(models, calls)
    record = recorder.seal(Moment.EVALUATION, groups, sources, calls=[*recorder.calls, *calls])
    return Case(record, models)


def without_backward(recorder: Recorder, models: list[WatchedModel]) -> Case:
    """Calls that have not reached a backward can still have harmed running statistics."""
    return Case(recorder.seal(Moment.CALLS, state_groups(models, recorder.calls)), models)


def apart(moment: Moment, recorder: Recorder, groups: Sequence[Group]) -> StepRecord:
    """For scans that have nothing to do with the open step's calls."""
    return StepRecord(moment, Scans(groups), recorder.tape, writes=tuple(recorder.writes))


def before_update(
    recorder: Recorder, models: list[WatchedModel], groups: Sequence[Group], parameters: list[Tensor], is_meeting: bool
) -> Case:
    """Where ranks meet, a skip drops all of the models' gradients: sharding gives the optimizer only some."""
    case = Case(apart(Moment.UPDATE, recorder, groups), models)
    case.parameters, case.site = parameters, user_site()
    case.is_meeting, case.update = is_meeting, models[0].updates
    case.change = Change(ChangeKind.UNSEEN, case.step)  # a write that was seen has had a scan of its own
    if is_meeting:
        case.parameters = [*parameters, *(weight for model in models for weight in model.inventory.trainable()[1])]
    return case


def after_change(recorder: Recorder, model: WatchedModel, groups: Sequence[Group], change: Change) -> Case:
    case = Case(apart(Moment.WEIGHTS, recorder, groups), [model])
    case.change = change
    return case
