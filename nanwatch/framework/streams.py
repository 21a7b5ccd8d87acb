"""Paddle's current CUDA stream. Asking for it costs as much as a launch, so it is remembered until it changes."""

from __future__ import annotations

from typing import Any

from paddle.base import core

from .patches import Patches

_known: dict[int, int] = {}
_watching = Patches()


def remember_current(patches: Patches) -> None:
    global _watching

    def around(change: Any, *args: Any, **kwargs: Any) -> Any:
        _known.clear()
        return change(*args, **kwargs)

    _known.clear()
    patches.wrap(core, "_set_current_stream", around)
    _watching = patches


def current_cuda_stream(index: int) -> int:
    if not _watching or index not in _known:
        _known[index] = core._get_current_stream(index).cuda_stream
    return _known[index]
