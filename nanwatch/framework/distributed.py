"""Process groups, the job's store, and the wrappers that make a model parallel."""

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


def has_peers() -> bool:
    return dist.is_initialized() and dist.get_world_size() > 1


def synchronises(wrapper: Layer) -> bool:
    """Whether the backward pass of this call of a DataParallel will all-reduce."""
    return wrapper._strategy.nranks > 1 and wrapper.grad_need_sync and paddle.is_grad_enabled()


def unwrap(model: Layer) -> Layer:
    """The user's model inside DataParallel or one of fleet's wrappers."""
    while type(model).__module__.startswith("paddle.distributed."):
        inner = sublayers_of(model).get("_layers", sublayers_of(model).get("_layer"))
        if inner is None:
            break
        model = inner
    return model


def store() -> Any:
    """The job's key-value store. Unlike a collective, it answers whatever the other ranks are doing."""
    return core.create_or_get_global_tcp_store()


def ranks_of_ring(ring: int) -> tuple[int, ...]:
    group = _GroupManager.group_map_by_id.get(ring)
    return () if group is None else tuple(group.ranks)


def ranks_of_group(process_group: Any) -> tuple[int, ...]:
    groups = _GroupManager.group_map_by_id.values()
    return next((tuple(each.ranks) for each in groups if each.process_group is process_group), ())


def reduced(numbers: Any, op: Any, group: Any) -> np.ndarray:
    """Of whole numbers, which may already be on the device."""
    with execution_state.modes(None, False):
        tensor = numbers if isinstance(numbers, Tensor) else paddle.to_tensor(np.asarray(numbers, "int64").reshape(-1))
        dist.all_reduce(tensor, op, group=group)
    return tensor.numpy()


def total(number: int | Tensor, group: Any) -> int:
    return int(reduced(number, dist.ReduceOp.SUM, group)[0])


def smallest(number: int, group: Any) -> int:
    return int(reduced(number, dist.ReduceOp.MIN, group)[0])


def from_one_rank(item: Any, group: Any) -> Any:
    """The item of the one rank that gives one; the others give None."""
    text = b"" if item is None else json.dumps(item).encode()
    size = total(len(text), group)
    words = np.frombuffer(text.ljust(size + -size % 8, b"\0"), "int64")
    return json.loads(reduced(words, dist.ReduceOp.SUM, group).tobytes()[:size])
