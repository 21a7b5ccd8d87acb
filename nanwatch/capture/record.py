"""A sealed step: what ran, and the scans that will tell whether it did harm."""

from __future__ import annotations

import enum
import weakref
from itertools import chain
from typing import Any, Container, NamedTuple, Sequence

from ..core.arrays import Counts
from ..framework.observers import unobserved
from ..framework.tensors import Tensor, address
from ..report.notices import suppress_internal_errors
from ..scan.choose import scan_copies, scanner_for_any
from ..scan.readings import Readings
from ..scan.scanner import Restore, Scanner
from .inventory import Inventory, LayerInfo, TensorSlot
from .tape import Entry, Source, Tape, TapedTensor, new_taped_tensor


class Trigger(enum.Enum):
    """When a step is sealed and judged."""

    BACKWARD = "a backward call has ended"
    GRAD = "paddle.grad has given the gradients of weights"
    EVALUATION = "a call that no backward need follow has returned"
    CALLS = "calls have piled up, or the program is saving or ending, with no backward"
    UPDATE = "an optimizer is about to use gradients that backward did not leave so"
    WEIGHTS = "weights or optimizer state have been loaded, written or updated"
    SAVE = "state is about to be written to a file"
    CRASH = "an exception has ended the watch"


class TensorRole(enum.Enum):
    """What a scanned tensor is to the run. In each of the first six, a non-finite value is harm."""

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
    """Tensors of one kind that are scanned together. A model's have `slots`; the others have `names`."""

    role: TensorRole
    tensors: Sequence[Tensor]
    inventory: Inventory | None = None
    slots: Sequence[TensorSlot | None] = ()
    names: Sequence[str] = ()
    sources: Sequence[Source | None] = ()

    def name_at(self, index: int) -> str:
        slot = self.slots[index] if self.slots else None
        return self.names[index] if slot is None else slot.name


class LayerReadings(NamedTuple):
    """The outputs of the layers in one call, in order."""

    layers: Sequence[LayerInfo]
    readings: Readings

    def flagged(self) -> list[tuple[LayerInfo, Counts]]:
        return [(self.layers[index], counts) for index, counts in sorted(self.readings.bad.items())]


class Span(NamedTuple):
    """The slots of one call's layer outputs."""

    entry: weakref.ref[Entry]
    start: int
    end: int


class Scans:
    """Scans that have been queued on the device. The first slots are layer outputs, and the groups follow."""

    def __init__(
        self,
        groups: Sequence[ScanGroup],
        scanner: Scanner | None = None,
        layers: Sequence[LayerInfo] = (),
        spans: Sequence[Span] = (),
    ) -> None:
        self.groups = [group for group in groups if group.tensors]
        self._layers, self._spans = layers, spans
        self._scanner: Scanner | None = None
        self._readings: list[Readings] | None = None
        with suppress_internal_errors("scan"):
            if scanner is None and self.groups:
                scanner = scanner_for_any(chain.from_iterable(group.tensors for group in self.groups))
            if scanner is not None:
                self._queue(scanner)

    def _queue(self, scanner: Scanner) -> None:
        for group in self.groups:
            scanner.add_all(group.tensors)
        scanner.request(guard_from=len(self._layers))
        self._scanner = scanner

    def is_ready(self) -> bool:
        """Whether `read` would return without waiting for the device."""
        return self._scanner is None or self._scanner.ready()

    def flag(self) -> Tensor | None:
        """Whether any group is non-finite, as a tensor on the device; None where there is none to be had."""
        return None if self._scanner is None else self._scanner.flag()

    def save_if_bad(self, tensors: Sequence[Tensor], earlier: Scans) -> Restore | None:
        """Have the tensors copied aside if these scans or the earlier ones find anything. None if that cannot be."""
        if self._scanner is None or earlier._scanner is None:
            return None
        return self._scanner.save_if_bad(tensors, earlier._scanner)

    def read(self) -> list[Readings]:
        """By group. Each call is given its layers' readings. If the scan fails, the groups are checked in NumPy."""
        if self._readings is None:
            scanner, self._scanner = self._scanner, None
            if scanner is not None:
                with suppress_internal_errors("scan"):
                    self._readings = self._share_out(scanner.read())
                    scanner.close()
            if self._readings is None:
                with unobserved():
                    self._readings = [scan_copies(group.tensors) for group in self.groups]
        return self._readings

    def _share_out(self, readings: Readings) -> list[Readings]:
        for ref, start, end in self._spans:
            entry = ref()
            if entry is not None and not entry.is_released:
                entry.readings = LayerReadings(self._layers[start:end], readings.part(start, end))
        parts, start = [], len(self._layers)
        for group in self.groups:
            parts.append(readings.part(start, start + len(group.tensors)))
            start += len(group.tensors)
        return parts

    def forget_tensors(self) -> None:
        """Stop holding the scanned tensors. The scans must have been read."""
        self.groups = []
        self._readings = []

    def discard(self) -> None:
        if self._scanner is not None:
            self._scanner.close()
            self._scanner = None


class StepRecord(NamedTuple):
    """All that it takes to judge a step at a later time, and to replay it any number of times."""

    trigger: Trigger
    scans: Scans
    tape: Tape
    calls: Sequence[Entry] = ()  # the latest calls of watched models, whether or not the roots descend from them
    writes: Sequence[Entry] = ()  # the in-place ops outside those calls, since the last backward or update
    roots: Sequence[Source] = ()  # where backward began
    seeds: Sequence[Tensor | None] = ()
    trace: Any = None  # a Tracer that saw the step as it ran

    def last_write_to(self, tensor: Tensor, other_than: Container[Entry] = ()) -> TapedTensor | None:
        """By address, since `weight.grad` is a new object each time."""
        wanted = address(tensor)
        for entry in reversed(self.writes if wanted else ()):
            if entry.is_released or entry.is_load or entry in other_than:
                continue
            if any(address(each.tensor) == wanted for each in entry.written):
                return new_taped_tensor(tensor, entry, 0)
        return None
