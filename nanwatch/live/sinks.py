"""The moments at which a step is checked, and what counts as harm at each."""

from __future__ import annotations

import math
import weakref
from typing import Any, Callable, Sequence

from ..diagnose.incident import Sink
from ..diagnose.tape import Entry, Held, Link
from ..framework import optimizers, tensors
from ..framework.tensors import Tensor
from ..scan.choose import scan_now
from ..scan.readings import Readings
from ..trees import leaves, named_leaves
from .checks import Check, frames_of
from .inventory import Item
from .scaling import Overflows
from .subject import Alarm, Subject

_overflows: weakref.WeakKeyDictionary[Any, Overflows] = weakref.WeakKeyDictionary()

WeightsFirst = Callable[[bool], "Alarm | None"]  # bad weights explain all that follows; True asks for a fresh scan


def _gradients(subject: Subject) -> tuple[list[Item], list[Any]]:
    items, parameters = subject.inventory.trainable()
    found = tensors.gradients_of(parameters)
    if tensors.holds_only_tensors(found):
        return items, found
    return [item for item, each in zip(items, found) if each is not None], [each for each in found if each is not None]


def after_backward(
    check: Check, roots: list[Any], sources: list[Held | Link], seeds: list[Any], updates: int, weights: WeightsFirst
) -> Alarm | None:
    """`roots` is empty if the loss is not known to descend from a watched model."""
    progress = check.progress
    # A scaled loss may overflow by design. What counts is the loss before scaling.
    losses = [loss for _, loss in progress.scaled] if progress.scaled and roots else roots
    scaler = progress.scaled[-1][0] if progress.scaled else None
    loose = [*losses, optimizers.active_scale(scaler)] if scaler else losses
    gradients = [_gradients(subject) for subject in check.subjects]
    groups = [check.state_tensors(), *(found for _, found in gradients)]
    if not loose and not any(groups):
        return weights(False)
    readings, starts = progress.read(groups, loose)

    scale = readings.scalars[starts[0] + len(losses)] if scaler else None
    loss = readings.scalars[starts[0]] if losses else math.nan
    for subject, (items, _), start in zip(check.subjects, gradients, starts[2:]):
        logbook = subject.logbook
        offset = len(logbook.columns)
        logbook.enter([offset + item.layer.column for item in items], start, readings)
        logbook.end_row(subject.watch.step, loss, scale)

    sinks = [check.value_sink("the loss", loss) for slot, loss in enumerate(losses, starts[0]) if slot in readings.bad]
    sinks += check.state_sinks(readings, starts[1])
    harmed = _gradient_sinks(readings, gradients, starts[2:]) if readings.bad else []
    collapse = None
    if scaler and scale is not None and not sinks:
        tracker = _overflows.setdefault(scaler, Overflows())
        if harmed:
            collapse = tracker.overflowed(scale, updates, optimizers.overflows_per_decrease(scaler))
        else:
            tracker.healthy(scale)
        harmed = harmed if collapse else []

    alarm = weights(bool(sinks or harmed))
    if alarm:
        alarm.snapshots = check.snapshots
    for group in (sinks, harmed):
        alarm = alarm or (check.alarm("backward", group, progress.calls, sources, seeds) if group else None)
    if alarm and collapse:
        alarm.diagnosis.fault.notes.append(collapse)
    if not alarm and progress.flagged:
        check.after_healthy_step(progress.calls, sources)
    return alarm


def _gradient_sinks(readings: Readings, gradients: list[tuple[list[Item], list[Any]]], starts: list[int]) -> list[Sink]:
    """Last layer first, which is nearest to where a bad gradient began."""
    return [
        Sink(f"the gradient of {item.name}", gradient, parameter=item.fetch(), layer=item.layer)
        for (items, found), start in zip(gradients, starts)
        for slot, (item, gradient) in enumerate(zip(items, found), start)
        if slot in readings.bad
    ][::-1]


