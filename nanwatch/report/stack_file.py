"""Reads the file into which `faulthandler` writes the stack when a signal ends the process."""

from __future__ import annotations

import re

from .wording import short_path

# By the first word after "Fatal Python error:".
_SIGNAL_NAMES = {
    "Floating": "SIGFPE",
    "Segmentation": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus": "SIGBUS",
    "Illegal": "SIGILL",
}
_FATAL_ERROR = re.compile(r"Fatal Python error: (\w+)")
_WINDOWS_EXCEPTION = re.compile(r"Windows fatal exception: ([\w ]{1,60})")
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_LIBRARY_FILE = re.compile(
    r"(-packages|/python)/(paddle/|decorator[/.])"
    r"|/nanwatch/(framework|guard|capture|replay|diagnose|scan|integrations)/"
    r"|/lib/python[\d.]+/(?!\w+-packages)"  # the standard library
    r"|/Lib/(?!site-packages)"  # the same on Windows
    r"|<decorator-gen"
)


def signal_name(text: str) -> str:
    """Return the name of the signal, or of the Windows exception, that ended the process.

    faulthandler names a fatal signal. For SIGTERM it writes the stack alone.
    """
    fatal_error = _FATAL_ERROR.search(text)
    if fatal_error:
        return _SIGNAL_NAMES.get(fatal_error[1], "SIGABRT")
    windows_exceptions = _WINDOWS_EXCEPTION.findall(text)
    if windows_exceptions:
        return windows_exceptions[-1]
    return "SIGTERM"


def user_line(text: str) -> str | None:
    """Return the innermost line of the user's own code. Prefer the stack of the thread that got the signal."""
    from_current_thread = text.rpartition("Current thread")[2]
    current_stack = from_current_thread.split("\n\n")[0]
    frames = _FRAME.findall(current_stack)
    if not frames:
        frames = _FRAME.findall(text)
    for file, line, function in frames:
        if not _LIBRARY_FILE.search(file.replace("\\", "/")):
            return f"{short_path(file)}:{line} in {function}"
    return None
