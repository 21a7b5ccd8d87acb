"""The outermost backward call: the one point in a step where nanwatch waits, and the last before the update."""

from __future__ import annotations

from typing import Any, Callable

from ..diagnose.tape import Entry, Held, ancestors
from ..framework.lane import plain_layer_call, unobserved
from ..report.journal import BACKWARD, DIAGNOSIS, IDLE, STEP
from . import gradients, sinks
from .progress import Progress
from .responder import Responder, trainable
from .subject import Alarm, Subject, set_pass
from .supervisor import Supervisor
from .weights import Change


def on_backward(
    supervisor: Supervisor, run: Callable[[], Any], roots: list[Any], seeds: list[Any], retain_graph: bool
) -> Any:
    __tracebackhide__ = True
    roster, progress = supervisor.roster, supervisor.step().progress
    tracer = progress.tracer
    sources = supervisor.safely(lambda: [progress.tape.source_of(root) for root in roots]) or []
    spent = ancestors(sources, through_gradients=True)
    snapshots = list(progress.snapshots.values())
    involved = roster.still_watched(
        each.subject for each in snapshots + [s for entry in spent for s in entry.snapshots]
    )
    subjects = (
        involved or roster.subjects
    )  # weights can be used with no layer call, so their gradients are checked anyway
    supervisor.safely(_prepare, supervisor.responder, progress, subjects)
    if tracer:
        tracer.call_layer = plain_layer_call
    with unobserved(**(tracer.handlers() if tracer else {})):
        result = tracer.on_backward(run, roots, seeds, retain_graph) if tracer else run()
    try:
        set_pass(subjects, DIAGNOSIS)
        losses = roots if involved else []
        alarm = supervisor.check(subjects, sinks.after_backward, losses, sources, seeds, supervisor.updates)
        _respond(supervisor.responder, alarm, subjects, snapshots, spent)
    finally:
        progress.tape.after_backward(() if retain_graph else spent)
        progress.end_step()
        _count_step(supervisor, subjects)
    return result


def _prepare(responder: Responder, progress: Progress, subjects: list[Subject]) -> None:
    progress.flush()  # outputs that wait for their scan would add to the step's peak memory
    set_pass(subjects, BACKWARD)
    for subject in subjects:
        if subject.gradients_are_stale:
            subject.gradients_are_stale = False
            gradients.clear_non_finite(trainable([subject]))
    if responder.accumulation:
        responder.accumulation.before_backward(trainable(subjects))


def _respond(
    responder: Responder, alarm: Alarm | None, subjects: list[Subject], snapshots: list[Any], spent: list[Entry]
) -> None:
    __tracebackhide__ = True
    ranks = responder.ranks
    synced, ranks.will_sync, ranks.unsettled = ranks.will_sync, False, ranks.exist
    skips = [subject.skips_in_a_row for subject in subjects]
    if ranks.exist and not synced:
        responder.remember(snapshots)
    if synced and subjects:
        responder.meet(alarm, subjects, snapshots, after_all_reduce=True)
    elif alarm:
        # An unwatched model in the same graph has the bad gradients too.
        held = (source.tensor for entry in spent for source in entry.sources if type(source) is Held)
        others = [tensor for tensor in held if tensor.persistable and not tensor.stop_gradient]
        responder.between_meetings(alarm, list({id(each): each for each in trainable(subjects) + others}.values()))
    for subject, before in zip(subjects, skips):
        if subject.skips_in_a_row == before:
            subject.skips_in_a_row = 0


def _count_step(supervisor: Supervisor, subjects: list[Subject]) -> None:
    supervisor.update_is_due = True
    if supervisor.responder.accumulation:
        supervisor.responder.accumulation.forget()
    for subject in subjects:
        weights = supervisor.roster.weights.get(subject)
        if weights and not weights.unchecked:  # if no optimizer reports an update, one made by hand may follow
            weights.unchecked = Change(True, subject.watch.step)
    set_pass(supervisor.roster.subjects, IDLE)
    for subject in supervisor.roster.subjects:
        subject.watch.step += 1
        subject.logbook.journal.now[STEP] = subject.watch.step
