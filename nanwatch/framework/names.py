"""Keeps the layers and tensors that nanwatch makes from using up the names that end up in checkpoints."""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Callable, Iterator

from paddle.base import unique_name

from .patches import Patches

FRESH_PREFIX = "nanwatch_"  # begins each name that `fresh_names` gives


class _Local(threading.local):
    substitutes: dict[Any, Any] | None = None  # for Paddle's name generator and its checker of names


_local = _Local()
_patches = Patches()
_open_blocks: list[object] = []  # in all threads
_lock = threading.RLock()


@contextlib.contextmanager
def fresh_names() -> Iterator[None]:
    """Give this thread names of its own for a block. Paddle's `unique_name.guard` would give them to every thread."""
    earlier = _local.substitutes
    _local.substitutes = {
        unique_name.generator: unique_name.UniqueNameGenerator(FRESH_PREFIX),
        unique_name.dygraph_parameter_name_checker: unique_name.DygraphParameterNameChecker(),
    }
    try:
        with _substitutes_in_use():
            yield
    finally:
        _local.substitutes = earlier


@contextlib.contextmanager
def _substitutes_in_use() -> Iterator[None]:
    """Patch Paddle for as long as any thread is in such a block."""
    block = object()
    with _lock:
        if not _open_blocks:
            _patches.wrap(unique_name.UniqueNameGenerator, "__call__", _call_substitute)
            _patches.wrap(unique_name.DygraphParameterNameChecker, "__call__", _call_substitute)
        _open_blocks.append(block)
    try:
        yield
    finally:
        with _lock:
            _open_blocks.remove(block)
            if not _open_blocks:
                _patches.undo()


def _call_substitute(call: Callable[..., Any], original: Any, name: str) -> Any:
    substitutes = _local.substitutes or {}
    return call(substitutes.get(original, original), name)
