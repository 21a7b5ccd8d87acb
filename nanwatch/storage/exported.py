"""Finds the files of an exported model, and reads the arrays to run it on."""

from __future__ import annotations

import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import UnreadableFile

_PROGRAM_SUFFIXES = (".json", ".pdmodel")  # if there are both, Paddle 3 takes the first
_WEIGHTS_SUFFIX = ".pdiparams"
_OLD_PROGRAM = "__model__"
_OLD_WEIGHTS = "__params__"
_JSON_MARK = b'"base_code"'  # near the start of each program; a folder has other JSON files too
_MARK_BYTES = 256


class ModelPaths(NamedTuple):
    """The two files of an exported model."""

    program: Path
    weights: Path | None


def find_model(path: Path) -> ModelPaths:
    """Find the model that a prefix, one of its files, or its folder names."""
    if path.is_file() and (path.suffix in _PROGRAM_SUFFIXES or path.name == _OLD_PROGRAM):
        return _with_weights(path)
    prefix = str(path)
    if path.suffix == _WEIGHTS_SUFFIX:
        prefix = str(path.with_suffix(""))
    for suffix in _PROGRAM_SUFFIXES:
        if _is_program(Path(prefix + suffix)):
            return _with_weights(Path(prefix + suffix))
    if path.is_dir():
        return _with_weights(_only_program_in(path))
    raise UnreadableFile(f"{path}: no exported model. Name its .json or .pdmodel file, their prefix, or its folder")


def _only_program_in(folder: Path) -> Path:
    programs: dict[str, Path] = {}
    for file in sorted(folder.iterdir()):
        if _is_program(file):
            programs.setdefault(file.stem, file)
    if not programs:
        raise UnreadableFile(f"{folder}: this folder has no exported model (a .json or .pdmodel file)")
    if len(programs) > 1:
        names = ", ".join(file.name for file in programs.values())
        raise UnreadableFile(f"{folder}: this folder has several models. Name one of them: {names}")
    return next(iter(programs.values()))


def _is_program(file: Path) -> bool:
    if not file.is_file():
        return False
    if file.suffix != ".json":
        return file.suffix == ".pdmodel" or file.name == _OLD_PROGRAM
    if file.with_suffix(_WEIGHTS_SUFFIX).is_file():
        return True
    with file.open("rb") as stream:
        return _JSON_MARK in stream.read(_MARK_BYTES)


def _with_weights(program: Path) -> ModelPaths:
    weights = program.with_suffix(_WEIGHTS_SUFFIX)
    if program.name == _OLD_PROGRAM:
        weights = program.with_name(_OLD_WEIGHTS)
    if weights.is_file():
        return ModelPaths(program, weights)
    return ModelPaths(program, None)


def read_arrays(path: Path) -> np.ndarray | dict[str, np.ndarray]:
    """Read the array of a .npy file, or those of a .npz file by their names."""
    if not path.is_file():
        raise UnreadableFile(f"{path}: no such file")
    try:
        content = np.load(path, allow_pickle=False)
        if isinstance(content, np.ndarray):
            return content
        with content:
            return {name: np.asarray(content[name]) for name in content.files}
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error):
        raise UnreadableFile(f"{path}: this is not a .npy or .npz file of numbers, or it is damaged") from None
