"""Process groups."""

from __future__ import annotations

import json
from typing import Any, Iterator

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.base import core

_COLLECTIVE_PREFIXES = ("all", "barrier", "broadcast", "gather", "recv", "reduce", "scatter", "send")


def collective_methods() -> Iterator[tuple[type, str]]:
    """Every collective that Python code can start ends in one of these."""
    for owner in [getattr(core, name) for name in dir(core) if name.startswith("ProcessGroup")]:
        for name in list(vars(owner)):
            if name.startswith(_COLLECTIVE_PREFIXES):
                yield owner, name


def has_peers() -> bool:
    return dist.is_initialized() and dist.get_world_size() > 1


def synchronises(wrapper: Any) -> bool:
    """Whether the backward pass of this call of a DataParallel will all-reduce."""
    return wrapper._strategy.nranks > 1 and wrapper.grad_need_sync and paddle.is_grad_enabled()


def unwrap(model: Any) -> Any:
    """The user's model inside DataParallel or one of fleet's wrappers."""
    while type(model).__module__.startswith("paddle.distributed."):
        inner = model._sub_layers.get("_layers", model._sub_layers.get("_layer"))
        if inner is None:
            break
        model = inner
    return model


def store() -> Any:
    """The job's key-value store. Unlike a collective, it answers whatever the other ranks are doing."""
    return core.create_or_get_global_tcp_store()


def largest(number: int, group: Any) -> int:
    tensor = paddle.to_tensor(np.array([number], "int32"))
    dist.all_reduce(tensor, dist.ReduceOp.MAX, group=group)
    return int(tensor.numpy()[0])


def gather_json(item: Any, group: Any) -> list[Any]:
    """Every rank's item, in rank order."""
    text = json.dumps(item).encode()
    padded = np.frombuffer(text.ljust(largest(len(text), group)), np.uint8).astype("int32")
    parts: list[Any] = []
    dist.all_gather(parts, paddle.to_tensor(padded), group=group)
    return [json.loads(part.numpy().astype(np.uint8).tobytes()) for part in parts]
