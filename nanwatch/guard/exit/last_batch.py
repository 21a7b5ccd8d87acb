"""Gathers the inputs of the step that crashed, for the post-mortem."""

from __future__ import annotations

import re
from types import FrameType

import numpy as np

from ...capture.tape import Entry, ExternalTensor, TapedTensor, tensor_of
from ...core.sites import is_user_frame
from ...core.trees import named_leaves
from ...framework import loaders, tensors
from ...framework.layers import Layer
from ...framework.tensors import Tensor
from ...replay.tracer import named_arguments
from .tracebacks import frames_of

_MAX_TENSORS = 64


def last_batch(call: Entry | None, error: BaseException, limit: int) -> dict[str, np.ndarray]:
    """Copy the arguments of the model's last call, and the tensors that the user's frames hold beside them.

    `limit` is the most bytes to copy.
    """
    if call is None or call.layer is None:
        return {}
    layer = call.layer()
    if layer is None:
        return {}
    named = _arguments_of(call, layer)
    for frame in frames_of(error):
        if is_user_frame(frame):
            named += _constants_in(frame)

    batch: dict[str, np.ndarray] = {}
    copied: set[int] = set()
    room = limit
    for name, tensor in named[:_MAX_TENSORS]:
        if tensor is None or id(tensor) in copied or tensor.persistable:
            continue
        size = tensors.size_of(tensor)
        if 0 < size <= room:
            batch[_free_key(name, batch)] = tensors.to_host(tensor).data
            copied.add(id(tensor))
            room -= size

    if loaders.recent:
        loaded = loaders.recent[-1]
        if loaded.holds_any(copied):
            indices = _indices_in_data_set(loaded)
            if indices:
                batch["data_set_index"] = np.array(indices)
    return batch


def _indices_in_data_set(loaded: loaders.Batch) -> list[int]:
    """List the index of each sample's record. The list is empty unless all of them are known."""
    indices = []
    for position in range(len(loaded.indices or ())):
        located = loaded.locate(position)
        if located is None or located.record.index is None:
            return []
        indices.append(located.record.index)
    return indices


def _arguments_of(call: Entry, layer: Layer) -> list[tuple[str, Tensor | None]]:
    sources = named_arguments(layer, *call.arguments, kind=(ExternalTensor, TapedTensor))
    return [(name, tensor_of(source)) for name, source in sources]


def _constants_in(frame: FrameType) -> list[tuple[str, Tensor]]:
    """List the tensors in a frame's variables that take no gradients, such as labels."""
    found = []
    for name, value in list(frame.f_locals.items()):
        is_small_container = isinstance(value, (list, tuple, dict)) and len(value) <= _MAX_TENSORS
        if name.startswith("__") or not (is_small_container or isinstance(value, Tensor)):
            continue
        for path, tensor in named_leaves(value, Tensor, name, depth=2):
            if tensor.stop_gradient:
                found.append((path, tensor))
    return found


def _free_key(name: str, batch: dict[str, np.ndarray]) -> str:
    key = re.sub(r"\W+", "_", name).strip("_")
    if key in batch:
        return f"{key}_{len(batch)}"
    return key
