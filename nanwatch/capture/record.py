"""Describes a sealed step: what ran, and the scans that will tell whether it did harm."""

from __future__ import annotations

import enum
import weakref
from itertools import chain
from typing import Any, Container, NamedTuple, Sequence

from ..framework.observers import unobserved
from ..framework.tensors import Tensor, address
from ..report.notices import suppress_internal_errors
from ..scan.choose import scan_copies, scanner_for_any
from ..scan.readings import Readings
from ..scan.scanner import Restore, Scanner
from .inventory import Inventory, LayerInfo, TensorSlot
from .layer_readings import LayerReadings
from .tape import Entry, Source, Tape, TapedTensor, new_taped_tensor


class Trigger(enum.Enum):
    """Says why a step is sealed and checked."""

    BACKWARD = "a backward call has ended"
    GRAD = "paddle.grad has given the gradients of weights"
    EVALUATION = "a call that no backward need follow has returned"
    CALLS = "calls have piled up, or the program is saving or ending, with no backward"
    UPDATE = "an update is about to read the gradients, the weights and the optimizer's state"
    WEIGHTS = "weights or optimizer state have been loaded, written or updated"
    SAVE = "state is about to be written to a file"
    CRASH = "an exception has ended the watch"


class TensorRole(enum.Enum):
    """Says what a scanned tensor is to the run. In each of the first six roles, a non-finite value is harm."""

    LOSS = enum.auto()
    OUTPUT = enum.auto()
    STATE = enum.auto()
    GRADIENT = enum.auto()
    WEIGHT = enum.auto()
    OPTIMIZER = enum.auto()
    SENT = enum.auto()  # to a pipeline's next stage
    SENT_BACK = enum.auto()  # the gradient of what the previous stage sent
    MEASURED = enum.auto()


class ScanGroup(NamedTuple):
    """Holds tensors of one role that are scanned together. A model's tensors have `slots`, and others have `names`."""

    role: TensorRole
    tensors: Sequence[Tensor]
    inventory: Inventory | None = None
    slots: Sequence[TensorSlot | None] = ()
    names: Sequence[str] = ()
    sources: Sequence[Source | None] = ()

    def name_at(self, index: int) -> str:
        """Return the name of one of the tensors."""
        if self.slots:
            slot = self.slots[index]
            if slot is not None:
                return slot.name
        return self.names[index]


class Span(NamedTuple):
    """Says which indices of a scan hold the layer outputs of one call."""

    entry: weakref.ref[Entry]
    start: int
    end: int


class Scans:
    """Queues scans on the device, and reads them later.

    The layer outputs, which `scanner` already has, come first. The groups follow.
    """

    def __init__(
        self,
        groups: Sequence[ScanGroup],
        scanner: Scanner | None = None,
        layers: Sequence[LayerInfo] = (),
        spans: Sequence[Span] = (),
    ) -> None:
        self.groups = [group for group in groups if group.tensors]
        self._layers = layers
        self._spans = spans
        self._scanner: Scanner | None = None  # None once the scans are read, or if they could not be queued
        self._readings: list[Readings] | None = None
        with suppress_internal_errors("scan"):
            if scanner is None and self.groups:
                all_tensors = chain.from_iterable(group.tensors for group in self.groups)
                scanner = scanner_for_any(all_tensors)
            if scanner is not None:
                self._queue(scanner)

    def _queue(self, scanner: Scanner) -> None:
        for group in self.groups:
            scanner.add_all(group.tensors)
        scanner.request(flag_from=len(self._layers))
        self._scanner = scanner

    def is_ready(self) -> bool:
        """Return whether `read` would return without waiting for the device."""
        return self._scanner is None or self._scanner.ready()

    def flag(self) -> Tensor | None:
        """Return a tensor on the device that says whether any group is non-finite, or None if there is no such one."""
        if self._scanner is None:
            return None
        return self._scanner.flag()

    def save_if_bad(self, tensors: Sequence[Tensor], earlier: Scans) -> Restore | None:
        """Have the tensors copied if these scans or the earlier ones find anything.

        Return the function that puts them back, or None if no copy can be made.
        """
        if self._scanner is None or earlier._scanner is None:
            return None
        return self._scanner.save_if_bad(tensors, earlier._scanner)

    def read(self) -> list[Readings]:
        """Return the results of each group, and give each call the results of its layers.

        If the scan has failed, the groups are checked in NumPy instead.
        """
        if self._readings is not None:
            return self._readings
        scanner = self._scanner
        self._scanner = None
        if scanner is not None:
            with suppress_internal_errors("scan"):
                readings = scanner.read()
                self._give_to_calls(readings)
                self._readings = self._split_by_group(readings)
                scanner.close()
        if self._readings is None:
            with unobserved():
                self._readings = [scan_copies(group.tensors) for group in self.groups]
        return self._readings

    def _give_to_calls(self, readings: Readings) -> None:
        for ref, start, end in self._spans:
            entry = ref()
            if entry is not None and not entry.is_released:
                entry.note_readings(LayerReadings(self._layers[start:end], readings.part(start, end)))

    def _split_by_group(self, readings: Readings) -> list[Readings]:
        parts = []
        start = len(self._layers)
        for group in self.groups:
            end = start + len(group.tensors)
            parts.append(readings.part(start, end))
            start = end
        return parts

    def forget_tensors(self) -> None:
        """Stop holding the scanned tensors. The scans must have been read."""
        self.groups = []
        self._readings = []

    def discard(self) -> None:
        """Give up the scans without reading them."""
        if self._scanner is not None:
            self._scanner.close()
            self._scanner = None


class StepRecord(NamedTuple):
    """Holds all that is needed to check a step later, and to replay it any number of times."""

    trigger: Trigger
    scans: Scans
    tape: Tape
    calls: Sequence[Entry] = ()  # the latest calls of watched models, whether or not the roots descend from them
    writes: Sequence[Entry] = ()  # the in-place ops outside those calls, since the last backward or update
    roots: Sequence[Source] = ()  # where backward began
    seeds: Sequence[Tensor | None] = ()
    trace: Any = None  # a Tracer that saw the step as it ran

    def last_write_to(self, tensor: Tensor, other_than: Container[Entry] = ()) -> TapedTensor | None:
        """Find the last in-place op on the tensor's memory, and return the tensor as that op's output.

        The search goes by address, since `weight.grad` is a new object each time.
        """
        wanted = address(tensor)
        if not wanted:
            return None
        for entry in reversed(self.writes):
            if entry.is_released or entry.is_load or entry in other_than:
                continue
            if any(address(written.tensor) == wanted for written in entry.written):
                return new_taped_tensor(tensor, entry, 0)
        return None
