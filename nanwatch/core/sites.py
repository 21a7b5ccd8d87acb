"""Finds the user's line of code behind a call."""

from __future__ import annotations

import importlib.util
import linecache
import os
import re
import sys
from types import CodeType, FrameType
from typing import Iterator, NamedTuple

from .. import native
from .api_calls import ApiCall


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
    folders = [os.path.dirname(os.path.dirname(__file__)), *((paddle and paddle.submodule_search_locations) or ())]
    return (*(folder + os.sep for folder in folders), "<decorator-gen", "<frozen ")


_prefixes: tuple[str, ...] = ()
_is_users: dict[str, bool] = {}


def is_user_file(file: str) -> bool:
    """Whether a file is neither Paddle's, nanwatch's nor the standard library's."""
    global _prefixes
    _prefixes = _prefixes or _library_prefixes()
    is_standard = file.startswith(os.path.dirname(os.__file__) + os.sep) and "-packages" not in file
    return not (is_standard or file.startswith(_prefixes))


def _classify(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    is_decorator = frame.f_globals.get("__name__") == "decorator"  # Paddle 2.6 runs its in-place ops through it
    _is_users[file] = is_user_file(file) and not (is_decorator or _wraps_custom_op(frame))
    return _is_users[file]


def _wraps_custom_op(frame: FrameType) -> bool:
    """Paddle generates a module for a C++ extension: with a bootstrap if it is installed, else named by a thread."""
    is_generated = "__bootstrap__" in frame.f_globals or re.search(r"_\d{6,}\.py$", frame.f_code.co_filename)
    return bool(is_generated) and "_run_custom_op" in frame.f_code.co_names


@native.twin
def user_site(boundary: FrameType | None = None) -> Site | None:
    """The innermost line outside Paddle and nanwatch, looking no further out than `boundary`."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame is not boundary:
        verdict = _is_users.get(frame.f_code.co_filename)
        if verdict or (verdict is None and _classify(frame)):
            return Site(frame.f_code, frame.f_lineno)
        frame = frame.f_back
    return None


@native.twin
def user_call(boundary: FrameType | None = None) -> tuple[Site | None, ApiCall]:
    """Like `user_site`, with the way from that line to here."""
    frame: FrameType | None = sys._getframe(2)
    codes: list[CodeType] = []
    while frame is not None and frame is not boundary:
        code = frame.f_code
        verdict = _is_users.get(code.co_filename)
        if verdict or (verdict is None and _classify(frame)):
            return Site(code, frame.f_lineno), ApiCall(frame.f_lasti, tuple(codes))
        codes.append(code)
        frame = frame.f_back
    return None, ApiCall(-1, tuple(codes))


def stack_frames() -> Iterator[FrameType]:
    """The caller's frames, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_user_frame(frame: FrameType) -> bool:
    verdict = _is_users.get(frame.f_code.co_filename)
    return _classify(frame) if verdict is None else verdict


# For native/sites.c
native.share(Site=Site, ApiCall=ApiCall, is_users=_is_users, classify=_classify)
