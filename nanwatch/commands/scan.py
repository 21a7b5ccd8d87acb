"""`nanwatch scan` finds the saved checkpoints that hold NaN or Inf, and the newest one that does not."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from ..errors import UnreadableFile
from ..fault import TensorSummary
from ..report.console import Screen, progress
from ..storage.checkpoints import discovery, parts
from ..storage.checkpoints.contents import Scanned, scan_file
from ..storage.checkpoints.survey import Survey, survey
from . import output

_MAX_SHOWN = 6  # items of one list: files, tensors or masks
_TENSOR_INDENT = 14
_JSON_FILE_FIELDS = ("path", "modified", "tensors", "bad", "masks", "error")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", type=Path, metavar="PATH", help="checkpoints, or folders to search for them"
    )
    output.add_json_flag(parser)


def main(args: argparse.Namespace) -> int:
    paths = discovery.files_in(args.paths)
    tensor_paths = [path for path in paths if not parts.is_metadata(path)]
    scanned = {path: scan_file(path) for path in progress(tensor_paths, "Scanning")}
    if not args.json:
        _require_tensors(list(scanned.values()))

    result = survey(paths, scanned)
    if args.json:
        output.print_json(_as_json(result))
    else:
        _show(result)
    return _exit_status(result)


def _require_tensors(files: list[Scanned]) -> None:
    """Raise UnreadableFile, with the reasons, if no tensor could be read from any of the files."""
    if any(file.tensors for file in files):
        return
    reasons = []
    for file in files[:_MAX_SHOWN]:
        if file.error:
            reasons.append(f"{file.path}: {file.error}")
        else:
            reasons.append(f"{file.path}: it holds no floating-point tensor")
    raise UnreadableFile("; ".join(reasons))


def _exit_status(result: Survey) -> int:
    if any(file.bad for file in result.files):
        return output.FOUND
    if not any(file.tensors for file in result.files):
        return output.UNUSABLE
    if any(file.error for file in result.files):
        return output.UNUSABLE
    if any(checkpoint.missing for checkpoint in result.checkpoints):
        return output.UNUSABLE
    return output.NOTHING_WRONG


def _as_json(result: Survey) -> dict[str, Any]:
    files = []
    for file in result.files:
        files.append({field: getattr(file, field) for field in _JSON_FILE_FIELDS})
    return {
        "format": "nanwatch-scan",
        "version": 1,
        "files": files,
        "checkpoints": result.checkpoints,
        "newest_clean": result.newest_clean,
    }


def _show(result: Survey) -> None:
    screen = Screen()
    in_flawed_checkpoints: set[str] = set()
    for checkpoint in result.checkpoints:
        if checkpoint.flaw:
            in_flawed_checkpoints.update(checkpoint.files)
    for file in result.files:
        _show_file(screen, file, is_in_flawed_checkpoint=file.path in in_flawed_checkpoints)
    told = {file.path for file in result.files if file.bad or file.error or not file.tensors}
    for checkpoint in result.checkpoints:
        is_told_by_its_file = len(checkpoint.files) == 1 and checkpoint.files[0] in told and not checkpoint.missing
        if checkpoint.flaw and not is_told_by_its_file:
            screen.title(f"Not clean: {checkpoint.path}, because {checkpoint.flaw}.", "yellow")
    if result.newest_clean:
        screen.title(f"Newest clean checkpoint: {result.newest_clean}")
    else:
        screen.title("No checkpoint is clean.")


def _show_file(screen: Screen, file: Scanned, is_in_flawed_checkpoint: bool) -> None:
    bad = file.bad
    if bad:
        screen.title(f"POISONED    {file.path}: {len(bad)} of {file.tensors} tensors", "bold red")
        _show_bad_tensors(screen, bad)
    elif file.error:
        screen.title(f"unreadable  {file.path}: {file.error}", "yellow")
    elif not file.tensors:
        screen.title(f"no tensors  {file.path}", "dim")
    else:
        screen.title(_line_for_unpoisoned(file, is_in_flawed_checkpoint), "")


def _line_for_unpoisoned(file: Scanned, is_in_flawed_checkpoint: bool) -> str:
    """Describe a file that holds no poison. It is called clean only if its checkpoint is."""
    if not is_in_flawed_checkpoint:
        label = "clean"
    elif file.masks:
        label = "no NaN"
    else:
        label = "finite"
    line = f"{label:<12}{file.path}: {file.tensors} tensors"
    if file.masks:
        masks = ", ".join(file.masks[:_MAX_SHOWN])
        line += f" (the Inf in {masks} may be intended)"
    return line


def _show_bad_tensors(screen: Screen, bad: list[TensorSummary]) -> None:
    for tensor in bad[:_MAX_SHOWN]:
        counts = f"{tensor.nan} NaN, {tensor.posinf + tensor.neginf} Inf"
        screen.line(f"{tensor.name} {tensor.shape} {tensor.dtype}: {counts}", indent=_TENSOR_INDENT)
    hidden_count = len(bad) - _MAX_SHOWN
    if hidden_count > 0:
        screen.line(f"... and {hidden_count} more", indent=_TENSOR_INDENT)
