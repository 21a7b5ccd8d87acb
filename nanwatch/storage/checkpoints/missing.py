"""Finds the parts that a checkpoint lacks: by its own numbers, by an index, and by the checkpoint before it."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
from collections import defaultdict
from pathlib import Path
from typing import Hashable, Iterator, NamedTuple, Sequence

from ...core import plain
from ...errors import UnreadableFile
from . import names, order, parts, pickles, reader
from .grouping import Group
from .parts import Part, RankInName

_MAX_NAMED = 10_000  # a name may claim any number of parts


class _ShardSeries(NamedTuple):
    """Holds what the names of one model's shards have in common."""

    folder: Path
    prefix: str
    digits: int  # of the shard's number, with its leading zeros
    suffix: str
    total: int


class MissingParts:
    """Finds what each of the given checkpoints lacks. It reads each folder's index files only once."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self._previous = {**_previous_checkpoints(groups), **_checkpoints_before_latest(groups)}
        self._absent: dict[Path, dict[str, list[set[str]]]] = {}

    def of(self, group: Group) -> list[str]:
        """Return a file name or a description for each part that this checkpoint lacks."""
        previous = self._previous.get(id(group), Group())
        missing = {
            *_missing_shards(group.parts),
            *self._missing_by_index(group.parts),
            *_missing_by_metadata(group, previous),
            *_missing_ranks("weights", group.weights, previous.weights, _has_metadata(group)),
            *_missing_ranks("optimizer state", group.state, previous.state, _has_metadata(group)),
            *_missing_networks(group, previous),
            *_missing_optimizer_state(group, previous),
        }
        return sorted(missing, key=names.natural_order)

    def _missing_by_index(self, files: list[Part]) -> Iterator[str]:
        """Yield the absent files that an index names.

        An index counts if it names one of these files, or if the whole folder is one checkpoint.
        """
        asked = set()
        for part in files:
            folder = part.path.parent
            asked.add((folder, part.path.name))
            if _is_folder_of_one_save(part):
                asked.add((folder, ""))
        lists = {}  # by id, since each of a checkpoint's many files leads to the same list
        for folder, name in asked:
            if folder not in self._absent:
                self._absent[folder] = _absent_by_indexes(folder)
            for absent in self._absent[folder].get(name, ()):
                lists[id(absent)] = absent
        for absent in lists.values():
            yield from absent


def _previous_checkpoints(groups: Sequence[Group]) -> dict[int, Group]:
    """Map the id of each checkpoint with a step or a date to the one before it in its run."""
    series = defaultdict(list)
    for group in groups:
        progress = group.progress
        if progress.counts or progress.date:
            position = (progress.date, progress.position)
            series[progress.series, progress.occasions].append((position, group))
    previous = {}
    for members in series.values():
        members.sort(key=lambda member: member[0])
        for (earlier_position, earlier), (position, group) in zip(members, members[1:]):
            if earlier_position < position:
                previous[id(group)] = earlier
    return previous


def _checkpoints_before_latest(groups: Sequence[Group]) -> dict[int, Group]:
    """Map the id of each `latest` checkpoint to the furthest other one of its run, by their names.

    Training resumes from `latest`. A `best` or a `final` often holds only weights on purpose, and gets no such entry.
    """
    by_path = {}
    runs: dict[Hashable, list[order.Candidate]] = defaultdict(list)
    latest = []
    for group in groups:
        progress = group.progress
        if progress.is_named_latest:
            latest.append(group)
        elif group.weights and "final" not in progress.occasions:
            path = str(group.weights[0].path)
            by_path[path] = group
            runs[progress.run].append(order.Candidate(path, 0.0, progress))
    furthest_by_run = {run: order.newest(candidates) for run, candidates in runs.items()}
    previous = {}
    for group in latest:
        furthest = furthest_by_run.get(group.progress.run)
        if furthest is not None:
            previous[id(group)] = by_path[furthest.path]
    return previous


def _is_folder_of_one_save(part: Part) -> bool:
    if part.is_in_trainer_folder:
        return True
    folder = part.folder_name
    return bool(folder.counters or folder.occasions) and not part.name.counters


def _missing_shards(files: list[Part]) -> Iterator[str]:
    """Yield the names of absent shards, from the numbers in names such as `model-00001-of-00002`."""
    present = defaultdict(set)
    for part in files:
        name = part.path.name
        shard = parts.shard_in(name)
        if shard is None:
            continue
        digits = 1
        if shard["total"].startswith("0") or shard["number"].startswith("0"):
            digits = len(shard["number"])
        prefix = name[: shard.start("number")]
        suffix = name[shard.end("number") :]
        series = _ShardSeries(part.path.parent, prefix, digits, suffix, int(shard["total"]))
        present[series].add(int(shard["number"]))
    for series, numbers in present.items():
        first = min(*numbers, 1)  # shards count from 0 or from 1
        for number in range(first, first + min(series.total, _MAX_NAMED)):
            if number not in numbers:
                yield f"{series.prefix}{number:0{series.digits}}{series.suffix}"


def _absent_by_indexes(folder: Path) -> dict[str, list[set[str]]]:
    """Return the absent files of each index, under each name in that index and under ""."""
    result = defaultdict(list)
    for listed in _indexes_in(folder):
        absent = {name for name in listed if not (folder / name).exists()}
        if absent:
            for name in ("", *listed):
                result[name].append(absent)
    return result


def _indexes_in(folder: Path) -> Iterator[set[str]]:
    """Yield the files that each index of a toolkit names."""
    for index in folder.glob("*.index*.json"):
        with contextlib.suppress(UnreadableFile, LookupError, TypeError, AttributeError):
            weight_map = plain.parse_json(plain.read_bytes(index))["weight_map"]
            yield {os.path.basename(name) for name in weight_map.values()}
    for index in folder.glob("*.metadata"):
        if not parts.is_metadata(index):  # Paddle's own is a part of its checkpoint
            with contextlib.suppress(UnreadableFile):
                yield _listed_in_metadata(index)


def _listed_in_metadata(path: Path) -> set[str]:
    """Return the names of the files that a `.metadata` file mentions."""
    with reader.opened(path) as file:
        nodes = pickles.walk(pickles.load_safely(file))
        texts = {node.value for node in nodes if isinstance(node.value, str)}
    return {os.path.basename(text) for text in texts if text.endswith((".distcp", ".safetensors"))}


def _has_metadata(group: Group) -> bool:
    return any(parts.is_metadata(part.path) for part in group.parts)


def _missing_by_metadata(group: Group, previous: Group) -> Iterator[str]:
    """Yield the absent files that `.metadata` names, or that file itself: Paddle cannot load the rest without it."""
    is_distributed = any(part.is_distributed for part in group.parts)
    if is_distributed and _has_metadata(previous) and not _has_metadata(group):
        yield "a .metadata file"
    for part in group.parts:
        if not parts.is_metadata(part.path):
            continue
        try:
            listed = _listed_in_metadata(part.path)
        except UnreadableFile:
            yield f"a readable {part.path.name}"
            continue
        for name in listed:
            if not part.path.with_name(name).exists():
                yield name


def _missing_ranks(role: str, files: list[Part], previous: list[Part], has_metadata: bool) -> Iterator[str]:
    """Find gaps among the ranks, and ranks that only the previous checkpoint has."""
    if has_metadata:  # it lists the distributed files exactly, so there is no need to guess
        files = [part for part in files if not part.is_distributed]
    present = _ranks_by_words(files)
    earlier = _ranks_by_words(previous)
    for words, found in present.items():
        expected = earlier[words] | _grid(found)
        for ranks in expected - found:
            yield f"the {role} of " + ", ".join(f"{rank.word} {rank.number}" for rank in ranks)
        for index, word in enumerate(words):
            numbers = {ranks[index].number for ranks in expected | found}
            gaps = set(range(parts.first_number(word), min(max(numbers), _MAX_NAMED))) - numbers
            for number in gaps:
                yield f"the {role} of {word} {number}"


def _ranks_by_words(files: list[Part]) -> dict[tuple[str, ...], set[tuple[RankInName, ...]]]:
    """Group the files' ranks by their words, such as ("tp", "pp")."""
    result: dict[tuple[str, ...], set[tuple[RankInName, ...]]] = defaultdict(set)
    for part in files:
        if part.ranks:
            words = tuple(rank.word for rank in part.ranks)
            result[words].add(part.ranks)
    return result


def _grid(found: set[tuple[RankInName, ...]]) -> set[tuple[RankInName, ...]]:
    """Return every combination, such as each `tp` with each `pp`, if most of them are there."""
    axes = [set(axis) for axis in zip(*found)]
    combinations = math.prod(len(axis) for axis in axes)
    if combinations >= 2 * len(found):
        return set()
    return set(itertools.product(*axes))


def _missing_optimizer_state(group: Group, previous: Group) -> Iterator[str]:
    """Find that a save has ended between the weights and the optimizer's state."""
    if group.weights and previous.state and not group.state:
        yield f"a file like {previous.state[0].path.name}"


def _missing_networks(group: Group, previous: Group) -> Iterator[str]:
    """Find the discriminator that a save did not reach after it had written the generator."""
    present = {part.name.networks for part in group.weights}
    if not present or not all(present):
        return
    for part in previous.weights:
        if part.name.networks and part.name.networks not in present:
            yield f"a file like {part.path.name}"
