"""Which files make up one checkpoint, and which of its parts are missing. In doubt, files are taken together."""

from __future__ import annotations

import contextlib
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Hashable, Iterable, Iterator

from ...core import plain
from ...errors import UnreadableFile
from . import pickles, reader

_SHARD = re.compile(r"(\d+)-of-(\d+)")
_RANK = re.compile(r"(?<![a-z])(rank|tp|pp|mp|dp|moe|shard|sharding|worker|part)[-_]?(\d+)")
_DISTRIBUTED = re.compile(r"\d+_\d+\.distcp")
_STEP_FOLDER = re.compile(
    r"(.*[-_.])?(checkpoint|ckpt|epoch|iter|iteration|step)[-_]?\d+.*|\d+|(best|latest|last|final).*"
)
_NOT_WEIGHTS = frozenset({"optimizer", "optim", "opt", "master", "scheduler", "scaler"})
_ROLES = _NOT_WEIGHTS | {"model", "state", "states", "dict", "weight", "weights", "params", "ema"}
_OCCASIONS = frozenset({"best", "latest", "last", "final"})
_MAX_NAMED = 10_000


def _words(name: str) -> list[str]:
    """Without the numbers of shards and ranks."""
    return re.findall(r"\d+|[^\W\d_]+", _RANK.sub(" ", _SHARD.sub(" ", name.lower())))


def _own_words(file: Path) -> list[str]:
    return [] if _DISTRIBUTED.fullmatch(file.name.lower()) else _words(file.stem)


def holds_weights(file: Path) -> bool:
    """By its name, and by its folder's where that only says what it holds."""
    folder = _words(file.parent.name)
    words = [*_own_words(file), *(folder if _ROLES.issuperset(folder) else ())]
    return file.suffix.lower() != ".pdopt" and _NOT_WEIGHTS.isdisjoint(words)


def home_of(file: Path) -> Path:
    """The folder of its checkpoint. A Trainer's may have any folders in it, and others one for each rank or role."""
    trainers = (folder for folder in file.parents if re.fullmatch(r"checkpoint-\d+", folder.name.lower()))
    folder = next(trainers, file.parent)
    while folder.name not in ("", "..") and _ROLES.issuperset(_words(folder.name)):
        folder = folder.parent
    return folder


def files_at_home_in(home: Path) -> Iterator[Path]:
    for folder, inner, names in os.walk(home):
        inner[:] = [name for name in inner if home_of(Path(folder, name, "file")) == home]
        yield from filter(reader.is_checkpoint_file, (Path(folder, name) for name in names))


def _identity(file: Path) -> tuple[Path, tuple[str, ...]]:
    """`G_5` goes with `D_5`, `model` with `optimizer`, and in a folder such as `epoch_5` any name with any other."""
    home, words = home_of(file), [word for word in _own_words(file) if word not in _ROLES]
    name = home.absolute().name.lower()
    if name.startswith("checkpoint-"):
        return home, ()
    marks = tuple(word for word in words if word.isdigit() or word in _OCCASIONS)
    return home, marks if marks or _STEP_FOLDER.fullmatch(name) else tuple(words)


def group(files: Iterable[Path]) -> list[list[Path]]:
    """Optimizer state under a name of its own may belong to any weights beside it that have none."""
    groups: dict[tuple[Path, tuple[str, ...]], list[Path]] = defaultdict(list)
    for file in files:
        groups[_identity(file)].append(file)
    strays = {key: files for key, files in groups.items() if not any(map(holds_weights, files))}
    bare = {key: files for key, files in groups.items() if all(map(holds_weights, files))}
    for (home, words), stray in strays.items():
        numbers = {word for word in words if word.isdigit()}
        owners = [files for key, files in bare.items() if key[0] == home and numbers <= set(key[1])]
        for owner in owners:
            owner += stray
        if owners:
            del groups[home, words]
    return list(groups.values())


def missing_parts(files: list[Path], earlier: list[list[Path]]) -> list[str]:
    """By their own numbers, by an index beside them, and by the ranks of `earlier` checkpoints of the same run."""
    names = {file.name for file in files}
    missing = {name for file in files for name in _shards_beside(file) if name not in names}
    for folder in {file.parent for file in files}:
        for listed in _listed_in(folder):
            is_ours = not names.isdisjoint(listed) or _STEP_FOLDER.fullmatch(folder.name.lower())
            missing.update(name for name in listed if is_ours and not (folder / name).exists())
    usual = next((_ranks(other) for other in reversed(earlier) if _series(other) == _series(files)), {})
    for (word, role), numbers in _ranks(files).items():
        expected = {*range(min(min(numbers), 1), min(max(numbers), _MAX_NAMED)), *usual.get((word, role), ())}
        missing.update(f"the {role} of {word} {number}" for number in expected - numbers)
    return sorted(missing)


def _shards_beside(file: Path) -> Iterator[str]:
    match = _SHARD.search(file.name)
    for number in range(1, min(int(match[2]), _MAX_NAMED) + 1) if match else ():
        assert match is not None
        yield f"{file.name[: match.start()]}{number:0{len(match[1])}}{file.name[match.end(1) :]}"


def _listed_in(folder: Path) -> Iterator[set[str]]:
    """The files that each index names: a Trainer's, or that of `paddle.distributed.save_state_dict`."""
    for index in folder.glob("*.index*.json"):
        with contextlib.suppress(UnreadableFile, LookupError, TypeError, AttributeError):
            yield {os.path.basename(name) for name in plain.parse_json(plain.read_bytes(index))["weight_map"].values()}
    for index in folder.glob("*.metadata"):
        with contextlib.suppress(UnreadableFile), reader.opened(index) as file:
            texts = [node for _, node, _ in pickles.walk(pickles.load_inert(file)) if isinstance(node, str)]
            yield {os.path.basename(text) for text in texts if text.endswith(".distcp")}


def _ranks(files: list[Path]) -> dict[tuple[str, str], set[int]]:
    """The numbers that are there, for each word that counts ranks, such as "tp", in weights and in optimizer state."""
    ranks: dict[tuple[str, str], set[int]] = defaultdict(set)
    for file in files:
        role = "weights" if holds_weights(file) else "optimizer state"
        for word, number in _RANK.findall(file.relative_to(home_of(file)).as_posix().lower()):
            ranks[word, role].add(int(number))
        if _DISTRIBUTED.fullmatch(file.name.lower()) and not any(file.parent.glob("*.metadata")):
            ranks["rank", role].add(int(file.name.partition("_")[0]))
    return ranks


def _series(files: list[Path]) -> Hashable:
    home, words = _identity(files[0])
    return home.parent if not words else home, re.sub(r"\d+", "#", " ".join([home.name, *words]))
