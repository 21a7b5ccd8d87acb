"""`nanwatch scan`: which saved checkpoints are poisoned, and which is the newest that is not."""

from __future__ import annotations

import argparse
import re
from dataclasses import dataclass, field
from pathlib import Path

from ..arrays import summarise
from ..errors import UnreadableFile
from ..fault import TensorSummary
from ..report.checkpoint import SUFFIXES, read_checkpoint
from ..report.console import Screen, progress
from . import output

_SHOWN = 6


@dataclass
class Scanned:
    path: str
    modified: float = 0.0
    tensors: int = 0
    bad: list[TensorSummary] = field(default_factory=list)
    masks: list[str] = field(default_factory=list)  # buffers with Inf and no NaN, which is how masks are stored
    error: str | None = None


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", type=Path, metavar="PATH", help="checkpoints, or folders to search for them"
    )
    output.add_json(parser)


def scan_file(path: Path) -> Scanned:
    result = Scanned(str(path))
    try:
        for name, array, is_buffer in read_checkpoint(path):
            result.tensors += 1
            if array.bad().any():
                summary = summarise(array, name)
                summary.bad_map = []
                if is_buffer and not summary.nan:
                    result.masks.append(name)
                else:
                    result.bad.append(summary)
        result.modified = path.stat().st_mtime
    except UnreadableFile as error:
        result.error = str(error)
    return result


def _files(paths: list[Path]) -> list[Path]:
    found: list[Path] = []
    for path in paths:
        inside = (
            [file for file in path.rglob("*") if file.suffix in SUFFIXES and file.is_file()]
            if path.is_dir()
            else [path]
        )
        if not inside:
            raise UnreadableFile(f"{path}: it holds no {', '.join(SUFFIXES)} file")
        found += inside
    return sorted(set(found), key=lambda path: _naturally(str(path)))


def _naturally(text: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", text)]


def _checkpoint_of(path: Path) -> Path:
    """Files belong together if they share a stem, or a Trainer's checkpoint-N folder."""
    return next(
        (folder for folder in path.parents if re.fullmatch(r"checkpoint-\d+", folder.name)), path.with_suffix("")
    )


def newest_clean(results: list[Scanned]) -> str | None:
    groups: dict[Path, list[Scanned]] = {}
    for result in results:
        groups.setdefault(_checkpoint_of(Path(result.path)), []).append(result)
    clean = []
    for stem, group in groups.items():
        weights = [result for result in group if not result.path.endswith(".pdopt") and result.tensors]
        if weights and not any(result.bad or result.error for result in group):
            main = next((result for result in weights if result.path.endswith(".pdparams")), weights[0])
            clean.append(
                (main.modified, _naturally(main.path), str(stem) if stem in Path(main.path).parents else main.path)
            )
    return max(clean)[2] if clean else None


def _show(results: list[Scanned], newest: str | None) -> None:
    screen = Screen()
    for result in results:
        if result.error:
            screen.title(f"unreadable  {result.path}: {result.error}", "yellow")
        elif result.bad:
            screen.title(f"POISONED    {result.path}: {len(result.bad)} of {result.tensors} tensors", "bold red")
        else:
            masks = f" (Inf in the buffers {', '.join(result.masks[:_SHOWN])})" if result.masks else ""
            screen.title(f"clean       {result.path}: {result.tensors} tensors{masks}", "")
        for tensor in result.bad[:_SHOWN]:
            screen.line(
                f"{tensor.name} {tensor.shape} {tensor.dtype}: {tensor.nan} NaN, {tensor.posinf + tensor.neginf} Inf",
                indent=14,
            )
        screen.line(f"... and {len(result.bad) - _SHOWN} more" if len(result.bad) > _SHOWN else None, indent=14)
    screen.title(f"Newest clean checkpoint: {newest}" if newest else "No checkpoint is clean.")


def main(args: argparse.Namespace) -> int:
    results = [scan_file(path) for path in progress(_files(args.paths), "Scanning")]
    if all(result.error for result in results) and not args.json:
        raise UnreadableFile("; ".join(f"{result.path}: {result.error}" for result in results[:_SHOWN]))
    newest = newest_clean(results)
    if args.json:
        output.print_json({"format": "nanwatch-scan", "version": 1, "files": results, "newest_clean": newest})
    else:
        _show(results, newest)
    if any(result.bad for result in results):
        return output.FOUND
    return output.UNUSABLE if any(result.error for result in results) else output.NOTHING_WRONG
