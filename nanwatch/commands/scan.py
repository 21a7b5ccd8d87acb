"""`nanwatch scan`: which saved checkpoints are poisoned, and which is the newest that is not."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from ..errors import UnreadableFile
from ..report.console import Screen, progress
from ..storage.checkpoints import discovery, parts
from ..storage.checkpoints.contents import Scanned, scan_file
from ..storage.checkpoints.survey import Survey, survey
from . import output

_SHOWN = 6
_INDENT = 14


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", type=Path, metavar="PATH", help="checkpoints, or folders to search for them"
    )
    output.add_json(parser)


def main(args: argparse.Namespace) -> int:
    asked = discovery.files_in(args.paths)
    with_tensors = [path for path in asked if not parts.is_metadata(path)]
    scanned = {path: scan_file(path) for path in progress(with_tensors, "Scanning")}
    files = list(scanned.values())
    if not args.json and not any(file.tensors for file in files):
        reasons = [f"{file.path}: {file.error or 'it holds no floating-point tensor'}" for file in files[:_SHOWN]]
        raise UnreadableFile("; ".join(reasons))

    found = survey(asked, scanned)
    if args.json:
        output.print_json(_as_json(found))
    else:
        _show(found)
    return _exit_status(found)


def _exit_status(found: Survey) -> int:
    if any(file.bad for file in found.files):
        return output.FOUND
    if not any(file.tensors for file in found.files):
        return output.UNUSABLE
    if any(file.error for file in found.files) or any(checkpoint.missing for checkpoint in found.checkpoints):
        return output.UNUSABLE
    return output.NOTHING_WRONG


def _as_json(found: Survey) -> dict[str, Any]:
    fields = ("path", "modified", "tensors", "bad", "masks", "error")
    return {
        "format": "nanwatch-scan",
        "version": 1,
        "files": [{field: getattr(file, field) for field in fields} for file in found.files],
        "checkpoints": found.checkpoints,
        "newest_clean": found.newest_clean,
    }


def _show(found: Survey) -> None:
    screen = Screen()
    for file in found.files:
        _show_file(screen, file)
    for checkpoint in found.checkpoints:
        if checkpoint.flaw and (checkpoint.missing or len(checkpoint.files) > 1):
            screen.title(f"Not clean: {checkpoint.path}, since {checkpoint.flaw}.", "yellow")
    if found.newest_clean:
        screen.title(f"Newest clean checkpoint: {found.newest_clean}")
    else:
        screen.title("No checkpoint is clean.")


def _show_file(screen: Screen, file: Scanned) -> None:
    bad = file.bad
    if bad:
        screen.title(f"POISONED    {file.path}: {len(bad)} of {file.tensors} tensors", "bold red")
    elif file.error:
        screen.title(f"unreadable  {file.path}: {file.error}", "yellow")
    elif not file.tensors:
        screen.title(f"no tensors  {file.path}", "dim")
    elif file.masks:
        masks = ", ".join(file.masks[:_SHOWN])
        screen.title(f"clean       {file.path}: {file.tensors} tensors (Inf that may be meant in {masks})", "")
    else:
        screen.title(f"clean       {file.path}: {file.tensors} tensors", "")
    for tensor in bad[:_SHOWN]:
        counts = f"{tensor.nan} NaN, {tensor.posinf + tensor.neginf} Inf"
        screen.line(f"{tensor.name} {tensor.shape} {tensor.dtype}: {counts}", indent=_INDENT)
    if len(bad) > _SHOWN:
        screen.line(f"... and {len(bad) - _SHOWN} more", indent=_INDENT)
