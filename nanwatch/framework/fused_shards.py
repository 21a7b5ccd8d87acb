"""Reaches the fused buffers of `fully_shard` in auto-parallel mode.

In that mode a weight and its gradient are empty between uses. Each rank keeps a shard of a flat buffer of weights and
of one of gradients, and the optimizer updates those. Paddle has one such context in a process.
"""

from __future__ import annotations

import sys
from typing import Any

from .tensors import Tensor

_MODULE = "paddle.distributed.auto_parallel.fully_shard_fusion"


def _context() -> Any:
    """Return Paddle's context of `fully_shard`, or None if it is not in use."""
    get_context = getattr(sys.modules.get(_MODULE), "get_fsdp_context", None)
    if get_context is None:  # the module is not imported, or another thread has only begun to import it
        return None
    return get_context()


def are_in_use() -> bool:
    """Return whether this process keeps a model in fused buffers."""
    return _context() is not None


def weight_part(weight: Tensor) -> Tensor | None:
    """Return a view of this rank's part of a weight, or None if it has no such part."""
    group = _group_of(weight)
    if group is None:
        return None
    return _part_in(group.params_buffer, weight)


def gradient_part(weight: Tensor, gradient: Tensor | None) -> Tensor | None:
    """Return a view of this rank's part of a weight's gradient, or None if it has no such part.

    `gradient` is what the weight itself holds, and is returned for a weight that is not in a fused buffer.
    """
    group = _group_of(weight)
    if group is None or group.grads_buffer is None:
        return gradient
    return _part_in(group.grads_buffer, weight)


def _group_of(weight: Tensor) -> Any:
    """Return the group of buffers that a weight is fused into, or None."""
    context = _context()
    if context is None:
        return None
    buffer_id = context.buffer_manager.param_to_buffer_id.get(weight.name)
    if buffer_id is None:
        return None
    return context.buffer_manager.buffer_groups[buffer_id]


def _part_in(buffer: Any, weight: Tensor) -> Tensor | None:
    """Return the part of this rank's shard of a buffer that belongs to a weight, or None if no part does."""
    shard = buffer.data_buffer
    shard_length = shard.shape[0]
    shard_offset = shard_length * _context().buffer_manager._fsdp_group.rank
    offset_in_shard = int(buffer.param_offsets[weight.name]) - shard_offset
    start = max(offset_in_shard, 0)
    end = min(offset_in_shard + int(buffer.get_padded_size(weight)), shard_length)
    if start >= end:
        return None
    return shard._slice(start, end)


def finish_gradients() -> None:
    """Wait until the gradients are reduced, and have the next backward start from zero.

    Paddle does this inside the update, which is too late for a scan and does not happen in a skipped update. It starts
    no collective, and a second call changes nothing.
    """
    _context().comm_sync_and_reset_status()


def release_weights() -> None:
    """Release all gathered weights, and forget which were in use.

    A replay runs Paddle's hooks, which count the uses of each buffer. One that ends early leaves the counts wrong.
    """
    context = _context()
    if context is None:
        return
    for group in context.buffer_manager.buffer_groups:
        group.params_use_cnt = 0
        group.grads_use_cnt = 0
        buffer = group.params_buffer
        if buffer.comm_task is not None:
            buffer.comm_task.wait()
            buffer.comm_task = None
        buffer.clear_tmp_buffer()
        buffer.status = sys.modules[_MODULE].BufferState.FREED
    context.comm_manager.buffer_cnt_in_using = 0
