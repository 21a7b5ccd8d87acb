"""What happens to a fault in this process: it is filed, the policy is asked, the step is undone, the user is told."""

from __future__ import annotations

import contextlib
import time

from ..doctor.installation import instant_findings
from ..errors import NonFiniteError, warn
from ..report import console, folder, wording
from ..report.bundle import Contents, write_bundle, write_report
from .files import Files
from .subject import Alarm

_MAX_BUNDLES = 20  # for faults at a place that already has one

UNTOUCHED = "Weights, running statistics and optimizer state are as they were before this step."


def file_fault(alarm: Alarm, files: Files) -> None:
    """Complete the fault and write its bundle, before anything else can go wrong."""
    subject, diagnosis, fault = alarm.subject, alarm.diagnosis, alarm.diagnosis.fault
    journal = subject.logbook.journal
    fault.rank, fault.time, fault.last_checkpoint = folder.rank(), time.time(), journal.note.last_checkpoint
    with contextlib.suppress(Exception):
        fault.position = subject.position()
        fault.lead_up = subject.logbook.lead_up()
        fault.findings = instant_findings(fault.device) if fault.verdict == "device" else []
    options = subject.options
    if (
        fault.place in subject.places
        and options.on_fault != "raise"
        and (options.on_fault == "warn" or subject.bundles >= _MAX_BUNDLES)
    ):
        return
    subject.bundles += 1
    contents = Contents(diagnosis.call, diagnosis.target, diagnosis.batch, journal.meta.environment)
    name = f"step{fault.step}-rank{fault.rank}"
    try:
        write_bundle(
            files.folder(subject.out_dir).path, name, fault, contents, options.bundle_limit, options.bundle_data
        )
    except OSError as error:
        files.complain(subject.out_dir, error)
    except Exception as error:
        fault.notes.append(f"Its bundle could not be written ({type(error).__name__}).")
    diagnosis.call, diagnosis.batch = None, {}


def choose_action(alarm: Alarm) -> str:
    subject, fault = alarm.subject, alarm.diagnosis.fault
    action = "raise" if alarm.kind == "save" else subject.options.action_for(fault)
    if action != "skip" or alarm.kind == "evaluation":
        return action
    if alarm.kind == "weights" or fault.phase == "parameter":
        fault.notes.append("The weights themselves are harmed, which skipping cannot mend.")
    elif subject.skips_in_a_row >= subject.options.max_skips:
        fault.notes.append(f"Giving up after {subject.skips_in_a_row} skipped steps in a row (max_skips).")
    else:
        return action
    return "raise"


def undo_state(alarm: Alarm) -> None:
    for snapshot in reversed(alarm.snapshots):
        snapshot.rewind_state()


def _describe_state(alarm: Alarm, action: str) -> str:
    fault = alarm.diagnosis.fault
    if action == "warn":
        return "The run goes on unchanged, as on_fault asks; its weights may now be ruined."
    if alarm.kind == "save":
        return "Nothing was written: the file is as it was."
    if fault.phase == "optimizer":
        return "This update has already been applied: unlike any other stop, weights or optimizer state are harmed."
    if fault.phase == "parameter":
        return "This step has changed nothing; the value was there before it."
    lost = [key for owner, key in alarm.harmed_state if all(item.name != key for item in owner.inventory.copied)]
    if lost:
        return f"Weights and optimizer state are as before this step. Too large to undo: {', '.join(lost[:3])}."
    return f"This batch was skipped. {UNTOUCHED}" if action == "skip" and alarm.kind != "evaluation" else UNTOUCHED


def record(alarm: Alarm, action: str, many_ranks: bool) -> None:
    subject, fault = alarm.subject, alarm.diagnosis.fault
    fault.action, fault.state = action, fault.state or _describe_state(alarm, action)
    if fault.path and fault.rank == folder.rank():
        with contextlib.suppress(OSError):
            write_report(fault)
    is_new = fault.place not in subject.places
    subject.places.add(fault.place)
    if action == "warn":
        subject.excused = alarm.kind == "backward"
        for owner, key in alarm.harmed_state:
            owner.known_bad.add(key)
    if action == "skip" and alarm.kind != "evaluation":
        subject.skips_in_a_row += 1
    if is_new or action != "warn":
        subject.watch.faults.append(fault)
    if is_new or action == "raise":
        console.announce(fault, many_ranks)
    if action == "skip" or (action == "warn" and is_new):
        warn(
            wording.inert(wording.headline(fault, many_ranks))
            + (". The batch was skipped." if action == "skip" else ".")
        )


def stop(alarm: Alarm, many_ranks: bool) -> None:
    __tracebackhide__ = True
    error = NonFiniteError(wording.message(alarm.diagnosis.fault, many_ranks), alarm.diagnosis.fault)
    if alarm.subject.after_stop:
        alarm.subject.after_stop(error)
    raise error
