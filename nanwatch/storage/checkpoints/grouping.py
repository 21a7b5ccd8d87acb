"""Decides which files make up one checkpoint. In doubt, files are taken together."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Callable, Hashable, Sequence

from . import names, order
from .parts import Part


@dataclass
class Group:
    """The files of one checkpoint."""

    weights: list[Part] = field(default_factory=list)
    state: list[Part] = field(default_factory=list)  # of an optimizer, a scheduler or a scaler

    @property
    def parts(self) -> list[Part]:
        return [*self.weights, *self.state]

    @property
    def progress(self) -> order.Progress:
        return self.parts[0].progress


def group(parts: Sequence[Part], holds_weights: Callable[[Part], bool]) -> list[Group]:
    """Sort files into checkpoints."""
    weights = {part.path for part in parts if holds_weights(part)}
    schedules = _schedules([part for part in parts if part.path in weights])
    groups: dict[Hashable, Group] = defaultdict(Group)
    for part in parts:
        key = _key(part, schedules)
        if part.path in weights:
            groups[key].weights.append(part)
        else:
            groups[key].state.append(part)
    return _with_state_assigned(list(groups.values()))


def _family(part: Part) -> Hashable:
    """Return what the files that one line of a script saves again and again have in common."""
    units = tuple(counter.unit for counter in part.name.counters)
    return part.home, part.name.run, units, part.name.occasions


def _schedules(weights: Sequence[Part]) -> dict[Hashable, int]:
    """Give the same number to families that were saved at the same steps. Others are different runs."""
    saves = defaultdict(set)
    for part in weights:
        saves[_family(part)].add(part.name.counters)
    numbers: dict[Hashable, int] = {}
    schedules = {}
    for family, steps in saves.items():
        schedules[family] = numbers.setdefault(frozenset(steps), len(numbers))
    return schedules


def _key(part: Part, schedules: dict[Hashable, int]) -> Hashable:
    """`G_5` goes with `D_5`, `model` with `optimizer`, and in a folder such as `epoch_5` any name with any other."""
    name = part.name
    folder = names.read("".join(part.home[-1:]))
    if part.is_in_trainer_folder:
        return part.home
    if folder.is_only_counters and not name.counters and not name.occasions:
        return part.home
    if name.marks or name.occasions:
        return part.home, name.counters, name.marks, name.occasions, schedules.get(_family(part))
    if folder.has_unit or folder.occasions or (folder.counters and not folder.words):
        return part.home
    return part.home, name.words, name.networks


def _with_state_assigned(groups: list[Group]) -> list[Group]:
    """Give optimizer state under a name of its own to all weights beside it that it may belong to."""
    same_marks = defaultdict(list)
    without_state = defaultdict(list)  # under each of their marks, and under None
    for each in groups:
        if not each.weights:
            continue
        first = each.weights[0]
        if first.name.counters:
            same_marks[first.home, first.name.marks].append(each)
        if not each.state:
            for mark in (None, *first.name.marks):
                without_state[first.home, mark].append(each)

    kept = []
    for each in groups:
        if each.weights:
            kept.append(each)
            continue
        home = each.state[0].home
        marks = each.state[0].name.marks
        candidates = min((without_state[home, mark] for mark in (None, *marks)), key=len)
        owners = [owner for owner in candidates if marks <= owner.weights[0].name.marks]
        owners = owners or same_marks[home, marks]
        for owner in owners:
            owner.state.extend(each.state)
        if not owners:
            kept.append(each)
    return kept
