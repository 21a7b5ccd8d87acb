"""The exceptions and the warning that nanwatch raises."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .fault import Fault

GPU_WHEELS = "https://www.paddlepaddle.org.cn/en/install/quick"  # PyPI's end at 2.6.2


class NonFiniteError(FloatingPointError):
    """A NaN or Inf did harm. `fault` says where it came from."""

    __module__ = "nanwatch"

    def __init__(self, message: str, fault: Fault) -> None:
        super().__init__(message)
        self.fault = fault

    def __reduce__(self) -> tuple[Any, ...]:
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
    """One line about an error; Paddle's own messages run to dozens."""
    text = str(error).rpartition("Error Message Summary:")[2]
    if "Traceback (most recent call last):" in text:  # a DataLoader worker's, whose own exception comes last
        text = text.strip().splitlines()[-1]
    line = next((line.strip() for line in text.splitlines() if line.strip("- ")), "")
    return f"{type(error).__name__}: {line[:200]}" if line else type(error).__name__
