"""Finds the parts that a checkpoint lacks: by its own numbers, by an index, and by the checkpoint before it."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
from collections import defaultdict
from pathlib import Path
from typing import Iterator, Sequence

from ...core import plain
from ...errors import UnreadableFile
from . import names, parts, pickles, reader
from .grouping import Group
from .parts import Part, Rank

_MAX_NAMED = 10_000  # a name may claim any number of parts


class MissingParts:
    """Answers for each of the given checkpoints, and reads each folder's indexes once."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self._previous = _previous_checkpoints(groups)
        self._absent: dict[Path, dict[str, list[set[str]]]] = {}

    def of(self, group: Group) -> list[str]:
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
        """An index counts if it names one of the files, or if the whole folder is one checkpoint."""
        asked = set()
        for part in files:
            folder = part.path.parent
            asked.add((folder, part.path.name))
            if _is_folder_of_one_save(part):
                asked.add((folder, ""))
        lists = {}
        for folder, name in asked:
            if folder not in self._absent:
                self._absent[folder] = _absent_by_indexes(folder)
            for absent in self._absent[folder].get(name, ()):
                lists[id(absent)] = absent
        for absent in lists.values():
            yield from absent


def _previous_checkpoints(groups: Sequence[Group]) -> dict[int, Group]:
    """Map the id of each numbered checkpoint to the one before it in its run."""
    series = defaultdict(list)
    for group in groups:
        progress = group.progress
        if progress.counts:
            series[progress.series, progress.occasions].append((progress.position, group))
    previous = {}
    for members in series.values():
        members.sort(key=lambda member: member[0])
        for (earlier_position, earlier), (position, group) in zip(members, members[1:]):
            if earlier_position < position:
                previous[id(group)] = earlier
    return previous


def _is_folder_of_one_save(part: Part) -> bool:
    if part.is_in_trainer_folder:
        return True
    folder = names.read("".join(part.home[-1:]))
    return bool(folder.counters or folder.occasions) and not part.name.counters


def _missing_shards(files: list[Part]) -> Iterator[str]:
    """Go by the numbers in names such as `model-00001-of-00002`."""
    present = defaultdict(set)
    for part in files:
        name = part.path.name
        shard = parts.shard_in(name)
        if shard is None:
            continue
        width = 1
        if shard[2].startswith("0") or shard[1].startswith("0"):
            width = len(shard[1])
        pattern = (part.path.parent, name[: shard.start()], width, name[shard.end(1) :], int(shard[2]))
        present[pattern].add(int(shard[1]))
    for (_, start, width, end, total), numbers in present.items():
        first = min(*numbers, 1)
        for number in range(first, first + min(total, _MAX_NAMED)):
            if number not in numbers:
                yield f"{start}{number:0{width}}{end}"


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
    with reader.opened(path) as file:
        texts = {node for _, node, _ in pickles.walk(pickles.load_safely(file)) if isinstance(node, str)}
    return {os.path.basename(text) for text in texts if text.endswith((".distcp", ".safetensors"))}


def _has_metadata(group: Group) -> bool:
    return any(parts.is_metadata(part.path) for part in group.parts)


def _missing_by_metadata(group: Group, previous: Group) -> Iterator[str]:
    """Go by the files that `.metadata` names. Paddle cannot load a distributed checkpoint without it."""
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
        yield from (name for name in listed if not part.path.with_name(name).exists())


def _missing_ranks(role: str, files: list[Part], previous: list[Part], has_metadata: bool) -> Iterator[str]:
    """Find gaps among the ranks, and ranks that only the previous checkpoint has. Metadata knows better than both."""
    present = _ranks_by_words([part for part in files if not (has_metadata and part.is_distributed)])
    earlier = _ranks_by_words(previous)
    for words, found in present.items():
        expected = earlier[words] | _grid(found)
        for ranks in expected - found:
            yield f"the {role} of " + ", ".join(f"{rank.word} {rank.number}" for rank in ranks)
        for index, word in enumerate(words):
            numbers = {ranks[index].number for ranks in expected | found}
            gaps = set(range(parts.first_number(word), min(max(numbers), _MAX_NAMED))) - numbers
            yield from (f"the {role} of {word} {number}" for number in gaps)


def _ranks_by_words(files: list[Part]) -> dict[tuple[str, ...], set[tuple[Rank, ...]]]:
    result: dict[tuple[str, ...], set[tuple[Rank, ...]]] = defaultdict(set)
    for part in files:
        if part.ranks:
            result[tuple(rank.word for rank in part.ranks)].add(part.ranks)
    return result


def _grid(found: set[tuple[Rank, ...]]) -> set[tuple[Rank, ...]]:
    """Return every combination, such as each `tp` with each `pp`, if most of them are there."""
    axes = [set(axis) for axis in zip(*found)]
    if math.prod(map(len, axes)) >= 2 * len(found):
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
