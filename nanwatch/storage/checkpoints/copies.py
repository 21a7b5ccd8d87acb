"""Copies a clean checkpoint that a save is about to replace."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path

from . import reader
from .contents import scan_file

# Files with one name and these suffixes make up one checkpoint, or one exported model.
_SUFFIXES = (
    *(".pdparams", ".pdopt", ".pdema", ".pdstates", ".states", ".pdscaler"),
    *(".pdiparams", ".pdiparams.info", ".pdmodel", ".json"),
)
_MARK = "clean"


def name_of(path: Path) -> Path:
    """Return the path that all files of a checkpoint share: that of any of them, without its suffix."""
    if path.suffix in _SUFFIXES:
        return path.with_suffix("")
    return path


def copy_if_clean(path: Path) -> Path | None:
    """Copy the checkpoint at `path`, and return the path that stands for it in the copy. Nothing is overwritten.

    `path` is a file, a folder or the prefix of an exported model. Return None if it has no tensors, or any bad ones.
    """
    originals = _entries_of(path)
    if not _is_clean(originals):
        return None
    copy = _free_path(path)
    copies = [counterpart(original, path, copy) for original in originals]
    try:
        for original, destination in zip(originals, copies):
            _copy(original, destination)
    except OSError:
        _remove(copies)
        raise
    if not _is_clean(copies):  # another rank has begun to write meanwhile
        _remove(copies)
        return None
    return copy


def _entries_of(path: Path) -> list[Path]:
    if path.is_dir() and name_of(path) == path and not Path(f"{path}.pdiparams").exists():
        return [path]
    candidates = [path, *(Path(f"{name_of(path)}{suffix}") for suffix in _SUFFIXES)]
    return [candidate for candidate in dict.fromkeys(candidates) if candidate.is_file()]


def _free_path(path: Path) -> Path:
    """Return a path like "latest-clean.pdparams", with a number if a checkpoint has that name already."""
    candidate = path.with_name(f"{path.stem}-{_MARK}{path.suffix}")
    number = 1
    while candidate.exists() or _entries_of(candidate):
        number += 1
        candidate = path.with_name(f"{path.stem}-{_MARK}-{number}{path.suffix}")
    return candidate


def counterpart(original: Path, path: Path, copy: Path) -> Path:
    """Return where one file of the checkpoint at `path` is in its copy."""
    suffix = original.name[len(name_of(path).name) :]
    return Path(f"{name_of(copy)}{suffix}")


def _is_clean(entries: list[Path]) -> bool:
    files = []
    for entry in entries:
        if entry.is_dir():
            files += [file for file in entry.rglob("*") if file.is_file() and reader.is_checkpoint_file(file)]
        elif reader.is_checkpoint_file(entry) or name_of(entry) == entry:  # the user may choose any suffix
            files.append(entry)
    scanned = [scan_file(file) for file in files]
    if any(file.bad or file.error for file in scanned):
        return False
    return any(file.tensors for file in scanned)


def _copy(original: Path, destination: Path) -> None:
    if original.is_dir():
        shutil.copytree(original, destination)
    else:
        shutil.copy2(original, destination)


def _remove(entries: list[Path]) -> None:
    for entry in entries:
        if entry.is_dir():
            shutil.rmtree(entry, ignore_errors=True)
        else:
            with contextlib.suppress(OSError):
                entry.unlink()


def find_moved(file: Path, status: os.stat_result) -> Path | None:
    """Find a file that has been renamed within its folder. `status` is what `stat` gave for it before."""
    with contextlib.suppress(OSError):
        for candidate in file.parent.iterdir():
            if candidate.is_file() and os.path.samestat(candidate.stat(), status):
                return candidate
    return None
