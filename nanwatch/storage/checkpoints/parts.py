"""Reads a file's path as that of one part of a checkpoint: its folder, its rank, and what it holds."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Collection, Hashable, NamedTuple, Sequence

from . import names, order
from .names import Name

_PROCESS_WORDS = frozenset({"rank", "worker"})  # they count from 0
_PIECE_WORDS = frozenset({"part", "shard"})  # they count from 0 or from 1
_AXIS_WORDS = frozenset({"tp", "pp", "mp", "dp", "moe", "sharding"})  # the number may be a degree, not a rank
_RANK_WORDS = _PROCESS_WORDS | _PIECE_WORDS | _AXIS_WORDS
_RANK = re.compile(rf"(?<![a-z])({'|'.join(sorted(_RANK_WORDS))})[-_]?(\d+)(?!\.?\d)", re.IGNORECASE)
_TRAINER_RANK = re.compile(r"(model_state|optimizer)\.(tp|pp|shard|moe)\d\d", re.IGNORECASE)
_TRAINER_FOLDER = re.compile(r"checkpoint-\d+", re.IGNORECASE)
_SHARD = re.compile(r"(?P<number>\d+)-of-(?P<total>\d+)")
_NOT_A_SHARD = re.compile(r"(fold|epoch|step|iter|run|trial|seed|stage)[-_]?$", re.IGNORECASE)
_DISTRIBUTED = re.compile(r"(?P<rank>\d+)_(?P<id>\d+)\.(?P<suffix>distcp|safetensors)", re.IGNORECASE)
_METADATA = re.compile(r"\d+\.metadata")
_RESCUE = re.compile(r"(?P<name>rescue(-incomplete)?(-rank\d+)?)(-\d)?(\.\d)?(\.optimizer_weights)?")


class RankInName(NamedTuple):
    """Holds a number that tells the parts of one checkpoint apart, such as the 1 of `tp01`."""

    word: str
    number: int


class Part(NamedTuple):
    """Describes one file of a checkpoint."""

    path: Path
    home: tuple[str, ...]  # the checkpoint's folder, without the folders of ranks and roles
    name: Name  # without ranks and shards
    ranks: tuple[RankInName, ...]
    roles: frozenset[str]  # from its name and its folders
    is_distributed: bool  # written by `paddle.distributed.save_state_dict`

    @property
    def folder_name(self) -> Name:
        """Return what the name of the checkpoint's own folder says."""
        if not self.home:
            return Name()
        return names.read(self.home[-1])

    @property
    def is_in_trainer_folder(self) -> bool:
        return bool(self.home) and is_trainer_folder(self.home[-1])

    @property
    def progress(self) -> order.Progress:
        if self.is_in_trainer_folder:
            return order.progress_of(self.home, Name())
        return order.progress_of(self.home, self.name)

    @property
    def is_named_as_state(self) -> bool:
        """Tell whether its path says that it is not weights. `opt_125m` says more than that, so it may be a model."""
        if self.path.suffix.lower() == ".pdopt":
            return True
        if self.name.words:
            return "optimizer" in self.roles
        return not self.roles.isdisjoint(names.STATE_WORDS)

    @property
    def is_ema(self) -> bool:
        return self.path.suffix.lower() == ".pdema" or "ema" in self.roles

    @property
    def counterpart_key(self) -> Hashable:
        """Return a key that is the same for this file and the corresponding one in the run's other checkpoints."""
        content = (self.is_named_as_state, self.is_ema, self.path.suffix.lower())
        return self.name.words, self.name.networks, self.ranks, content


def is_metadata(path: Path) -> bool:
    """Tell whether it is the list of files that `paddle.distributed.save_state_dict` writes."""
    return _METADATA.fullmatch(path.name) is not None


def is_trainer_folder(name: str) -> bool:
    """Tell whether it is named as the folders that a Trainer saves are, such as `checkpoint-900`."""
    return _TRAINER_FOLDER.fullmatch(name) is not None


def may_be_inner_folder(name: str) -> bool:
    """Tell whether a folder is named only for a rank or a role, as `rank_1` and `model_state` are."""
    return name not in ("", "..") and names.read(_RANK.sub("_", name)).is_only_roles


def shard_in(name: str) -> re.Match[str] | None:
    """Find the two numbers of `model-00001-of-00002`."""
    match = _SHARD.search(name)
    if match is None or _NOT_A_SHARD.search(name[: match.start()]):
        return None
    return match


