"""Decides which files make up one checkpoint. In doubt, files are taken together."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Callable, Hashable, Sequence

from . import order
from .parts import Part


@dataclass
class Group:
    """Holds the files of one checkpoint."""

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
    """Return a key that is the same for all files of one checkpoint.

    `G_5` goes with `D_5`, and `model` with `optimizer`. In a folder such as `epoch_5`, any name goes with any other.
    """
    name = part.name
    folder = part.folder_name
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
    """Add optimizer state that has a name of its own to all weights beside it that it may belong to."""
    weights = _WeightsIndex(groups)
    kept = []
    for checkpoint in groups:
        if checkpoint.weights:
            kept.append(checkpoint)
            continue
        owners = weights.owners_of(checkpoint.state[0])
        for owner in owners:
            owner.state.extend(checkpoint.state)
        if not owners:
            kept.append(checkpoint)
    return kept


class _WeightsIndex:
    """Finds the groups that have weights by their folder and their marks, without a search through all of them."""

    def __init__(self, groups: list[Group]) -> None:
        self._by_all_marks: dict[Hashable, list[Group]] = defaultdict(list)
        self._without_state: dict[Hashable, list[Group]] = defaultdict(list)  # under each mark, and under None
        for checkpoint in groups:
            if not checkpoint.weights:
                continue
            first = checkpoint.weights[0]
            if first.name.counters:
                self._by_all_marks[first.home, first.name.marks].append(checkpoint)
            if not checkpoint.state:
                for mark in (None, *first.name.marks):
                    self._without_state[first.home, mark].append(checkpoint)

    def owners_of(self, state: Part) -> list[Group]:
        """Return the groups that had no state and have all of this file's marks, or else those with just its marks."""
        marks = state.name.marks
        lists = [self._without_state[state.home, mark] for mark in (None, *marks)]
        candidates = min(lists, key=len)  # an owner is in every list, so the shortest is enough
        owners = [owner for owner in candidates if marks <= owner.weights[0].name.marks]
        if owners:
            return owners
        return self._by_all_marks[state.home, marks]
