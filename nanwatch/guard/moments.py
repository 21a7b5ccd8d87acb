"""Seals the open step: what is scanned at each moment."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

from ..capture.inventory import Inventory, present
from ..capture.record import Group, Moment, Scans, Sink, StepRecord
from ..capture.recorder import Recorder, is_handed_back
from ..capture.registry import Registry
from ..capture.tape import OBJECT_LEVELS, Entry, Held, Scaling, Source, ancestors, held_tensors
from ..core.sites import user_site
from ..core.trees import named_leaves
from ..framework import intercept, optimizers, tensors
from ..framework.tensors import Tensor
from ..messages import say
from .case import Case
from .models import WatchedModel
from .weights import Change

_THE_LOSS = say("harm.loss")


class Graph(NamedTuple):
    """What a backward pass runs through, as far as the tape knows it."""

    roots: list[Source]
    entries: list[Entry]
    inventories: list[Inventory]  # the watched models in it
    strangers: list[Tensor]  # the weights in it that are not watched
    has_gaps: bool
    scalings: list[Scaling]
    received: list[Tensor]  # the variables in it that came from another rank


def graph_behind(roots: Sequence[Tensor], recorder: Recorder, registry: Registry) -> Graph:
    sources = [recorder.tape.source_of(root) for root in roots]
    entries = ancestors(sources, through_gradients=True)
    held = [*held_tensors(entries), *(source.tensor for source in sources if type(source) is Held)]
    variables = [tensor for tensor in held if not tensor.stop_gradient]
    registry.on_weights(variables)
    has_gaps = any(not tensor.is_leaf for tensor in variables) or any(map(_hides_its_models, entries))
    calls = [*entries, *recorder.calls] if has_gaps else entries
    if recorder.running is not None:
        calls = [*calls, recorder.running]
    called = [snapshot.inventory for entry in calls for snapshot in entry.snapshots]
    if has_gaps:
        called += [inventory for inventory in registry.inventories if inventory.was_called_elsewhere]
    inventories = list(dict.fromkeys([*called, *registry.owners_of(variables)]))
    strangers = {id(each): each for each in variables if each.persistable and registry.item_of(each) is None}
    scalings = [entry.scaling for entry in calls if entry.scaling]
    received = {id(each): each for each in variables if not each.persistable and recorder.tape.sender_of(each)}
    return Graph(sources, entries, inventories, list(strangers.values()), has_gaps, scalings, list(received.values()))


def _hides_its_models(entry: Entry) -> bool:
    """Where Paddle's compiler gives up on a function, that runs unseen, and no program shows its weights."""
    is_compiled = entry.spec is not None and entry.spec.attribute == intercept.STATIC
    return entry.is_released or (is_compiled and not entry.snapshots)


def state_groups(models: Sequence[WatchedModel]) -> list[Group]:
    groups = []
    for model in models:
        if model.inventory.state:
            items, found = present(model.inventory.state)
            groups.append(Group(Sink.STATE, found, model.inventory, items))
    return groups


def gradient_group(inventory: Inventory) -> Group:
    items, parameters = inventory.trainable()
    found = tensors.gradients_of(parameters)
    if not tensors.holds_only_tensors(found):
        items = [item for item, gradient in zip(items, found) if gradient is not None]
        found = [gradient for gradient in found if gradient is not None]
    return Group(Sink.GRADIENT, found, inventory, items)


def _written_weight_groups(calls: Sequence[Entry]) -> list[Group]:
    """A call can write to a weight, as one that is initialised from the first batch."""
    groups = []
    for snapshot in (snapshot for entry in calls for snapshot in entry.snapshots if snapshot.written):
        items, found = present(item for item in snapshot.written if not (item.is_buffer or item.is_state))
        groups.append(Group(Sink.STATE, found, snapshot.inventory, items))
    return groups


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
    is_watched = graph.inventories or any(entry.snapshots for entry in ancestors(graph.roots))  # if only by its values
    if is_watched and not sent:
        groups.append(Group(Sink.LOSS, losses, names=[_THE_LOSS] * len(losses), sources=sources))
    groups += state_groups(models) + _written_weight_groups(recorder.calls)
    groups += [gradient_group(model.inventory) for model in trained]
    for tensor in graph.received:
        gradient = tensors.gradient_of(tensor)
        if gradient is not None:
            groups.append(Group(Sink.SENT_BACK, [gradient], names=[say("harm.sent_back")], sources=[Held(tensor)]))
    record = recorder.seal(Moment.BACKWARD, groups, graph.roots, seeds)
    scaler = graph.scalings[-1].scaler if graph.scalings else None
    case = Case(record, models, models[0].step, scaler=scaler, received=graph.received, sent=sent)
    case.spans_threads = graph.has_gaps and any(each.was_called_elsewhere and each.state for each in graph.inventories)
    return case


def after_grad(
    recorder: Recorder, registry: Registry, models: list[WatchedModel], weights: list[Tensor], gradients: list[Tensor]
) -> Case:
    """A weight's gradient is as harmful from `paddle.grad` as from `backward`."""
    items = [registry.item_of(weight) for weight in weights]
    sources = [recorder.tape.source_of(gradient) for gradient in gradients]
    groups = [Group(Sink.GRADIENT, gradients, None, items, sources=sources), *state_groups(models)]
    return Case(recorder.seal(Moment.GRAD, groups, sources), models, models[0].step)


def after_evaluation(recorder: Recorder, models: list[WatchedModel], entry: Entry | None, result: Any) -> Case:
    """With no loss, the output stands in for it. Without `entry`, it is that of a method that is no layer call."""
    named = named_leaves(result, Tensor, "", OBJECT_LEVELS)
    outputs = {path: tensor for path, tensor in named if entry is None or not is_handed_back(entry, tensor)}
    sources = [recorder.tape.link_of(tensor) or Held(tensor) for tensor in outputs.values()]
    groups = [Group(Sink.OUTPUT, list(outputs.values()), models[0].inventory, names=list(outputs), sources=sources)]
    calls = [] if entry is None else [entry]
    if entry is None or any(snapshot.may_change for snapshot in entry.snapshots):
        groups += state_groups(models) + _written_weight_groups(calls)
    record = recorder.seal(Moment.EVALUATION, groups, sources, calls=[*recorder.calls, *calls])
    return Case(record, models, models[0].step)


def without_backward(recorder: Recorder, models: list[WatchedModel]) -> Case:
    """Calls that have not reached a backward can still have harmed running statistics."""
    groups = state_groups(models) + _written_weight_groups(recorder.calls)
    return Case(recorder.seal(Moment.CALLS, groups), models, models[0].step)


def apart(moment: Moment, recorder: Recorder, groups: Sequence[Group]) -> StepRecord:
    """For scans that have nothing to do with the open step's calls."""
    return StepRecord(moment, Scans(groups), recorder.tape, writes=tuple(recorder.writes))


def before_update(
    recorder: Recorder, models: list[WatchedModel], groups: Sequence[Group], parameters: list[Tensor], is_meeting: bool
) -> Case:
    """Where ranks meet, a skip drops all of the models' gradients: sharding gives the optimizer only some."""
    case = Case(apart(Moment.UPDATE, recorder, groups), models, models[0].step, parameters, site=user_site())
    case.is_meeting, case.update = is_meeting, models[0].updates
    if is_meeting:
        case.parameters = [*parameters, *(weight for model in models for weight in model.inventory.trainable()[1])]
    return case


def after_change(recorder: Recorder, model: WatchedModel, groups: Sequence[Group], change: Change) -> Case:
    return Case(apart(Moment.WEIGHTS, recorder, groups), [model], model.step, change=change)
