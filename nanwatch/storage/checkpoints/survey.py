"""Assesses each checkpoint by all of its files, and picks the newest that is whole and clean."""

from __future__ import annotations

import dataclasses
import os
from collections import Counter, defaultdict
from pathlib import Path
from typing import Hashable, NamedTuple

from . import blow_ups, discovery, grouping, infinities, order, parts
from .contents import Scanned, scan_file
from .grouping import Group
from .missing import MissingParts
from .parts import Part
from .tensor_kinds import TensorKind

_MISSING_SHOWN = 6
_FLAWS_OF_RESCUES = {
    "rescue-incomplete": "it lacks the weights that were not finite",
    "rescue-diverged": "it was saved after training had blown up",
}


@dataclasses.dataclass
class Checkpoint:
    """Says whether one checkpoint is whole and clean. `nanwatch scan --json` prints these fields."""

    path: str  # what to load: its one file of weights, or else its folder
    files: list[str]
    modified: float
    missing: list[str]
    flaw: str | None  # None if it is clean


class Survey(NamedTuple):
    """Holds all that `nanwatch scan` found."""

    files: list[Scanned]  # those that were asked for
    checkpoints: list[Checkpoint]
    newest_clean: str | None


class _Files:
    """Scans each file once, when it is first needed."""

    def __init__(self, scanned: dict[Path, Scanned]) -> None:
        self._scanned = dict(scanned)

    def get(self, path: Path) -> Scanned:
        if path not in self._scanned:
            self._scanned[path] = scan_file(path)
        return self._scanned[path]

    def of(self, files: list[Part]) -> list[tuple[Part, Scanned]]:
        """Return each file that holds tensors, with the result of its scan."""
        return [(part, self.get(part.path)) for part in files if not parts.is_metadata(part.path)]

    def holds_weights(self, part: Part) -> bool:
        """Tell by its name whether a file holds weights. Look into one such as `master.pdparams`: it may be a model."""
        if not part.is_named_as_state:
            return True
        return part.path.suffix.lower() == ".pdparams" and TensorKind.PARAMETER in self.get(part.path).kinds

    def reclassify_infinities(self, groups: list[Group]) -> None:
        """Decide again which infinities are intended, now with the other files as evidence."""
        runs: dict[Hashable, list[infinities.SavedFile]] = defaultdict(list)
        for group in sorted(groups, key=self.age):
            run = runs[group.progress.run]
            for part, file in self.of(group.parts):
                run.append(infinities.SavedFile(part.counterpart_key, file.fingerprint, file.finite, file.non_finite))
        intended = infinities.intended_in(runs.values())
        for path, file in self._scanned.items():
            self._scanned[path] = dataclasses.replace(file, intended=intended)

    def age(self, group: Group) -> tuple[object, ...]:
        """Return a sort key, oldest first. A checkpoint without a number comes after those with one."""
        progress = group.progress
        times = [file.modified for _, file in self.of(group.parts)]
        return not progress.counts, tuple(progress.counts), progress.position, max(times, default=0.0)


def survey(asked: list[Path], scanned: dict[Path, Scanned]) -> Survey:
    """Assess the checkpoints that the asked files belong to. Their other parts are scanned too."""
    files = _Files(scanned)
    all_groups = grouping.group(parts.read_all(discovery.with_neighbours(asked)), files.holds_weights)
    wanted = set(asked)
    groups = []
    for group in all_groups:
        if any(part.path in wanted for part in group.parts):
            groups.append(group)
    files.reclassify_infinities(groups)

    missing = MissingParts(all_groups)
    checkpoints_under: Counter[Path] = Counter()  # for each folder
    for group in all_groups:
        checkpoints_under.update(group.parts[0].path.parents)
    checkpoints = [_assess(group, files, missing.of(group), checkpoints_under) for group in groups]
    _flag_blow_ups(groups, checkpoints, files)
    clean = []
    for group, checkpoint in zip(groups, checkpoints):
        if checkpoint.flaw is None:
            clean.append(order.Candidate(checkpoint.path, checkpoint.modified, group.progress))

    results = [files.get(path) for path in scanned]
    newest = order.newest(clean)
    if newest is None:
        return Survey(results, checkpoints, None)
    return Survey(results, checkpoints, newest.path)


