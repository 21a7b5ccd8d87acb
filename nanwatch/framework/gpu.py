"""Reaches Paddle's CUDA stream and memory pool.

To ask for the current stream costs as much as a launch. So callers remember it, and each change is announced to them.
"""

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

# Returns whether a CUDA graph is being captured. A launch would then become part of the graph, and a wait is an error.
is_capturing: Callable[[], bool]
if only_cpu_exists():
    is_capturing = bool  # `bool()` is the fastest call that returns False
else:
    is_capturing = core.is_cuda_graph_capturing


def announce_stream_changes(patches: Patches) -> None:
    """Tell the observer and the listeners before each change of the current stream, until the patches are undone."""
    patches.wrap(core, "_set_current_stream", _around_stream_change)
    patches.set(sys.modules[__name__], "_is_announced", True)  # as a patch, so that it is undone with the others


def _around_stream_change(change: Any, *args: Any, **kwargs: Any) -> Any:
    before_write = current.observer.before_write
    if before_write is not None:
        before_write(None)  # a tensor must be scanned on the stream that made it
    announce_change()
    return change(*args, **kwargs)


def announce_change() -> None:
    """Tell the listeners that the current stream may be about to change."""
    for listener in stream_listeners:
        listener()


def sees_stream_changes() -> bool:
    """Return whether changes are being announced, so that a caller may remember the stream."""
    return _is_announced


def current_stream(index: int) -> int:
    """Return the handle of the current stream of the GPU with this index."""
    return core._get_current_stream(index).cuda_stream


def allocate(size: int, index: int, dtype: str = "uint8") -> Tensor:
    """Allocate `size` elements from Paddle's own pool, which costs no call to the driver."""
    return core.eager.ops.empty([size], getattr(paddle, dtype), core.CUDAPlace(index))


def allocate_from_pool(sizes: Sequence[int], index: int) -> list[Tensor] | None:
    """Allocate blocks of so many bytes. Return None as soon as one of them fails, or makes the pool grow."""
    empty = core.eager.ops.empty
    place = core.CUDAPlace(index)
    pool_size = reserved(index)
    blocks = []
    for size in sizes:
        try:
            blocks.append(empty([size], paddle.uint8, place))
        except MemoryError:
            return None
        if reserved(index) > pool_size:
            return None
    return blocks


def has_room_below_peak(size: int, index: int) -> bool:
    """Return whether so many more bytes can be allocated without raising the program's peak of memory."""
    return paddle.device.cuda.memory_allocated(index) + size <= paddle.device.cuda.max_memory_allocated(index)


def reserved(index: int) -> int:
    """Return the size of Paddle's pool. This is asked after each of many allocations, so it skips the public checks."""
    return core.device_memory_stat_current_value("Reserved", index)
