"""Makes a fault known: through its bundle, its report, the watch's list, and the exception."""

from __future__ import annotations

import contextlib
import functools
import math
import socket
import time
from types import FrameType
from typing import Sequence

from ..diagnose.incident import Diagnosis
from ..diagnose.sample_names import add_users_names
from ..doctor.installation import installation_problems
from ..errors import NonFiniteError
from ..fault import Fault
from ..framework import fleet, optimizers
from ..messages import say
from ..report import console, fault_report, repro, wording
from ..report.notices import log, suppress_internal_errors
from ..storage import folder
from ..storage.bundle import Contents, samples_for_a_file, write_bundle, write_report
from ..storage.fault_list import ListedFault
from .checks.check import CheckResult, Sync
from .exit.files import Files
from .model import WatchedModel
from .outcome import Outcome
from .policy import UNDO_AND_WARN


class Publisher:
    """Writes and prints the faults of a session."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._names_ranks = False

    def name_ranks(self) -> None:
        """Say from now on which rank each fault is from."""
        self._names_ranks = True

    def file_fault(self, result: CheckResult, frames: Sequence[FrameType]) -> None:
        """Complete the fault and write its bundle, so that the user's policy can look at both."""
        assert result.diagnosis is not None
        model = result.owner
        fault = result.fault
        if fault.time:  # it was filed before its rollback was postponed
            return
        fault.rank = folder.rank()
        fault.time = time.time()
        fault.notes += result.notes
        fault.advice = model.fault_log.best_advice(fault)
        add_users_names(fault, model.options.describe_sample)
        with suppress_internal_errors("report"):
            fault.position = model.attachment.loop.position(frames)
            if self._names_ranks:
                _add_place_in_job(fault, result.check.sync)
            _add_lead_up(fault, model, result.check.program.steps.count - (model.step - fault.step))
            if fault.verdict == "device":
                fault.findings = installation_problems(fault.device)
        if model.fault_log.admits_bundle(fault):
            self._write_bundle(result.diagnosis, model)
        result.diagnosis.drop_tensors()

    def _write_bundle(self, diagnosis: Diagnosis, model: WatchedModel) -> None:
        fault = diagnosis.fault
        options = model.options
        script = functools.partial(repro.script, diagnosis.call, diagnosis.target, fault)
        environment = model.history.journal.meta.environment
        contents = Contents(diagnosis.call, diagnosis.target, diagnosis.output, diagnosis.batch, environment, script)
        parent = self._files.folder(model.out_dir).path
        name = f"step{fault.step}-rank{fault.rank}"
        with suppress_internal_errors("bundle"):
            try:
                write_bundle(parent, name, fault, contents, options.bundle_limit, options.bundle_data)
            except OSError as error:
                self._files.complain(model.out_dir, error)

    def publish(self, outcome: Outcome) -> None:
        """Add the fault to the watches' lists, and tell the user of it and of what was done."""
        action = outcome.action
        outcome.fault.action = action.name
        if not action.is_announced:
            outcome.owner.watch.add_fault(outcome.fault, replaces_last=False)
            return
        is_new = outcome.owner.fault_log.note_place(outcome.fault.place)
        if is_new or action.lists_repeats:
            entry_times = {entry.time for entry in outcome.check.own_entries(outcome.harms)}
            for model in dict.fromkeys([outcome.owner, *outcome.deciders]):
                model.fault_log.add(outcome.fault, entry_times, was_returned=action is UNDO_AND_WARN)
        with suppress_internal_errors("report"):
            self._announce(outcome, is_new)

    def _announce(self, outcome: Outcome, is_new: bool) -> None:
        action = outcome.action
        fault = outcome.fault
        if fault.rank == folder.rank():
            self._write_files(outcome)
        if is_new or action.is_always_printed:
            console.announce(fault, self._names_ranks)
            log(action.log_level, fault_report.log_text(fault, self._names_ranks))
        action.count(outcome.owner, fault, wording.headline(fault, self._names_ranks), is_new)

    def _write_files(self, outcome: Outcome) -> None:
        """Write the report again, now that it has the action, and list a fault that the run goes on after."""
        model = outcome.owner
        fault = outcome.fault
        with_data = model.options.bundle_data
        if fault.path:
            with contextlib.suppress(OSError):
                write_report(fault, with_data)
        if not outcome.action.stops:
            model.fault_counts.note_list(self._files.list_fault(model.out_dir, _listed_fault(fault, with_data)))

    def error_for(self, fault: Fault) -> NonFiniteError:
        """Make the exception of a stop."""
        message = f"{fault.kind} at step {fault.step}"
        with suppress_internal_errors("report"):
            message = fault_report.exception_text(fault, self._names_ranks)
        return NonFiniteError(message, fault)


def _add_lead_up(fault: Fault, model: WatchedModel, tick: int) -> None:
    """Add the blow-up before the fault. If nothing but the updates explains that, advise a rate below the onset's."""
    blow_up = model.history.add_lead_up(fault, tick)
    if blow_up is None or fault.cause.kind != "divergence":
        return
    if fault.is_finite:  # nothing has been diagnosed, so the rate is only one of the possible causes
        fault.advice = say("advice.blow_up")
        return
    if math.isnan(blow_up.rate):
        return
    _note_rate_multiple(fault, model)
    if fault.last_checkpoint is None or model.options.on_fault == "rollback":
        fault.advice = say("advice.lower_rate", rate=blow_up.rate)
    else:
        fault.advice = say("advice.resume_lower", rate=blow_up.rate, path=wording.short_path(fault.last_checkpoint))
    if not model.options.may_roll_back:
        fault.advice = say("advice.or_rollback", advice=fault.advice)


def _note_rate_multiple(fault: Fault, model: WatchedModel) -> None:
    """Name the weight that trains at the largest multiple of the optimizer's rate, if any is above 1."""
    trained = {id(weight) for optimizer in model.optimizers() for weight in optimizers.parameters_of(optimizer)}
    multiples = {}
    for slot, weight in zip(*model.inventory.trainable()):
        if id(weight) in trained:
            multiples[slot.name] = optimizers.rate_multiple_of(weight)
    name = max(multiples, key=multiples.__getitem__, default=None)
    if name is not None and multiples[name] > 1:
        fault.notes.append(say("note.rate_multiple", name=name, multiple=multiples[name]))


def _add_place_in_job(fault: Fault, sync: Sync) -> None:
    fault.mesh = fleet.place_in_mesh()
    fault.host = socket.gethostname()
    fault.card = fleet.card()
    fault.update = sync.update
    fault.micro_batch = sync.micro_batch


def _listed_fault(fault: Fault, with_data: bool) -> ListedFault:
    samples = samples_for_a_file(fault, with_data)
    where = (fault.op, fault.file, fault.line)
    return ListedFault(fault.step, fault.action, fault.rank, fault.training, fault.position, *where, samples)
