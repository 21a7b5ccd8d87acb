"""Keeps the record of a step small when calls with gradients go on and on, and no backward comes."""

from __future__ import annotations

from ..checks.calls import CallsCheck
from ..session import Session
from ..thread_state import ThreadState

_MAX_CALLS = 16
_MAX_UNREAD_SCANS = 1 << 14


def check_piled_calls(session: Session, thread: ThreadState) -> None:
    """If the open step has too many calls, check the state that they have changed, and forget them."""
    __tracebackhide__ = True
    recorder = thread.recorder
    has_too_many_scans = recorder.unread_scans > _MAX_UNREAD_SCANS
    if len(recorder.calls) <= _MAX_CALLS and not has_too_many_scans:
        return
    models = session.program.models_of(thread.undo.unchecked)
    has_state = any(model.inventory.state for model in models)
    if models and (has_too_many_scans or has_state):
        session.run_in_order(CallsCheck.seal(session.program, models))
    thread.undo.after_clean_calls(model.inventory for model in models)
    recorder.forget_all_calls_but_the_last()
