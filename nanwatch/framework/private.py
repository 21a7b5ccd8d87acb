"""Private API moves between Paddle's versions. Where a name has gone, nanwatch says what that costs, and goes on."""

from __future__ import annotations

from typing import Any, Callable

import paddle

from ..errors import brief
from ..messages import say
from ..report.notices import warn
from .patches import Patches

_missing: list[tuple[Exception, str]] = []


def private(owner: object, name: str, stand_in: object, loss: str = "loss.speed") -> Any:
    """`owner.name`, or `stand_in` if this Paddle lacks it. `loss` is the id of the sentence that says what is lost."""
    try:
        return getattr(owner, name)
    except AttributeError as error:
        _missing.append((error, loss))
        return stand_in


def warn_of_missing_names() -> None:
    while _missing:
        warn_of_difference(*_missing.pop())


def warn_of_difference(error: Exception, loss: str) -> None:
    warn(say("paddle_differs", version=paddle.__version__, error=brief(error), loss=say(loss)))


def install(patches: Patches, seam: Callable[[Patches], None], loss: str) -> bool:
    """Let `seam` patch its part of Paddle. Returns whether it could."""
    try:
        seam(patches)
    except (AttributeError, ImportError, KeyError, TypeError) as error:
        warn_of_difference(error, loss)
        return False
    return True
