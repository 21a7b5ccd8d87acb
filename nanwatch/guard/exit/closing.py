"""Closes a model's journal at the end of its watch, and decides what of it is kept."""

from __future__ import annotations

import contextlib
import time
from typing import Any

import numpy as np

from ...core.sites import is_user_frame
from ...errors import NonFiniteError, brief
from ...framework.observers import unobserved
from ...report.notices import suppress_internal_errors
from ..model import WatchedModel
from ..session import Session
from .exit_report import EndedWatch
from .files import discard
from .last_batch import last_batch
from .tracebacks import frames_of


def close_journal(
    session: Session, model: WatchedModel, error: BaseException | None, has_new_fault: bool
) -> EndedWatch | None:
    """Write how the watch ended, and close the journal. Return what must wait for the exit of the process, if anything.

    `has_new_fault` says that `error` has brought a fault to light.
    """
    is_stop = isinstance(error, NonFiniteError)
    is_crash = error is not None and not is_stop and (has_new_fault or isinstance(error, Exception))
    note: dict[str, Any] = {"ended": "finished", "ended_at": time.time(), "site": None}
    if is_crash and error is not None:
        note.update(_describe_crash(model, error))
    elif _last_fault_stopped(model):
        note["ended"] = "stopped"
    journal = model.history.journal
    with suppress_internal_errors("journal"):
        journal.update_note(**note)
        model.history.write_last_note()
    model.inventory.report_to(list(journal.now))
    file = session.files.close(journal)
    with suppress_internal_errors("report"):
        model.fault_counts.tell_totals(model.step)
    if file is None:
        return None

    has_faults = bool(model.watch.faults)
    if error is not None and (is_crash or is_stop):
        batch = _batch_of_crash(session, model, error)
        return EndedWatch(file.folder, file.path, is_crash, has_new_fault and is_crash, has_faults, batch)
    if not has_faults:
        discard(file.folder, file.path)
    return None


def _describe_crash(model: WatchedModel, error: BaseException) -> dict[str, Any]:
    """Return the fields of the journal's note for an exception."""
    frames = frames_of(error)
    note: dict[str, Any] = {"ended": "exception", "exception": brief(error)}
    user_frames = [frame for frame in frames if is_user_frame(frame)]
    if user_frames:
        frame = user_frames[0]
        note["site"] = f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}"
    with suppress_internal_errors("journal"):
        note["position"] = model.attachment.loop.position(frames)
    return note


def _last_fault_stopped(model: WatchedModel) -> bool:
    faults = model.watch.faults
    return bool(faults) and faults[-1].action == "raise"


def _batch_of_crash(session: Session, model: WatchedModel, error: BaseException) -> dict[str, np.ndarray]:
    """Return the inputs of the step that crashed. After a stop, the fault's bundle has them."""
    if isinstance(error, NonFiniteError) or _last_fault_stopped(model) or not model.options.bundle_data:
        return {}
    # A broken device raises OSError or MemoryError at each copy.
    with suppress_internal_errors("post-mortem"), unobserved(), contextlib.suppress(OSError, MemoryError):
        return last_batch(session.program.thread().recorder.last_call, error, model.options.bundle_limit)
    return {}
