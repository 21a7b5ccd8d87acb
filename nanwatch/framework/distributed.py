"""Reaches process groups, the job's store, and the wrappers that make a model parallel."""

from __future__ import annotations

import json
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.base import core
from paddle.distributed.communication.group import _GroupManager

from . import execution_state
from .layers import Layer, sublayers_of
from .tensors import Tensor

_INT64_BYTES = 8


def has_peers() -> bool:
    """Return whether this process is one of several ranks, and has joined them."""
    return dist.is_initialized() and dist.get_world_size() > 1


def synchronises(wrapper: Layer) -> bool:
    """Return whether the backward pass of this call of a DataParallel will all-reduce."""
    return wrapper._strategy.nranks > 1 and wrapper.grad_need_sync and paddle.is_grad_enabled()


def unwrap(model: Layer) -> Layer:
    """Return the user's model inside DataParallel or one of fleet's wrappers."""
    while type(model).__module__.startswith("paddle.distributed."):
        sublayers = sublayers_of(model)
        inner = sublayers.get("_layers", sublayers.get("_layer"))
        if inner is None:
            break
        model = inner
    return model


def store() -> Any:
    """Return the job's key-value store. Unlike a collective, it answers whatever the other ranks are doing."""
    return core.create_or_get_global_tcp_store()


def ranks_of_ring(ring: int) -> tuple[int, ...]:
    """Return the ranks of the group with this id, or () if there is no such group."""
    group = _GroupManager.group_map_by_id.get(ring)
    if group is None:
        return ()
    return tuple(group.ranks)


def ranks_of_group(process_group: Any) -> tuple[int, ...]:
    """Return the ranks of the group that this C++ process group belongs to, or () if there is no such group."""
    for group in _GroupManager.group_map_by_id.values():
        if group.process_group is process_group:
            return tuple(group.ranks)
    return ()


def reduced(numbers: Any, op: Any, group: Any) -> np.ndarray:
    """All-reduce whole numbers, which may already be in a tensor on the device, and return the results."""
    with execution_state.modes(amp=None, gradients=False):
        if isinstance(numbers, Tensor):
            tensor = numbers
        else:
            tensor = paddle.to_tensor(np.asarray(numbers, "int64").reshape(-1))
        dist.all_reduce(tensor, op, group=group)
    return tensor.numpy()


def total(number: int | Tensor, group: Any) -> int:
    """Return the sum of the numbers that the ranks give."""
    return int(reduced(number, dist.ReduceOp.SUM, group)[0])


def smallest(number: int, group: Any) -> int:
    """Return the smallest of the numbers that the ranks give."""
    return int(reduced(number, dist.ReduceOp.MIN, group)[0])


def from_one_rank(value: Any, group: Any) -> Any:
    """Return the JSON value that one rank gives. All the others must give None.

    They add zeros to a sum of its bytes, so none of them needs to know which rank sends.
    """
    if value is None:
        text = b""
    else:
        text = json.dumps(value).encode()
    size = total(len(text), group)
    padding = -size % _INT64_BYTES
    words = np.frombuffer(text.ljust(size + padding, b"\0"), "int64")
    received = reduced(words, dist.ReduceOp.SUM, group).tobytes()
    return json.loads(received[:size])
