"""Checks a model's weights after they change. The results are picked up later, so that this adds no wait."""

from __future__ import annotations

import math
from typing import Any, Callable, NamedTuple

from ..arrays import summarise
from ..diagnose.describe import kind_of, locate
from ..diagnose.incident import Diagnosis
from ..fault import Fault
from ..framework import optimizers, tensors
from ..scan.choose import sheet_for
from ..scan.readings import Counts
from ..scan.sheet import Sheet
from ..sites import Site
from .inventory import Item
from .subject import Alarm, Subject


class Change(NamedTuple):
    """What last wrote to the weights."""

    is_update: bool
    step: int
    site: Site | None = None
    optimizer: str | None = None
    learning_rate: float | None = None
    epsilon: float | None = None


class _Scan(NamedTuple):
    sheet: Sheet
    items: list[Item]
    state: dict[tuple[str, str], Any]
    change: Change


class Weights:
    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._scans: list[_Scan] = []
        self.unchecked: Change | None = Change(False, 0)

    @property
    def has_work(self) -> bool:
        return bool(self.unchecked or self._scans)

    def scan_parameters(self) -> None:
        """For a write that went unseen. Running statistics are left out: the step itself may have harmed them."""
        inventory = self._subject.inventory
        statistics = {item.name for item in inventory.state}
        self._start([item for item in inventory.parameters if item.name not in statistics], {}, Change(False, 0))

    def loaded(self) -> None:
        self.unchecked = Change(False, self._subject.watch.step)

    def before_call(self) -> None:
        if self.unchecked:
            change, self.unchecked = self.unchecked, None
            self.scan_all(change)

    def scan_all(self, change: Change) -> None:
        subject, inventory = self._subject, self._subject.inventory
        state = {key: value for each in subject.optimizers for key, value in optimizers.state_of(each).items()}
        self._start(inventory.parameters + [item for item in inventory.state if item.is_buffer], state, change)

    def after_update(self, optimizer: Any, site: Site | None) -> None:
        subject = self._subject
        rate, step = optimizers.learning_rate(optimizer), max(0, subject.watch.step - 1)
        change = Change(True, step, site, type(optimizer).__name__, rate, optimizers.epsilon(optimizer))
        subject.logbook.learning_rate = math.nan if rate is None else rate
        if self.unchecked and self.unchecked.is_update:
            self.unchecked = None
        state = optimizers.state_of(optimizer) if optimizer in subject.optimizers else {}
        self._scan(*subject.inventory.trainable(), state, change)

    def _start(self, items: list[Item], state: dict[tuple[str, str], Any], change: Change) -> None:
        items = [item for item in items if item.fetch() is not None]
        self._scan(items, [item.fetch() for item in items], state, change)

    def _scan(self, items: list[Item], found: list[Any], state: dict[tuple[str, str], Any], change: Change) -> None:
        first = next((tensor for tensor in found if tensors.has_memory(tensor)), None)
        if first is not None:
            sheet, found = sheet_for(first), [*found, *state.values()]
            if not (self._subject.known_bad or self._subject.excused) and sheet.surely_finite(found):
                return
            sheet.add_floats(found)
            sheet.request()
            self._scans.append(_Scan(sheet, items, state, change))

    def poll(self, wait: bool) -> Alarm | None:
        alarm = None
        while self._scans and (wait or len(self._scans) > 8 or self._scans[0].sheet.ready()):
            scan = self._scans.pop(0)
            try:
                bad = scan.sheet.read().bad
            finally:
                scan.sheet.close()
            if not alarm and (bad or self._subject.known_bad or self._subject.excused):
                alarm = self._judge(scan, bad)
        return alarm

    def close(self) -> None:
        while self._scans:
            self._scans.pop().sheet.close()

    def _judge(self, scan: _Scan, bad: dict[int, Counts]) -> Alarm | None:
        subject, items = self._subject, scan.items
        keys: list[Any] = [*(item.name for item in items), *scan.state]
        subject.known_bad -= {key for slot, key in enumerate(keys) if slot not in bad}
        harmed = []
        for slot, counts in sorted(bad.items()):
            item = items[slot] if slot < len(items) else None
            # A buffer may start at Inf, and a weight at -Inf, which forbids a choice.
            if item and not scan.change.is_update and not counts[0] and (item.is_buffer or not counts[1]):
                subject.tolerated[keys[slot]] = counts
            elif subject.is_new(keys[slot], counts):
                harmed.append(slot)
        excused, subject.excused = (
            subject.excused and scan.change.is_update,
            subject.excused and not scan.change.is_update,
        )
        if excused or (harmed and subject.is_ruined):
            subject.known_bad.update(keys[slot] for slot in harmed)
            return None
        alarm = self._alarm(scan, harmed) if harmed else None
        if alarm:
            alarm.harmed_state = [(subject, keys[slot]) for slot in harmed]
        return alarm

    def _alarm(self, scan: _Scan, harmed: list[int]) -> Alarm | None:
        subject, change, slot = self._subject, scan.change, harmed[0]
        if slot < len(scan.items):
            item: Item | None = scan.items[slot]
            name, tensor = scan.items[slot].name, scan.items[slot].fetch()
        else:
            (kind, owner), tensor = list(scan.state.items())[slot - len(scan.items)]
            item = _find(subject, lambda parameter: owner.startswith(parameter.name))
            name = f"the optimizer's {kind} of {item.name if item else owner}"
        output = summarise(tensors.to_host(tensor), name)
        if not output.bad:
            return None  # replaced since the scan
        fault = Fault(change.step, "optimizer" if change.is_update else "parameter", subject=name, output=output)
        locate(fault, change.site, item.layer if item else None)
        fault.kind, fault.device = kind_of(output), tensors.device_of(tensor)
        if len(harmed) > 1:
            fault.notes.append(f"{len(harmed) - 1} more tensors are non-finite too.")
        if change.is_update:
            fault.reason = "an update overwrites its inputs, so it cannot be run again"
            gradient = subject.logbook.last_gradient(item.layer.column) if item else None
            fault.notes += _likely_causes(change, gradient)
        else:
            fault.verdict, fault.step = "data", subject.watch.step
        return Alarm(subject, Diagnosis(fault), "weights")


def _find(subject: Subject, matches: Callable[[Any], bool]) -> Item | None:
    candidates = [item for item in subject.inventory.parameters if item.fetch() is not None and matches(item.fetch())]
    return max(candidates, key=lambda item: len(item.fetch().name), default=None)


def _likely_causes(change: Change, gradient: float | None) -> list[str]:
    rate = change.learning_rate
    facts = [change.optimizer or "The weights were written by hand"]
    facts += [] if rate is None else [f"learning rate {rate:.3g}"]
    facts += [] if gradient is None else [f"largest gradient of this layer {gradient:.3g}"]
    notes = [", ".join(facts) + "."]
    if rate is not None and not math.isfinite(rate):
        notes.append("The learning rate itself is not finite: look at its schedule.")
    elif change.epsilon == 0:
        notes.append("epsilon is 0, so a weight that has had no gradient yet gets 0 / 0.")
    elif change.epsilon is not None and gradient is not None and gradient > 1e19:
        notes.append("The square of that gradient overflows float32.")
    return notes
