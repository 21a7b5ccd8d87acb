"""Decides whether a step did harm, and if so has it diagnosed."""

from __future__ import annotations

import contextlib
import functools
import sys
from types import FrameType
from typing import Any, Iterable, Mapping, Sequence

from ..arrays import count_bad
from ..diagnose.diagnosis import diagnose
from ..diagnose.incident import Identity, Incident, Sink
from ..diagnose.swallowed import swallowed_nans
from ..diagnose.tape import Entry, Held, Link, ancestors
from ..errors import warn
from ..framework import tensors
from ..framework.tensors import Tensor
from ..scan.choose import scan_now
from ..scan.readings import Readings
from ..sites import is_user_frame, stack_frames
from ..trees import holds_objects, named_leaves
from .inventory import Item, LayerInfo
from .progress import Progress
from .snapshot import shelter
from .subject import Alarm, Subject


def present(items: Iterable[Item]) -> list[tuple[Item, Any]]:
    return [(item, tensor) for item in items for tensor in (item.shelf.get(item.key),) if tensor is not None]


class Check:
    """One look at the step so far, for the watched models that took part in it."""

    def __init__(self, progress: Progress, registry: Mapping[int, LayerInfo], subjects: Sequence[Subject]) -> None:
        self.progress, self.registry, self.subjects = progress, registry, subjects
        self.state = [
            (subject, item, tensor) for subject in subjects for item, tensor in present(subject.inventory.state)
        ]
        self.snapshots = list(progress.snapshots.values())
        self.frames: list[FrameType] | None = None

    def state_tensors(self) -> list[Any]:
        return [tensor for _, _, tensor in self.state]

    def state_sinks(self, readings: Readings, start: int) -> list[Sink]:
        sinks = []
        for slot, (subject, item, tensor) in enumerate(self.state if readings.bad else (), start):
            counts = readings.bad.get(slot)
            if counts and subject.is_new(item.name, counts):
                sinks.append(Sink(item.name, tensor, fetch_state=item.fetch, layer=item.layer))
            elif counts and item.name in subject.tolerated:
                subject.tolerated[item.name] = counts
        for subject in self.subjects:
            if subject.tolerated or subject.known_bad:
                clean = {
                    item.name
                    for slot, (owner, item, _) in enumerate(self.state, start)
                    if owner is subject and slot not in readings.bad
                }
                subject.known_bad -= clean
                subject.tolerated = {key: counts for key, counts in subject.tolerated.items() if key not in clean}
        return sinks

    def value_sink(self, description: str, tensor: Any) -> Sink:
        return Sink(description, tensor, self.progress.tape.source_of(tensor))

    def alarm(
        self,
        kind: str,
        sinks: list[Sink],
        calls: Sequence[Entry],
        roots: Sequence[Held | Link] = (),
        seeds: Sequence[Any] = (),
    ) -> Alarm | None:
        """None if the sinks hold nothing but infinities that the program wrote on purpose."""
        if any(subject.is_ruined for subject in self.subjects):
            return None
        with contextlib.suppress(Exception):  # harm has been seen, so from here on no failure may lose the stop
            sinks = self._without_older_infinities(sinks)
        if not sinks or (kind == "evaluation" and _could_disturb(calls) and _only_negative(sinks)):
            return None
        try:
            diagnosis = diagnose(self._incident(sinks, calls, roots, seeds))
        except BaseException:  # Ctrl-C: the step still must not stand
            self.undo_step()
            for subject in self.subjects:
                subject.gradients_are_stale = True
            raise
        harmless = diagnosis.intended or (
            diagnosis.fault.op is None and diagnosis.fault.reason and _only_negative(sinks)
        )
        if harmless and all(sink.fetch_state or (kind == "evaluation" and sink.parameter is None) for sink in sinks):
            for sink in sinks:
                if sink.fetch_state:
                    sink.layer.subject.tolerated[sink.description] = count_bad(tensors.to_host(sink.tensor).data)
            return None
        layer = diagnosis.layer or next((sink.layer for sink in sinks if sink.layer), None)
        subject = layer.subject if layer is not None else self.subjects[0]
        diagnosis.fault.step = subject.watch.step
        harmed = [(sink.layer.subject, sink.description) for sink in sinks if sink.fetch_state]
        return Alarm(subject, diagnosis, kind, self.snapshots, harmed)

    def undo_step(self) -> None:
        for snapshot in reversed(self.snapshots):
            snapshot.rewind_state()

    def _without_older_infinities(self, sinks: list[Sink]) -> list[Sink]:
        """The program may have reset a running minimum to Inf between two steps."""
        states = [sink for sink in sinks if sink.fetch_state]
        if not states:
            return sinks
        with shelter([subject.inventory for subject in self.subjects]):
            self.undo_step()
            before = [tensors.to_host(sink.fetch_state()) for sink in states if sink.fetch_state]
        older = []
        for sink, earlier in zip(states, before):
            now = tensors.to_host(sink.tensor)
            copied = any(item.name == sink.description for item in sink.layer.subject.inventory.copied)
            if copied and now.data.shape == earlier.data.shape:
                fresh, counts = now.bad() & ~earlier.bad(), count_bad(now.data)
                sink.mask = fresh if fresh.any() else None
                if sink.mask is None and not counts[0]:
                    sink.layer.subject.tolerated[sink.description] = counts
                    older.append(id(sink))
        return [sink for sink in sinks if id(sink) not in older]

    def _incident(
        self, sinks: list[Sink], calls: Sequence[Entry], roots: Sequence[Any] = (), seeds: Sequence[Any] = ()
    ) -> Incident:
        entries = ancestors([*roots, *(sink.source for sink in sinks if sink.source is not None)], calls)
        subjects = dict.fromkeys(
            [*self.subjects, *(snapshot.subject for entry in entries for snapshot in entry.snapshots)]
        )
        unusual = (info for info, _ in self.progress.flagged if info not in info.subject.usually_flagged)
        with_nan = (info for info, has_nan in self.progress.flagged if has_nan)
        frames = [frame for frame in self.frames or stack_frames() if is_user_frame(frame)][:12]
        return Incident(
            self.subjects[0].watch.step,
            sinks,
            entries,
            self.registry,
            functools.partial(_identify, list(subjects), frames),
            functools.partial(shelter, [subject.inventory for subject in subjects]),
            next(unusual, None) or next(with_nan, None),
            roots,
            seeds,
            self.progress.tracer,
        )

    def after_healthy_step(self, calls: Sequence[Entry], roots: Sequence[Held | Link] = ()) -> None:
        """A NaN that a layer gave out and that did no harm was either masked on purpose or swallowed by accident."""
        flagged = self.progress.flagged
        unexplained = [info for info, has_nan in flagged if has_nan and info not in info.subject.explained]
        for info, has_nan in flagged:
            info.subject.usually_flagged.add(info)
            if has_nan:
                info.subject.explained.add(info)
        if unexplained and not unexplained[0].subject.known_bad and not _could_disturb(calls):
            subject = unexplained[0].subject
            for place, message in swallowed_nans(self._incident([], calls, roots)).items():
                if place not in subject.places:
                    subject.places.add(place)
                    warn(message)


