"""Paddle's CUDA stream and memory pool. Asking for the stream costs as much as a launch, so changes are announced."""

from __future__ import annotations

import sys
from typing import Any, Callable, Sequence

import paddle
from paddle.base import core

from .observers import current
from .patches import Patches
from .tensors import Tensor, only_cpu_exists

stream_listeners: list[Callable[[], None]] = []  # called before the current stream changes
_is_announced = False

# While a CUDA graph is captured, a launch would become part of it, and a wait is an error.
is_capturing = bool if only_cpu_exists() else core.is_cuda_graph_capturing


def announce_stream_changes(patches: Patches) -> None:
    def around(change: Any, *args: Any, **kwargs: Any) -> Any:
        if current.observer.before_write is not None:
            current.observer.before_write(None)  # a tensor must be scanned on the stream that made it
        announce_change()
        return change(*args, **kwargs)

    patches.wrap(core, "_set_current_stream", around)
    patches.set(sys.modules[__name__], "_is_announced", True)


def announce_change() -> None:
    for listener in stream_listeners:
        listener()


def sees_stream_changes() -> bool:
    return _is_announced


def current_stream(index: int) -> int:
    return core._get_current_stream(index).cuda_stream


def allocate(size: int, index: int, dtype: str = "uint8") -> Tensor:
    """Elements from Paddle's own pool, which costs no call to the driver."""
    return core.eager.ops.empty([size], getattr(paddle, dtype), core.CUDAPlace(index))


def allocate_from_pool(sizes: Sequence[int], index: int) -> list[Tensor] | None:
    """None as soon as one of them makes the pool grow."""
    empty, place, pool, blocks = core.eager.ops.empty, core.CUDAPlace(index), reserved(index), []
    for size in sizes:
        try:
            blocks.append(empty([size], paddle.uint8, place))
        except MemoryError:
            return None
        if reserved(index) > pool:
            return None
    return blocks


def has_room_below_peak(size: int, index: int) -> bool:
    return paddle.device.cuda.memory_allocated(index) + size <= paddle.device.cuda.max_memory_allocated(index)


def reserved(index: int) -> int:
    """The size of Paddle's pool. This is asked after each of many allocations, so it skips the public checks."""
    return core.device_memory_stat_current_value("Reserved", index)
