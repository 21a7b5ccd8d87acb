"""Lets the ranks vote before an optimizer runs, where the program will not wait that long."""

from __future__ import annotations

from ..checks.update import UpdateCheck
from ..model import WatchedModel
from ..session import Session


def vote_early(session: Session, model: WatchedModel, is_by_hand: bool = False) -> None:
    """Let the ranks vote now. All of them are at a point that comes once for each update, ahead of any optimizer."""
    __tracebackhide__ = True
    session.run_late_check()
    sync = session.ranks.sync_for_update([model], None)
    if sync.is_sync_point:
        session.run_in_order(UpdateCheck.seal(session.program, [model], [], [], sync, is_by_hand=is_by_hand))
