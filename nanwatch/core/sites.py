"""Finds the user's line of code behind a call."""

from __future__ import annotations

import dis
import functools
import importlib.util
import linecache
import os
import re
import sys
from types import CodeType, FrameType
from typing import Any, Iterator, NamedTuple, Tuple

from .. import native
from .api_calls import ApiCall

_GENERATED_PREFIXES = ("<decorator-gen", "<frozen ")
_NAMED_AFTER_A_THREAD = re.compile(r"_\d{6,}\.py$")  # as in "custom_relu_140203587.py"
_IN_SITE_PACKAGES = re.compile(r"[/\\](?:site|dist)-packages[/\\]([^/\\.]+)")
_NO_OFFSET = -1  # in the bytecode of a user's line, where there is no such line
_MAX_STACK_ITEMS = 128  # two for each frame; native/sites.c has the same limit

# The user's frames, innermost first. Each gives two items: its code, and the offset in that code. One is made for each
# taped op, so it is flat and has no line numbers. It holds no frame, and so keeps no variable alive.
Stack = Tuple[Any, ...]

_is_user_by_file: dict[str, bool] = {}  # what `_classify` has found


class Site(NamedTuple):
    """Names one line of the user's code."""

    code: CodeType
    line: int

    @property
    def file(self) -> str:
        return self.code.co_filename

    @property
    def source(self) -> str:
        """Return the text of the line."""
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@functools.lru_cache(maxsize=None)
def _library_prefixes() -> tuple[str, ...]:
    """Return how the file names of nanwatch, of Paddle and of generated code begin. This does not import Paddle."""
    folders = [os.path.dirname(os.path.dirname(__file__))]
    paddle = importlib.util.find_spec("paddle")
    if paddle is not None and paddle.submodule_search_locations:
        folders += paddle.submodule_search_locations
    prefixes = [folder + os.sep for folder in folders]
    return (*prefixes, *_GENERATED_PREFIXES)


def is_user_file(file: str) -> bool:
    """Return whether a file belongs neither to Paddle, nor to nanwatch, nor to the standard library."""
    if file.startswith(_library_prefixes()):
        return False
    standard_library = os.path.dirname(os.__file__) + os.sep
    is_standard = file.startswith(standard_library) and "-packages" not in file
    return not is_standard


def _classify(frame: FrameType) -> bool:
    """Return whether the frame runs the user's code, and remember the answer for the frame's file.

    That assumes that a file has either only the user's code, or none.
    """
    file = frame.f_code.co_filename
    is_decorator = frame.f_globals.get("__name__") == "decorator"  # Paddle 2.6 runs its in-place ops through it
    is_user = is_user_file(file) and not is_decorator and not _wraps_custom_op(frame)
    _is_user_by_file[file] = is_user
    return is_user


def _wraps_custom_op(frame: FrameType) -> bool:
    """Return whether the frame is in a module that Paddle has generated for a C++ extension.

    Such a module has a bootstrap function if it is installed. Otherwise its name ends in the id of a thread.
    """
    if "_run_custom_op" not in frame.f_code.co_names:
        return False
    if "__bootstrap__" in frame.f_globals:
        return True
    return _NAMED_AFTER_A_THREAD.search(frame.f_code.co_filename) is not None


def is_user_frame(frame: FrameType) -> bool:
    """Return whether the frame runs the user's code."""
    is_user = _is_user_by_file.get(frame.f_code.co_filename)
    if is_user is None:
        return _classify(frame)
    return is_user


# The next three functions run for each op. They repeat the lines of `is_user_frame`, to save a call for each frame.


@native.twin
def user_site(boundary: FrameType | None = None) -> Site | None:
    """Return the user's innermost line. The search starts at the caller's caller, and stops before `boundary`."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame is not boundary:
        is_user = _is_user_by_file.get(frame.f_code.co_filename)
        if is_user is None:
            is_user = _classify(frame)
        if is_user:
            return Site(frame.f_code, frame.f_lineno)
        frame = frame.f_back
    return None


@native.twin
def user_call(boundary: FrameType | None = None) -> tuple[Site | None, ApiCall]:
    """Return what `user_site` does, and the library functions between that line and this call."""
    frame: FrameType | None = sys._getframe(2)
    codes: list[CodeType] = []
    while frame is not None and frame is not boundary:
        code = frame.f_code
        is_user = _is_user_by_file.get(code.co_filename)
        if is_user is None:
            is_user = _classify(frame)
        if is_user:
            return Site(code, frame.f_lineno), ApiCall(offset=frame.f_lasti, codes=tuple(codes))
        codes.append(code)
        frame = frame.f_back
    return None, ApiCall(offset=_NO_OFFSET, codes=tuple(codes))


@native.twin
def user_stack(boundary: FrameType | None = None) -> Stack:
    """Return the user's frames. The search starts at the caller's caller, and stops before `boundary`."""
    frame: FrameType | None = sys._getframe(2)
    items: list[Any] = []
    while frame is not None and frame is not boundary:
        code = frame.f_code
        is_user = _is_user_by_file.get(code.co_filename)
        if is_user is None:
            is_user = _classify(frame)
        if is_user:
            items += (code, frame.f_lasti)
            if len(items) == _MAX_STACK_ITEMS:
                break
        frame = frame.f_back
    return tuple(items)


def calls_in(stack: Stack) -> list[tuple[CodeType, int]]:
    """List the code and the offset of each frame of a stack, innermost first."""
    return list(zip(stack[::2], stack[1::2]))


def site_at(code: CodeType, offset: int) -> Site:
    """Find the line that an offset in the bytecode belongs to."""
    found = code.co_firstlineno
    for start, line in dis.findlinestarts(code):
        if start > offset:
            break
        if line is not None:
            found = line
    return Site(code, found)


def installed_package_of(file: str) -> str | None:
    """Return the name of the package that a file belongs to, if the file is in site-packages."""
    match = _IN_SITE_PACKAGES.search(file)
    if match is None:
        return None
    return match.group(1)


def stack_frames() -> Iterator[FrameType]:
    """Yield the caller's frames, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


# For native/sites.c
native.share(Site=Site, ApiCall=ApiCall, is_user_by_file=_is_user_by_file, classify=_classify)
