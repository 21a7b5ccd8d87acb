"""Defines the exceptions and the warning that nanwatch raises."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .fault import Fault

GPU_WHEELS = "https://www.paddlepaddle.org.cn/en/install/quick"  # the newest one on PyPI is 2.6.2
_MAX_BRIEF_LENGTH = 200


class NonFiniteError(FloatingPointError):
    """A NaN or Inf did harm. `fault` says where it came from."""

    __module__ = "nanwatch"

    def __init__(self, message: str, fault: Fault) -> None:
        super().__init__(message)
        self.fault = fault

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle both arguments of the constructor. By default only the message would be kept."""
        return type(self), (self.args[0], self.fault)


class NanWatchWarning(UserWarning):
    """Something deserves a look, and the run goes on."""

    __module__ = "nanwatch"


class UnreadableFile(ValueError):
    """A file is missing, damaged, foreign, too large, or from a newer nanwatch."""

    __module__ = "nanwatch"


class NoSuchDevice(ValueError):
    """A device was named that this machine, or this Paddle wheel, does not have."""


def brief(error: BaseException) -> str:
    """Describe an error in one line. Paddle's own messages have dozens."""
    text = str(error).rpartition("Error Message Summary:")[2]
    if "Traceback (most recent call last):" in text:  # from a DataLoader's worker, whose own exception comes last
        text = text.strip().splitlines()[-1]
    kind = type(error).__name__
    summary = _first_line_with_content(text)
    if not summary:
        return kind
    return f"{kind}: {summary[:_MAX_BRIEF_LENGTH]}"


def _first_line_with_content(text: str) -> str:
    """Return the first line that is neither empty nor a row of dashes, or "" if there is none."""
    for line in text.splitlines():
        if line.strip("- "):
            return line.strip()
    return ""
