"""Looks at the step that an exception cut short: for a harmful value before it, and for its batch."""

from __future__ import annotations

import math
import numbers
import re
import sys
from types import FrameType

import numpy as np

from ...capture.record import ScanGroup, TensorRole, Trigger
from ...capture.tape import ExternalTensor, TapedTensor, tensor_of
from ...core.arrays import Counts
from ...core.sites import is_user_frame
from ...core.trees import named_leaves
from ...diagnose.diagnosis import diagnose
from ...diagnose.incident import Harm
from ...errors import brief
from ...framework import loaders, tensors
from ...framework.tensors import Tensor
from ...messages import say
from ...replay.tracer import named_arguments
from ...scan.choose import scan_now
from .. import publish
from ..checks.check import Check
from ..harm import find_harm
from ..inquiry import incident_of
from ..model import WatchedModel
from ..review import harm_in
from ..session import Session

_MAX_RESULTS, _MAX_FRAMES, _MAX_BATCH_TENSORS = 16, 8, 64


def is_interactive() -> bool:
    return hasattr(sys, "ps1") or "ipykernel" in sys.modules


def uncaught_exception() -> BaseException | None:
    """At exit: the exception that ended the program, if one did. A test runner sets `last_value` too, deeper down."""
    traceback = getattr(sys, "last_traceback", None)
    is_uncaught = traceback is not None and traceback.tb_frame.f_back is None and not is_interactive()
    return getattr(sys, "last_value", None) if is_uncaught else None


def frames_of(error: BaseException) -> list[FrameType]:
    """The frames that an exception passed through, innermost first."""
    frames, traceback = [], error.__traceback__ or getattr(sys, "last_traceback", None)
    while traceback is not None:
        frames.append(traceback.tb_frame)
        traceback = traceback.tb_next
    return frames[::-1]


def diagnose_crash(session: Session, model: WatchedModel, error: BaseException) -> None:
    """A metric, or the user's own check, may have met a NaN before a backward call could."""
    case = _harm_that_waits_for_a_vote(session) or _unjudged_harm(session, model)
    case = case or harm_in_open_step(session, model, error)
    if case is not None:
        case.fault.notes.append(say("note.then_came", error=brief(error)))
        publish.file_fault(case, session.files, session.peers.exist, frames_of(error))
        model.watch.faults.append(case.fault)


def _unjudged_harm(session: Session, model: WatchedModel) -> Check | None:
    thread = session.thread()
    if thread.late is not None and model in thread.late.models:
        model.pending.append(thread.late)
        thread.late = None
    while model.pending:
        case = model.pending.popleft()
        case.harms = harm_in(case, session.updates)
        if case.harms and session.inquire(case):
            return case
    return None


def _harm_that_waits_for_a_vote(session: Session) -> Check | None:
    for case in session.peers.take_held():
        if not case.is_settled and session.inquire(case):
            return case
    return None


def harm_in_open_step(session: Session, model: WatchedModel, error: BaseException) -> Check | None:
    recorder = session.thread().recorder
    call, frames = recorder.last_call, frames_of(error)
    if call is None or all(snapshot.inventory is not model.inventory for snapshot in call.snapshots):
        return None
    alive = [(tensor, link) for tensor, link in recorder.tape.alive() if link.entry.time >= call.time][:_MAX_RESULTS]
    if isinstance(error, SystemExit):  # it may well be a healthy end, so only what looks like a loss counts
        alive = [(tensor, link) for tensor, link in alive if link.is_differentiable and math.prod(tensor.shape) == 1]
    results, links = [tensor for tensor, _ in alive], [link for _, link in alive]
    group = ScanGroup(TensorRole.LOSS, results, names=[say("harm.result")] * len(alive), sources=links)
    case = Check(recorder.seal(Trigger.CRASH, [group], calls=[*recorder.calls, call]), [model])
    case.harms = find_harm(case.record.scans.groups, case.record.scans.read())
    if not case.harms and not isinstance(error, SystemExit):
        case.harms = ([] if call.is_finished else _bad_locals(frames)) or _bad_layer_output(case, model)
    if not case.harms:
        return None
    diagnosis = diagnose(incident_of(case, case.harms, session.registry, frames))
    case.set_diagnosis(None if diagnosis.is_intended else diagnosis)
    diagnosis.fault.training = call.is_training
    return case if case.diagnosis else None


def _bad_locals(frames: list[FrameType]) -> list[Harm]:
    values = [value for frame in frames[:_MAX_FRAMES] for value in list(frame.f_locals.values())]
    local = [value for value in values if isinstance(value, Tensor) and tensors.has_memory(value)]
    group = ScanGroup(TensorRole.LOSS, local, names=[say("harm.raising_code")] * len(local))
    return find_harm([group], [scan_now(local)])[:1]


def _bad_layer_output(case: Check, model: WatchedModel) -> list[Harm]:
    flagged = [pair for entry in case.record.calls if entry.readings for pair in entry.readings.flagged()]
    unusual: list[Counts] = [each for layer, each in flagged if each.nan or layer not in model.allowances.usual_layers]
    return [Harm(TensorRole.LOSS, say("harm.layer_output"), None, counts, 0.0) for counts in unusual[:1]]


def last_batch(session: Session, model: WatchedModel, error: BaseException) -> dict[str, np.ndarray]:
    """The open step's inputs: the model's arguments, and the tensors that the user's frames hold beside them."""
    call = session.thread().recorder.last_call
    layer = call.layer() if call is not None and call.layer else None
    if call is None or layer is None or not model.options.bundle_data:
        return {}
    named = [
        (name, tensor_of(source))
        for name, source in named_arguments(layer, *call.arguments, kind=(ExternalTensor, TapedTensor))
    ]
    for frame in filter(is_user_frame, frames_of(error)):
        for name, value in list(frame.f_locals.items()):
            is_container = isinstance(value, (list, tuple, dict)) and len(value) <= _MAX_BATCH_TENSORS
            if not name.startswith("__") and (is_container or isinstance(value, Tensor)):
                named += [pair for pair in named_leaves(value, Tensor, name, depth=2) if pair[1].stop_gradient]
    batch: dict[str, np.ndarray] = {}
    kept, room = set(), model.options.bundle_limit
    for name, tensor in named[:_MAX_BATCH_TENSORS]:
        if (
            tensor is not None
            and id(tensor) not in kept
            and not tensor.persistable
            and 0 < tensors.size_of(tensor) <= room
        ):
            key = re.sub(r"\W+", "_", name).strip("_")
            batch[f"{key}_{len(batch)}" if key in batch else key] = tensors.to_host(tensor).data
            kept.add(id(tensor))
            room -= tensors.size_of(tensor)
    loaded = loaders.recent[-1] if loaders.recent else None
    if loaded and loaded.indices and loaded.holds_any(kept):
        batch["data_set_index"] = np.array([each for each in loaded.indices if isinstance(each, numbers.Integral)])
    return batch
