"""Checks that this Paddle has all that nanwatch needs."""

from __future__ import annotations

import importlib

import paddle

from ..errors import brief
from ..messages import say
from ..report.notices import warn


def check_paddle() -> bool:
    """Return whether nanwatch can watch this Paddle. If it cannot, warn."""
    try:
        importlib.import_module(f"{__package__}.events")
    except (AttributeError, ImportError) as error:
        warn(say("paddle_lacks", version=paddle.__version__, names=brief(error)))
        return False
    return True