def _could_disturb(calls: Sequence[Entry]) -> bool:
    """A replay would change an argument such as a key-value cache twice. A run that may be healthy cannot risk it."""
    return any(holds_objects(call.arguments) for call in calls)


def _only_negative(sinks: list[Sink]) -> bool:
    return not any(counts[0] or counts[1] for counts in scan_now([sink.tensor for sink in sinks]).bad.values())


def _identify(subjects: list[Subject], frames: list[FrameType], tensor: Any) -> Identity:
    if tensor is None:
        return Identity("input", None)
    for subject in subjects:
        for item in subject.inventory.parameters + subject.inventory.buffers:
            if item.fetch() is tensor:
                return Identity("buffer" if item.is_buffer else "parameter", item.name, item.layer)
    if tensor.persistable:
        return Identity("parameter", tensor.name)
    return Identity("input", _variable_holding(tensor, frames))


def _variable_holding(tensor: Any, frames: list[FrameType]) -> str | None:
    """Labels never pass through the model, so their only name is that of the user's variable."""
    names = []
    for frame in frames:
        for name, value in list(frame.f_locals.items()):
            if isinstance(value, Tensor) or (
                isinstance(value, (list, tuple, dict)) and len(value) <= 64 and name[:2] != "__"
            ):
                names += [path for path, found in named_leaves(value, Tensor, name, depth=3) if found is tensor]
        if names:
            return min(names, key=len)
    return None


def frames_of(error: BaseException) -> list[FrameType]:
    """The frames that an exception passed through, innermost first."""
    frames, traceback = [], error.__traceback__ or getattr(sys, "last_traceback", None)
    while traceback is not None:
        frames.append(traceback.tb_frame)
        traceback = traceback.tb_next
    return frames[::-1]
