"""Does the work of those methods of a `Fault` that show it or read its files."""

from __future__ import annotations

import io
from pathlib import Path

from ..errors import UnreadableFile
from ..fault import Fault, FaultTensors
from ..messages import say
from ..storage.bundle import read_tensors
from . import fault_page, html, wording
from .console import Screen
from .notices import warn


def show(fault: Fault) -> None:
    Screen().fault(fault)


def as_text(fault: Fault) -> str:
    stream = io.StringIO()
    Screen(stream, has_colour=False).fault(fault)
    return stream.getvalue().rstrip()


def as_line(fault: Fault) -> str:
    return wording.escape_controls(wording.headline(fault))


def as_html(fault: Fault) -> str:
    return html.fragment(wording.headline(fault), fault_page.fault_parts(fault))


def tensors(fault: Fault) -> FaultTensors:
    """Read the arrays from the fault's bundle, and warn of those that it lacks."""
    if fault.path is None:
        raise UnreadableFile(
            "This fault has no bundle to read its tensors from. It repeats an earlier fault, "
            "or the folder of the run could not be written."
        )
    found = read_tensors(Path(fault.path))
    missing = []
    if fault.inputs and not found.inputs:
        missing.append("inputs")
    if fault.upstream and not found.upstream:
        missing.append("upstream")
    if fault.op is not None and found.output is None:
        missing.append("output")
    if missing:
        warn(say("warning.tensors_missing", names=missing))
    return found
