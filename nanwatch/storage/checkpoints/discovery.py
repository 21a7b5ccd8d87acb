"""Finds the files of checkpoints: under the paths that the user gave, and beside them."""

from __future__ import annotations

import os
from collections import deque
from pathlib import Path
from typing import Iterable, Iterator

from ...errors import UnreadableFile
from . import names, parts, reader


def files_in(paths: Iterable[Path]) -> list[Path]:
    """Return the given files, and those in the given folders, with any `.metadata` among them."""
    found: set[Path] = set()
    for path in paths:
        if path.is_dir():
            inside = list(_files_under(path))
        else:
            inside = [path]
        if all(parts.is_metadata(file) for file in inside):
            raise UnreadableFile(f"{path}: it holds no {', '.join(reader.SUFFIXES)} file")
        found.update(inside)
    return _sorted(found)


def with_neighbours(files: list[Path]) -> list[Path]:
    """Add the files that may be other parts of the same checkpoints."""
    found = set(files)
    folders = {file.parent for file in files}
    homes = {_home_of(folder) for folder in folders}
    for home in homes:
        found.update(_files_at(home))
    return _sorted(found)


def _sorted(files: Iterable[Path]) -> list[Path]:
    return sorted(files, key=lambda path: (names.natural_order(str(path)), str(path)))


def _is_part(path: Path) -> bool:
    return parts.is_metadata(path) or reader.is_checkpoint_file(path)


def _files_under(top: Path) -> Iterator[Path]:
    """Walk a folder. Linked folders come last, so that each folder is read once and under its own name."""
    pending = deque([top])
    seen = set()
    while pending:
        folder = pending.pop()
        target = folder.resolve()
        if target in seen:
            continue
        seen.add(target)
        try:
            entries = list(folder.iterdir())
        except OSError:
            yield folder  # to be reported as unreadable
            continue
        for path in entries:
            if not path.is_dir():
                if _is_part(path):
                    yield path
            elif path.is_symlink():
                pending.appendleft(path)
            else:
                pending.append(path)


def _home_of(folder: Path) -> Path:
    """Return the outermost folder that a checkpoint with a file in this one may fill."""
    for outer in (folder, *folder.parents):
        if parts.is_trainer_folder(outer.name):
            return outer
    while parts.may_be_inner_folder(folder.name):
        folder = folder.parent
    return folder


def _files_at(home: Path) -> Iterator[Path]:
    """Yield the checkpoint files in a folder, and in those of its subfolders that belong to the same checkpoint."""
    for folder, subfolders, file_names in os.walk(home):
        subfolders[:] = [name for name in subfolders if _home_of(Path(folder, name)) == home]
        for name in file_names:
            path = Path(folder, name)
            if _is_part(path):
                yield path