def _flag_blow_ups(groups: list[Group], checkpoints: list[Checkpoint], files: _Files) -> None:
    """Give a flaw to each checkpoint whose weights have grown far beyond those of an earlier one of its run."""
    runs: dict[Hashable, list[tuple[Checkpoint, float]]] = defaultdict(list)
    for group, checkpoint in sorted(zip(groups, checkpoints), key=lambda pair: files.age(pair[0])):
        weights = [file for _, file in files.of(group.weights)]
        size = sum(file.weight_size for file in weights)
        if checkpoint.flaw is None and size > 0:
            tensor_count = sum(file.tensors for file in weights)  # another count means another model
            runs[group.progress.run, tensor_count].append((checkpoint, size))
    for run in runs.values():
        for index, good_index in blow_ups.blown_up([size for _, size in run]).items():
            checkpoint, size = run[index]
            good, good_size = run[good_index]
            checkpoint.flaw = f"its weights have blown up to {size / good_size:.3g} times those of {good.path}"


def _assess(group: Group, files: _Files, missing: list[str], checkpoints_under: Counter[Path]) -> Checkpoint:
    """Find the path from which a checkpoint is loaded, and what is wrong with it."""
    results = files.of(group.parts)
    if not results:  # only its metadata is there
        return Checkpoint(str(_folder_of(group)), [], 0.0, missing, _flaw([], missing, has_weights=False))
    weights = [(part, file) for part, file in files.of(group.weights) if file.has_weights]
    if weights:
        main_part, main = max(weights, key=_preference)
    else:
        main_part, main = max(results, key=_preference)

    model_files = [part for part, _ in weights if part.path.suffix.lower() != ".pdema"]
    folder = _folder_of(group)
    is_split_in_own_folder = len(model_files) > 1 and checkpoints_under[folder] == 1
    path = main.path
    if main_part.is_in_trainer_folder or main_part.is_distributed or is_split_in_own_folder:
        path = str(folder)
    scans = [file for _, file in results]
    flaw = _flaw(scans, missing, has_weights=bool(weights))
    for name, flaw_of_rescue in _FLAWS_OF_RESCUES.items():
        if flaw is None and main_part.path.name.startswith(name):
            flaw = flaw_of_rescue
    return Checkpoint(path, [file.path for file in scans], main.modified, missing, flaw)


def _preference(result: tuple[Part, Scanned]) -> tuple[bool, bool, int, float]:
    """Return a key that is largest for the file that stands for its checkpoint."""
    part, file = result
    is_pdparams = part.path.suffix.lower() == ".pdparams"
    rank_sum = sum(rank.number for rank in part.ranks)
    return not part.is_ema, is_pdparams, -rank_sum, file.modified


def _folder_of(group: Group) -> Path:
    """Return the Trainer's folder that a checkpoint is in, or else the innermost that holds all of its files."""
    for folder in group.parts[0].path.parents:
        if parts.is_trainer_folder(folder.name):
            return folder
    folders = [part.path.parent for part in group.parts]
    if len({folder.is_absolute() for folder in folders}) > 1:
        return Path(os.path.commonpath([os.path.abspath(folder) for folder in folders]))
    return Path(os.path.commonpath(folders))


def _flaw(files: list[Scanned], missing: list[str], has_weights: bool) -> str | None:
    """Return the most serious reason why a checkpoint is not clean, or None if there is none."""
    for file in files:
        if file.bad:
            return f"{file.path} is poisoned"
    for file in files:
        if file.error:
            return f"{file.path} could not be checked"
    if missing:
        return f"it lacks {', '.join(missing[:_MISSING_SHOWN])}"
    if not has_weights:
        return "it holds no weights"
    return None
