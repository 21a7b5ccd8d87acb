"""Carries out the policy for a fault, alone or together with the other ranks."""

from __future__ import annotations

from typing import Any, Iterable, Sequence

from ..diagnose.incident import Diagnosis
from ..report import folder
from . import gradients, response
from .files import Files
from .gradients import Accumulation
from .ranks import Ranks
from .subject import Alarm, Subject


def trainable(subjects: Iterable[Subject]) -> list[Any]:
    return list({id(tensor): tensor for subject in subjects for tensor in subject.inventory.trainable()[1]}.values())


class Responder:
    def __init__(self, files: Files) -> None:
        self._files = files
        self._since_meeting: dict[Any, Any] = {}
        self.ranks = Ranks()
        self.accumulation: Accumulation | None = None  # only if a policy may skip
        self.held: Alarm | None = None  # acted on here, and not yet told to the other ranks

    def remember(self, snapshots: list[Any]) -> None:
        """If the ranks next meet at the update and drop it, all steps since the last meeting must be undone."""
        for snapshot in snapshots:
            self._since_meeting.setdefault(snapshot.owner, snapshot)

    def close(self) -> None:
        if self.accumulation:
            self.accumulation.close()

    def alone(self, alarm: Alarm, parameters: Sequence[Any] = ()) -> None:
        """`parameters` are those whose gradients the step added to."""
        __tracebackhide__ = True
        self._act(alarm, parameters)
        if alarm.action == "raise":
            response.stop(alarm, self.ranks.exist)

    def between_meetings(self, alarm: Alarm, parameters: Sequence[Any] = ()) -> None:
        """Raising on one rank would leave the others in their next collective, so where ranks will meet, wait."""
        __tracebackhide__ = True
        subject = alarm.subject
        will_meet = self.ranks.wrapped or subject.adopts_optimizers or len(subject.optimizers) > 0
        if not (self.ranks.exist and will_meet) or (alarm.kind == "evaluation" and not subject.watch.step):
            self.alone(alarm, parameters)
        elif self.held is None or self.held.action != "raise":
            self._act(alarm, parameters, keep_buffers=True)
            if alarm.kind != "evaluation" or alarm.action == "raise":
                self.held = alarm

    def raise_held(self) -> None:
        __tracebackhide__ = True
        held, self.held = self.held, None
        if held and held.action == "raise":
            response.stop(held, True)

    def meet(
        self, alarm: Alarm | None, subjects: Sequence[Subject], snapshots: list[Any], after_all_reduce: bool
    ) -> bool:
        """Agree with the other ranks. Returns whether the coming update must be left out."""
        __tracebackhide__ = True
        parameters = trainable(subjects)
        earlier, self._since_meeting = list(self._since_meeting.values()), {}
        snapshots = snapshots if after_all_reduce else earlier
        if not self.ranks.all_watched():
            self.raise_held()
            if alarm:
                self.alone(alarm, parameters)
            return False
        held, self.held = self.held, None
        mine = held if held and (held.action == "raise" or alarm is None) else alarm
        first = self.ranks.first_fault(mine)
        if first is None:
            return False
        fault, already_dropped = first
        is_origin = mine is not None and fault.rank == folder.rank()
        if mine is not None and is_origin:
            if mine.action is None:
                mine.diagnosis.fault = fault
                response.file_fault(mine, self._files)
            shared, action = self.ranks.share(mine.diagnosis.fault, mine.action or _choose_or_stop(mine))
        else:
            shared, action = self.ranks.share(None, None)
            mine = Alarm(mine.subject if mine else subjects[0], Diagnosis(shared), "backward")
        told = mine.action is not None
        mine.action, mine.snapshots = action, snapshots + mine.snapshots
        if action == "raise" or (action == "skip" and not (already_dropped and after_all_reduce)):
            response.undo_state(mine)
        if action == "skip" and after_all_reduce and not already_dropped and self.accumulation:
            self.accumulation.drop_last(parameters)
            self.ranks.average(parameters, self.accumulation.has_earlier)
        if not told:
            response.record(mine, action, True)
        if action == "raise":
            _leave_gradients(subjects)
            response.stop(mine, True)
        return action == "skip" and not after_all_reduce

    def _act(self, alarm: Alarm, parameters: Sequence[Any], keep_buffers: bool = False) -> None:
        try:
            response.file_fault(alarm, self._files)
            alarm.action = response.choose_action(alarm)
        finally:  # the user's policy may raise
            if alarm.action != "warn":
                response.undo_state(alarm)
                _leave_gradients([alarm.subject, *(snapshot.subject for snapshot in alarm.snapshots)])
        if alarm.action == "skip" and alarm.kind == "backward":
            if self.accumulation:
                self.accumulation.drop_last(parameters, keep_buffers)
            else:
                for parameter in parameters:
                    gradients.clear(parameter, keep_buffers)
        response.record(alarm, alarm.action, self.ranks.exist)


def _leave_gradients(subjects: Iterable[Subject]) -> None:
    for subject in subjects:
        subject.gradients_are_stale = True


def _choose_or_stop(alarm: Alarm) -> str:
    """The other ranks are waiting for the answer, so a policy that fails counts as "raise"."""
    try:
        return response.choose_action(alarm)
    except Exception as error:
        alarm.diagnosis.fault.notes.append(f"The on_fault callable raised {error!r}.")
        return "raise"
