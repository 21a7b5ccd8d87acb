"""Finds the user's line of code behind a call."""

from __future__ import annotations

import importlib.util
import linecache
import os
import sys
from types import CodeType, FrameType
from typing import Iterator, NamedTuple


class Site(NamedTuple):
    code: CodeType
    line: int

    @property
    def file(self) -> str:
        return self.code.co_filename

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def _library_prefixes() -> tuple[str, ...]:
    paddle = importlib.util.find_spec("paddle")
    folders = [os.path.dirname(__file__), *((paddle and paddle.submodule_search_locations) or ())]
    return (*(folder + os.sep for folder in folders), "<decorator-gen", "<frozen ")


_prefixes: tuple[str, ...] = ()
_is_users: dict[str, bool] = {}


def _classify(frame: FrameType) -> bool:
    global _prefixes
    _prefixes = _prefixes or _library_prefixes()
    file = frame.f_code.co_filename
    is_standard = file.startswith(os.path.dirname(os.__file__) + os.sep) and "-packages" not in file
    is_decorator = frame.f_globals.get("__name__") == "decorator"  # Paddle 2.6 runs its in-place ops through it
    verdict = _is_users[file] = not (file.startswith(_prefixes) or is_standard or is_decorator)
    return verdict


def user_site(boundary: FrameType | None = None) -> Site | None:
    """The innermost line outside Paddle and nanwatch, looking no further out than `boundary`."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame is not boundary:
        verdict = _is_users.get(frame.f_code.co_filename)
        if verdict or (verdict is None and _classify(frame)):
            return Site(frame.f_code, frame.f_lineno)
        frame = frame.f_back
    return None


def stack_frames() -> Iterator[FrameType]:
    """The caller's frames, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_user_frame(frame: FrameType) -> bool:
    verdict = _is_users.get(frame.f_code.co_filename)
    return _classify(frame) if verdict is None else verdict
