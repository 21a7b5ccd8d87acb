"""Finds the author's line in the call stack that a model file may hold for an op."""

from __future__ import annotations

import re
from typing import Sequence

from ...core.sites import Site

_FRAME = re.compile(r'\s*File "(?P<file>.+)", line (?P<line>\d{1,9}), in ')
_IN_LIBRARY = re.compile(r"[/\\]paddle[/\\]|[/\\]decorator([/\\]__init__)?\.py$|^<")
_IN_EXPORT = re.compile(r"[/\\]paddle[/\\](jit|fluid[/\\]dygraph[/\\](jit|dygraph_to_static))\b")


class _StoredSite(Site):
    """A line as a model file gives it. The source file may have changed since, so it is not read."""

    @property
    def source(self) -> str:
        return self.code.co_consts[1]


def site_in(call_stack: Sequence[str]) -> Site | None:
    """Return the innermost line of the model's own code. The line that exported the model does not count."""
    site = None
    has_export_begun = False
    for text, following in zip(call_stack, [*call_stack[1:], ""]):
        frame = _FRAME.match(str(text))
        if frame is None:
            continue
        file = frame["file"]
        if _IN_EXPORT.search(file) and not has_export_begun:
            has_export_begun = True
            site = None
        elif not _IN_LIBRARY.search(file):
            site = _stored_site(file, int(frame["line"]), str(following))
    return site


def _stored_site(file: str, line: int, source: str) -> Site:
    if _FRAME.match(source):  # the text of this line is missing
        source = ""
    # Two code objects are equal even if their files differ, so the file is among the constants too.
    code = site_in.__code__.replace(co_filename=file, co_consts=(file, source.strip()))
    return _StoredSite(code, line)
