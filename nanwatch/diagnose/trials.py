"""Replays the failing step with each remedy that its cause suggests. Only a remedy that worked is recommended."""

from __future__ import annotations

import dataclasses
import time
from typing import Sequence

from ..capture.record import TensorRole, Trigger
from ..capture.tape import Source
from ..fault import Fault, Trial
from ..framework import tensors
from ..framework.observers import ReplayRefused
from ..framework.tensors import Tensor
from ..messages import id_of, say
from ..replay.changes import StepChange
from ..replay.playback import Playback, Unreplayable, replayed
from ..replay.values import Keep
from ..scan.choose import scan_now
from .cause.explanation import CauseKind
from .incident import Incident
from .remedies import Remedy
from .replay_record import ReplayRecord

# The advice for these causes is right even if no trial works.
_NEED_NO_TRIAL = (CauseKind.WEIGHTS, CauseKind.KERNEL)
# No trial can leave out all samples of a batch, so this advice stays, and comes before that of any trial.
_ABOUT_THE_DATA = ("advice.every_sample", "advice.empty_mask")


def run_trials(remedies: Sequence[Remedy], incident: Incident, replay: ReplayRecord, fault: Fault) -> None:
    """Try each remedy, and put the results and the best advice into the fault.

    A trial is begun only if it will end within the time limit.
    """
    if incident.partners is not None or incident.record.trigger not in (Trigger.BACKWARD, Trigger.EVALUATION):
        return
    if not replay.entries:  # the diagnosis is from a live trace
        replay = dataclasses.replace(replay, entries=incident.entries())

    proven_advice = []
    for remedy in remedies:
        for change in remedy.changes:
            if time.monotonic() + replay.seconds > incident.deadline(replay.seconds):
                break
            is_finite = _try_change(change, incident, replay)
            if is_finite is None:
                continue
            wording = remedy.word(change)
            fault.trials.append(Trial(wording.name, is_finite))
            if is_finite and wording.advice:
                proven_advice.append(wording.advice)
            break
    fault.advice = _best_advice(fault, proven_advice)


def _best_advice(fault: Fault, proven_advice: list[str]) -> str:
    """Choose between the advice of the trials that worked and that of the cause."""
    kind = fault.cause.kind
    if id_of(fault.advice) in _ABOUT_THE_DATA:
        if proven_advice:
            return say("advice.either", first=fault.advice, second=proven_advice[0])
        return fault.advice
    if len(proven_advice) > 1 and kind == CauseKind.BATCH:
        return say("advice.either", first=proven_advice[0], second=proven_advice[1])
    if proven_advice and kind == CauseKind.KERNEL:
        return say("advice.meanwhile", advice=proven_advice[0])
    if proven_advice:
        return proven_advice[0]
    have_all_failed = bool(fault.trials) and not any(trial.finite for trial in fault.trials)
    if have_all_failed and kind not in _NEED_NO_TRIAL:
        return say("advice.nothing_worked")
    return fault.advice


def _try_change(change: StepChange, incident: Incident, replay: ReplayRecord) -> bool | None:
    """Return whether the step is finite with the change, or None if it could not run or nothing was changed."""
    try:
        with replayed(replay.entries, incident.registry, Keep.NEEDED, replay.handed_over, change=change) as playback:
            new_failures = set(playback.failures) - replay.mismatched
            if new_failures or not change.was_made:
                return None
            return _is_finite(playback, incident, replay)
    except (Unreplayable, ReplayRefused, RuntimeError, ValueError, MemoryError):
        return None


def _is_finite(playback: Playback, incident: Incident, replay: ReplayRecord) -> bool:
    """Finish a trial whose forward has run, and return whether the loss, the state and the gradients are finite."""
    record = incident.record
    # A scaled loss may overflow by design, so backward begins at the loss before scaling.
    roots: Sequence[Source] = [entry.scaling.source for entry in replay.entries if entry.scaling is not None]
    seeds: Sequence[Tensor | None] = ()
    if not roots:
        roots = record.roots
        seeds = record.seeds

    results = [playback.resolve(root) for root in roots]
    if record.trigger is Trigger.EVALUATION:
        return _are_outputs_healthy(results, incident)
    for harm in incident.harms:
        if harm.role is TensorRole.STATE and harm.slot is not None:
            results.append(harm.slot.fetch())
    if scan_now(results).bad:
        return False

    playback.backward(roots, seeds)
    weights = [tensor for tensor in playback.tracer.stand_ins.values() if tensor.persistable]
    gradients = [gradient for gradient in tensors.gradients_of(weights) if gradient is not None]
    return not scan_now(gradients).bad


def _are_outputs_healthy(outputs: list[Tensor], incident: Incident) -> bool:
    """Return whether a model's outputs are finite. They may hold -Inf as a mask, unless -Inf was the harm."""
    bad_counts = scan_now(outputs).bad.values()
    if any(harm.counts.only_neginf for harm in incident.harms):
        return not bad_counts
    return all(counts.only_neginf for counts in bad_counts)