def after_evaluation(check: Check, entry: Entry, result: Any, weights: WeightsFirst) -> Alarm | None:
    """With no loss, the model's output stands in for it. An argument that is handed back is not its work."""
    progress, subject = check.progress, check.subjects[0]
    given = {id(source() if isinstance(source, Link) else source.tensor) for source in entry.sources}
    outputs = [tensor for tensor in leaves(result, Tensor) if id(tensor) not in given]
    changes_state = entry.training or any(item.is_buffer for _, item, _ in check.state)
    check.state = check.state if changes_state else []
    if not outputs and not check.state:
        return weights(False)
    earlier = len(progress.flagged)
    readings, starts = progress.read([check.state_tensors()], outputs, log=bool(progress.calls))
    sinks = check.state_sinks(readings, starts[1])
    bad = [(tensor, readings.bad[slot]) for slot, tensor in enumerate(outputs, starts[0]) if slot in readings.bad]
    # Masked logits are as non-finite in every batch as in the first, which a replay has looked into.
    signature = (entry.site, tuple(counts[1] > 0 for _, counts in bad), frozenset(entry.flagged))
    if bad and not subject.known_bad and (signature not in subject.explained or any(counts[0] for _, counts in bad)):
        names = {id(tensor): name for name, tensor in named_leaves(result, Tensor, "the model's output")}
        positions = {id(tensor): index for index, tensor in enumerate(leaves(result, Tensor))}
        for tensor, _ in sorted(bad, key=lambda pair: not pair[1][0]):
            sinks.append(Sink(names[id(tensor)], tensor, progress.tape.link(tensor, entry, positions[id(tensor)])))
    calls = [*progress.calls, entry] if any(sink.fetch_state for sink in sinks) else [entry]
    alarm = weights(bool(sinks)) or (check.alarm("evaluation", sinks, calls) if sinks else None)
    if not alarm:
        subject.explained.update([signature] if bad else [])
        if entry.flagged:
            check.after_healthy_step([entry])
    progress.flagged = progress.flagged if progress.calls else progress.flagged[:earlier]
    return alarm


def after_grad(check: Check, inputs: Sequence[Any], results: Sequence[Any], weights: WeightsFirst) -> Alarm | None:
    """A parameter's gradient is as harmful from `paddle.grad` as from `backward`."""
    items = {id(item.fetch()): item for subject in check.subjects for item in subject.inventory.parameters}
    pairs = [
        (items[id(tensor)], result)
        for tensor, result in zip(inputs, results)
        if id(tensor) in items and result is not None
    ]
    if not pairs or check.progress.scaled:
        return None
    readings, starts = check.progress.read([[result for _, result in pairs]])
    harmed = [pair for slot, pair in enumerate(pairs, starts[1]) if slot in readings.bad]
    sinks = [check.value_sink(f"the gradient of {item.name}", result) for item, result in harmed[::-1]]
    return weights(bool(sinks)) or (check.alarm("forward", sinks, check.progress.calls) if sinks else None)


def without_backward(check: Check, weights: WeightsFirst) -> Alarm | None:
    """Forward calls that have not reached a backward can still have harmed running statistics."""
    if not check.state and check.progress.sheet is None:
        return weights(False)
    readings, starts = check.progress.read([check.state_tensors()])
    sinks = check.state_sinks(readings, starts[1])
    return weights(False) or (check.alarm("forward", sinks, check.progress.calls) if sinks else None)


def after_exception(check: Check, error: BaseException) -> Alarm | None:
    """A metric, or the user's own check, may have met the NaN before a backward call could."""
    progress, call = check.progress, check.progress.last_call
    if call is None:
        return None
    check.frames = frames_of(error)
    alive = [(tensor, link) for tensor, link in progress.tape.alive() if link.entry.time >= call.time][:16]
    if isinstance(error, SystemExit):  # it may well be a healthy end, so only what looks like a loss counts
        alive = [(tensor, link) for tensor, link in alive if link.differentiable and math.prod(tensor.shape) == 1]
    readings, starts = (
        progress.read([], [tensor for tensor, _ in alive], log=False) if alive or progress.sheet else (None, [0])
    )
    bad = readings.bad if readings else {}
    sinks = [
        Sink("a result of the step", tensor, link)
        for slot, (tensor, link) in enumerate(alive, starts[0])
        if slot in bad
    ]
    if not sinks and isinstance(error, SystemExit):
        return None
    if not sinks and not call.finished:
        local = [
            value for frame in check.frames[:8] for value in list(frame.f_locals.values()) if isinstance(value, Tensor)
        ]
        local = [tensor for tensor in local if tensors.has_memory(tensor)]
        sinks = [Sink("the code that raised", local[slot]) for slot in scan_now(local).bad][:1] if local else []
    if not sinks and any(has_nan or info not in info.subject.usually_flagged for info, has_nan in progress.flagged):
        sinks = [Sink("a layer's output", None)]
    alarm = check.alarm("forward", sinks, [*progress.calls, call]) if sinks else None
    return None if alarm is None or alarm.diagnosis.intended else alarm