def first_number(word: str) -> int:
    """Return the number at which ranks under this word start at the latest."""
    if word in _PIECE_WORDS:
        return 1
    return 0


def read(file: Path, rank_words: Collection[str] = _RANK_WORDS, is_beside_metadata: bool = False) -> Part:
    """Read one path. Only the numbers after `rank_words` are taken for ranks."""
    ranks: list[RankInName] = []

    def take_rank(match: re.Match[str]) -> str:
        """Move a rank out of a name and into `ranks`."""
        word = match[1].lower()
        if word not in rank_words:
            return match[0]
        ranks.append(RankInName(word, int(match[2])))
        return "_"

    folders = []
    for folder in Path(os.path.abspath(file)).parts[1:-1]:
        if may_be_inner_folder(folder):
            folder = _RANK.sub(take_rank, folder)
        if folder.strip("_-."):
            folders.append(folder)

    process = _process_of(file, is_beside_metadata)
    if process is not None:
        ranks.append(RankInName("rank", process))
    is_distributed = process is not None or is_metadata(file)
    if is_distributed:
        name = Name()
    else:
        name = names.read(_RANK.sub(take_rank, _stem_without_part_numbers(file)))

    home = _home_in(folders)
    roles = set(name.roles)
    if len(folders) > len(home):
        roles.update(names.read(folders[-1]).roles)
    return Part(file, home, name, tuple(ranks), frozenset(roles), is_distributed)


def _stem_without_part_numbers(file: Path) -> str:
    """Return a file's stem without the numbers of a shard, or of the models and optimizers of a rescue."""
    stem = file.stem
    rescue = _RESCUE.fullmatch(stem)
    if rescue:
        stem = rescue["name"]
    shard = shard_in(stem)
    if shard:
        stem = stem.replace(shard[0], "_")
    return stem


def _process_of(file: Path, is_beside_metadata: bool) -> int | None:
    """Return the rank of `<rank>_<id>.distcp`. Without metadata, `3_900.safetensors` may be an epoch and a step."""
    match = _DISTRIBUTED.fullmatch(file.name)
    if match is None:
        return None
    if is_beside_metadata or match["id"] == "0" or match["suffix"].lower() == "distcp":
        return int(match["rank"])
    return None


def _home_in(folders: list[str]) -> tuple[str, ...]:
    """Return the folders down to the checkpoint's own.

    A Trainer's folder may have any folders in it. Other checkpoints have one for each role at most.
    """
    for end in range(len(folders), 0, -1):
        if is_trainer_folder(folders[end - 1]):
            return tuple(folders[:end])
    home = list(folders)
    while home and names.read(home[-1]).is_only_roles:
        home.pop()
    return tuple(home)


def read_all(files: Sequence[Path]) -> list[Part]:
    """Read each path. A number is a rank only if the run's files show that, so `lora_rank8` alone is whole."""
    with_metadata = {file.parent for file in files if is_metadata(file)}
    guesses = [read(file, is_beside_metadata=file.parent in with_metadata) for file in files]
    runs = [guess.progress.run for guess in guesses]
    numbers: dict[tuple[Hashable, str], set[int]] = defaultdict(set)
    for guess, run in zip(guesses, runs):
        for rank in guess.ranks:
            numbers[run, rank.word].add(rank.number)

    parts = []
    for guess, run in zip(guesses, runs):
        words = {rank.word for rank in guess.ranks}
        confirmed = {word for word in words if _are_ranks(guess, word, numbers[run, word])}
        if confirmed == words:
            parts.append(guess)
        else:
            parts.append(read(guess.path, confirmed, guess.path.parent in with_metadata))
    return parts


def _are_ranks(part: Part, word: str, numbers: set[int]) -> bool:
    """Tell ranks, which count up one by one, from a setting that was tried at 4, 8 and 16."""
    if _TRAINER_RANK.match(part.path.name) or {0, 1} <= numbers:
        return True
    if len(numbers) < 2:
        return False
    lowest = min(numbers)
    highest = max(numbers)
    if lowest <= first_number(word):
        return 2 * len(numbers) > highest
    if word in _AXIS_WORDS or "lora" in part.name.words:
        return False
    return highest - lowest + 1 == len(numbers)
