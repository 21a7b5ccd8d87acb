"""Words the lines of a report that say how the program came to the op, and which term of the loss it belongs to."""

from __future__ import annotations

from ..fault import Fault
from ..messages import say
from .wording import short_path


def lines(fault: Fault) -> list[str]:
    """Return the user's calling line and the loss term, as far as they are known. They are not escaped yet."""
    found = []
    caller = fault.caller
    if caller is not None:
        found.append(say("caller", file=short_path(caller.file), line=caller.line, source=caller.source))
    if fault.term is not None:
        found.append(say("term", term=fault.term))
    return found
