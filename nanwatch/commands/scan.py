"""`nanwatch scan`: which saved checkpoints are poisoned, and which is the newest that is not."""

from __future__ import annotations

import argparse
import functools
import math
import os
import re
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import Callable, Iterator

from ..core.arrays import Counts, is_accepted_start
from ..errors import UnreadableFile
from ..fault import TensorSummary
from ..report.console import Screen, progress
from ..storage.checkpoints import grouping, reader
from ..storage.checkpoints.stored import TYPES
from . import output

_SHOWN = 6


@dataclass
class Scanned:
    path: str
    modified: float = 0.0
    tensors: int = 0  # of a floating type, and checked
    bad: list[TensorSummary] = field(default_factory=list)
    masks: list[str] = field(default_factory=list)  # tensors whose infinities may well be meant
    error: str | None = None


@dataclass
class Checkpoint:
    path: str  # what to load: its one file of weights, or else its folder
    files: list[str]
    modified: float
    missing: list[str]
    flaw: str | None  # None if it is clean


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", type=Path, metavar="PATH", help="checkpoints, or folders to search for them"
    )
    output.add_json(parser)


def scan_file(path: Path) -> Scanned:
    result = Scanned(str(path))
    try:
        with reader.opened(path) as file:
            result.modified = path.stat().st_mtime
            for tensor in reader.tensors_in(file):
                if tensor.dtype not in TYPES:
                    result.error = f"its {tensor.name} has the type {tensor.dtype}, which nanwatch cannot check"
                    continue
                flaws = tensor.flaws()
                result.tensors += 1
                if flaws is None:
                    continue
                counts = Counts(flaws.nan, flaws.posinf, flaws.neginf)
                if is_accepted_start(counts, math.prod(tensor.shape), tensor.is_buffer):
                    result.masks.append(tensor.name)
                else:
                    result.bad.append(flaws)
    except UnreadableFile as error:
        result.error = str(error)
    return result


def _files_under(top: Path) -> Iterator[Path]:
    """Linked folders come last, so that each folder is read once and under its own name."""
    pending, seen = deque([top]), set()
    while pending:
        folder = pending.pop()
        if folder.resolve() in seen:
            continue
        seen.add(folder.resolve())
        try:
            entries = list(folder.iterdir())
        except OSError:
            yield folder  # to be reported as unreadable
            continue
        for path in entries:
            if path.is_dir():
                (pending.appendleft if path.is_symlink() else pending.append)(path)
            elif reader.is_checkpoint_file(path):
                yield path


def _files(paths: list[Path]) -> list[Path]:
    found: list[Path] = []
    for path in paths:
        inside = list(_files_under(path)) if path.is_dir() else [path]
        if not inside:
            raise UnreadableFile(f"{path}: it holds no {', '.join(reader.SUFFIXES)} file")
        found += inside
    return sorted(set(found), key=lambda path: _naturally(str(path)))


def _naturally(text: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", text)]


def checkpoints_of(files: list[Path], scan: Callable[[Path], Scanned]) -> list[Checkpoint]:
    """Each is judged by all its parts, those that were not asked for too."""
    beside = [path for home in set(map(grouping.home_of, files)) for path in grouping.files_at_home_in(home)]
    groups = grouping.group(sorted({*files, *beside}, key=lambda path: _naturally(str(path))))
    asked = set(files)
    return [_judged(parts, groups[:index], groups, scan) for index, parts in enumerate(groups) if asked & set(parts)]


def _judged(
    parts: list[Path], earlier: list[list[Path]], groups: list[list[Path]], scan: Callable[[Path], Scanned]
) -> Checkpoint:
    results, missing = [scan(part) for part in parts], grouping.missing_parts(parts, earlier)
    weights = [each for part, each in zip(parts, results) if grouping.holds_weights(part) and each.tensors]
    flaws = [f"{each.path} is poisoned" for each in results if each.bad]
    flaws += [f"{each.path} could not be checked" for each in results if each.error]
    flaws += [f"it lacks {', '.join(missing[:_SHOWN])}"] if missing else []
    flaws += [] if weights else ["it holds no weights"]
    main = next((each for each in weights if each.path.lower().endswith(".pdparams")), [*weights, *results][0])
    home = grouping.home_of(parts[0])
    folder = home if home.name.startswith("checkpoint-") else Path(os.path.commonpath(parts))
    has_folder_to_itself = not any(folder in other[0].parents for other in groups if other is not parts)
    is_split = len({each.path for each in weights if not each.path.lower().endswith(".pdema")}) > 1
    is_folder = folder is home or ((is_split or main.path.endswith(".distcp")) and has_folder_to_itself)
    path = str(folder if folder.is_dir() else folder.parent) if is_folder else main.path
    return Checkpoint(path, [each.path for each in results], main.modified, missing, next(iter(flaws), None))


def _show(results: list[Scanned], checkpoints: list[Checkpoint], newest: str | None) -> None:
    screen = Screen()
    for result in results:
        if result.bad:
            screen.title(f"POISONED    {result.path}: {len(result.bad)} of {result.tensors} tensors", "bold red")
        elif result.error:
            screen.title(f"unreadable  {result.path}: {result.error}", "yellow")
        elif not result.tensors:
            screen.title(f"no tensors  {result.path}", "dim")
        else:
            masks = f" (Inf that may be meant in {', '.join(result.masks[:_SHOWN])})" if result.masks else ""
            screen.title(f"clean       {result.path}: {result.tensors} tensors{masks}", "")
        for tensor in result.bad[:_SHOWN]:
            counts = f"{tensor.nan} NaN, {tensor.posinf + tensor.neginf} Inf"
            screen.line(f"{tensor.name} {tensor.shape} {tensor.dtype}: {counts}", indent=14)
        screen.line(f"... and {len(result.bad) - _SHOWN} more" if len(result.bad) > _SHOWN else None, indent=14)
    for each in checkpoints:
        if each.flaw and (each.missing or len(each.files) > 1):
            screen.title(f"Not clean: {each.path}, since {each.flaw}.", "yellow")
    screen.title(f"Newest clean checkpoint: {newest}" if newest else "No checkpoint is clean.")


def main(args: argparse.Namespace) -> int:
    files, scan = _files(args.paths), functools.lru_cache(maxsize=None)(scan_file)
    results = [scan(path) for path in progress(files, "Scanning")]
    has_checked = any(result.tensors for result in results)
    if not has_checked and not args.json:
        reasons = (f"{each.path}: {each.error or 'it holds no floating-point tensor'}" for each in results[:_SHOWN])
        raise UnreadableFile("; ".join(reasons))
    checkpoints = checkpoints_of(files, scan)
    clean = [(each.modified, _naturally(each.path), each.path) for each in checkpoints if each.flaw is None]
    newest = max(clean)[2] if clean else None
    if args.json:
        content = {"files": results, "checkpoints": checkpoints, "newest_clean": newest}
        output.print_json({"format": "nanwatch-scan", "version": 1, **content})
    else:
        _show(results, checkpoints, newest)
    if any(result.bad for result in results):
        return output.FOUND
    is_whole = has_checked and not any(each.error for each in results) and not any(each.missing for each in checkpoints)
    return output.NOTHING_WRONG if is_whole else output.UNUSABLE
