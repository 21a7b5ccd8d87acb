"""Looks for a harmful value behind an exception that has ended a watch."""

from __future__ import annotations

from typing import Iterator

from ...errors import brief
from ...framework.observers import unobserved
from ...messages import say
from ...report.notices import suppress_internal_errors
from ..checks.check import CheckResult
from ..checks.crash import CrashCheck
from ..model import WatchedModel
from ..outcome import is_settled
from ..queue import Until
from ..session import Session
from .tracebacks import frames_of


def check_crash(session: Session, model: WatchedModel, error: BaseException) -> bool:
    """Add the first fault that the exception has hidden to the watch's list. Return whether there was one."""
    with suppress_internal_errors("post-mortem"), unobserved():
        frames = frames_of(error)
        notes = [say("note.then_came", error=brief(error))]
        for earlier in _waiting_harm(session, model):
            if session.run_check(CrashCheck.of_earlier(earlier, model, frames, notes)) is not None:
                return True
        check = CrashCheck.seal(session.program, model, frames, notes, is_exit=isinstance(error, SystemExit))
        return check is not None and session.run_check(check) is not None
    return False


def _waiting_harm(session: Session, model: WatchedModel) -> Iterator[CheckResult]:
    """Take the checks that were still waiting out of the queue, oldest first, and yield their results."""
    for result in session.ranks.take_held():
        if not is_settled(result):
            yield result
    queue = session.queue
    while queue.first(Until.SCANS_FINISH, model) is not None:
        yield queue.take_first(Until.SCANS_FINISH, model).find_harm()
    late = session.late_check()
    if late is not None and model in late.models:
        yield queue.take_first(Until.UPDATE, session.program.thread()).find_harm()
