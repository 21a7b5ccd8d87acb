"""Makes a fault known: its bundle, its report, the watch's list, and the exception."""

from __future__ import annotations

import contextlib
import functools
import logging
import socket
import time
from types import FrameType
from typing import Sequence

from ..capture.record import TensorRole, Trigger
from ..core.sites import stack_frames
from ..doctor.installation import instant_findings
from ..errors import NonFiniteError
from ..fault import Fault
from ..framework import fleet
from ..messages import say
from ..report import console, repro, wording
from ..report.notices import log, suppress_internal_errors
from ..storage import folder
from ..storage.bundle import Contents, samples_for_a_file, write_bundle, write_report
from ..storage.ledger import Line
from .checks.check import Check
from .exit.files import Files
from .model import WatchedModel
from .policy import Action
from .undo.log import Undone

_MAX_BUNDLES = 20  # for faults at a place that already has one


def file_fault(case: Check, files: Files, many_ranks: bool, frames: Sequence[FrameType] = ()) -> None:
    """Complete the fault and write its bundle, so that the user's policy can look at both."""
    model, diagnosis = case.owner, case.diagnosis
    assert diagnosis is not None
    fault, journal, options = diagnosis.fault, model.history.journal, model.options
    fault.rank, fault.time, fault.last_checkpoint = folder.rank(), time.time(), journal.note.last_checkpoint
    fault.notes += case.notes
    if fault.trials:
        model.advice[fault.place, fault.cause.kind] = fault.advice
    fault.advice = model.advice.get((fault.place, fault.cause.kind), fault.advice)
    with suppress_internal_errors("report"):
        fault.position = model.loop.position(frames or list(stack_frames()))
        if many_ranks:
            fault.mesh, fault.host, fault.card = fleet.place_in_mesh(), socket.gethostname(), fleet.card()
            fault.update, fault.micro_batch = case.update, case.micro_batch
        fault.lead_up = model.history.lead_up()
        fault.findings = instant_findings(fault.device) if fault.verdict == "device" else []
    if _needs_bundle(model, fault):
        model.bundles += 1
        script = functools.partial(repro.script, diagnosis.call, diagnosis.target, fault)
        contents = Contents(diagnosis.call, diagnosis.target, diagnosis.batch, journal.meta.environment, script)
        parent, name = files.folder(model.out_dir).path, f"step{fault.step}-rank{fault.rank}"
        with suppress_internal_errors("bundle"):
            try:
                write_bundle(parent, name, fault, contents, options.bundle_limit, options.bundle_data)
            except OSError as error:
                files.complain(model.out_dir, error)
    diagnosis.call, diagnosis.batch = None, {}


def _needs_bundle(model: WatchedModel, fault: Fault) -> bool:
    policy = model.options.policy_for(fault)
    if fault.place not in model.places or policy == "raise":
        return True
    return policy != "warn" and model.bundles < _MAX_BUNDLES


def describe_state(case: Check, undone: Undone, weights_have_moved: bool) -> str:
    """What became of the weights, from what the undo did and then measured."""
    if case.action is Action.WARN:
        is_state_clean = not case.fault.training and all(
            harm.role in (TensorRole.OUTPUT, TensorRole.LOSS) for harm in case.harms
        )
        return say("state.evaluation" if is_state_clean else "state.unchanged")
    if case.trigger is Trigger.SAVE:
        return say("state.not_saved")
    if case.fault.phase == "optimizer":
        return say("state.update_applied")
    if case.fault.phase == "parameter" and case.trigger is Trigger.UPDATE:
        return say("state.not_updated")
    if case.fault.phase == "parameter" and case.is_last_look:
        return say("state.still_there")
    if case.fault.phase == "parameter":
        return say("state.there_before")
    if undone.harmed:
        return say("state.still_harmed", names=", ".join(undone.harmed[:3]))
    if weights_have_moved:
        return say("state.closure")
    if undone.uncopied:
        state = say("state.uncopied", names=", ".join(undone.uncopied[:3]))
    elif case.spans_threads:
        state = say("state.other_thread")
    else:
        state = say("state.earlier_calls" if undone.keeps_earlier_calls else "state.untouched")
    if undone.unwatched:
        state = say("state.unwatched", state=state, names=list(undone.unwatched[:3]))
    if case.action is Action.RAISE:
        return state
    return say("state.skipped" if is_a_skip(case) else "state.returned", state=state)


def is_a_skip(case: Check) -> bool:
    """A call that has returned its result cannot be skipped, only undone."""
    return case.action is Action.SKIP and case.trigger not in (Trigger.EVALUATION, Trigger.CALLS)


def announce(case: Check, files: Files, many_ranks: bool) -> None:
    model, fault = case.owner, case.fault
    assert case.action is not None
    fault.action = "warn" if case.action is Action.SKIP and not is_a_skip(case) else case.action.value
    is_new = fault.place not in model.places
    model.places.add(fault.place)
    if is_new or case.action is not Action.WARN:
        for each in dict.fromkeys([model, *case.deciders]):
            _add_fault(each, case)
    with suppress_internal_errors("report"):
        if fault.path and fault.rank == folder.rank():
            with contextlib.suppress(OSError):
                write_report(fault, model.options.bundle_data)
        if fault.rank == folder.rank() and case.action is not Action.RAISE:
            model.fault_counts.ledger = files.list_fault(model.out_dir, _line_for(fault, model.options.bundle_data))
        if is_new or case.action is Action.RAISE:
            console.announce(fault, many_ranks)
            log(logging.ERROR if case.action is Action.RAISE else logging.WARNING, wording.message(fault, many_ranks))
        if is_a_skip(case):
            model.fault_counts.add_skip(wording.headline(fault, many_ranks))
            model.history.board.add("skips", model.fault_counts.skipped, fault.step)
        elif case.action is not Action.RAISE:
            model.fault_counts.add_passed(wording.headline(fault, many_ranks), is_new)


def _line_for(fault: Fault, with_data: bool) -> Line:
    samples = samples_for_a_file(fault, with_data)
    where = (fault.op, fault.file, fault.line)
    return Line(fault.step, fault.action, fault.rank, fault.training, fault.position, *where, samples)


def _add_fault(model: WatchedModel, case: Check) -> None:
    """A call in eval mode is reported as it returns. If a backward from it follows, the two are one fault."""
    times = {entry.time for entry in case.own_entries()}
    if model.last_returned and not times.isdisjoint(model.last_returned) and model.watch.faults:
        model.watch.faults.pop()
    model.watch.faults.append(case.fault)
    was_returned = case.action is Action.SKIP and not is_a_skip(case)
    model.last_returned = times if was_returned else set()


def stop(case: Check, many_ranks: bool) -> None:
    __tracebackhide__ = True
    message = f"{case.fault.kind} at step {case.fault.step}"
    with suppress_internal_errors("report"):
        message = wording.message(case.fault, many_ranks)
    error = NonFiniteError(message, case.fault)
    try:
        if case.owner.on_stop:
            case.owner.on_stop(case.owner, error)
        if case.owner.after_stop:
            case.owner.after_stop(error)
        raise error
    finally:
        del error  # or its traceback would hold it through this frame, and a caught stop would keep its rescue open
