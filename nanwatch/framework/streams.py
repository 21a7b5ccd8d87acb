"""Paddle's current CUDA stream. Asking for it costs as much as a launch, so it is remembered until it changes."""

from __future__ import annotations

import sys
from typing import Any

from paddle.base import core

from .patches import Patches

_known: dict[int, int] | None = None  # None while a change would go unseen


def remember_current(patches: Patches) -> None:
    known: dict[int, int] = {}

    def around(change: Any, *args: Any, **kwargs: Any) -> Any:
        known.clear()
        return change(*args, **kwargs)

    patches.wrap(core, "_set_current_stream", around)
    patches.set(sys.modules[__name__], "_known", known)


def current_cuda_stream(index: int) -> int:
    known = {} if _known is None else _known
    if index not in known:
        known[index] = core._get_current_stream(index).cuda_stream
    return known[index]
