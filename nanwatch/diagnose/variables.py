"""Looks for a tensor among the local variables of the user's frames."""

from __future__ import annotations

from types import FrameType
from typing import Iterator, Sequence

from ..core.trees import named_leaves
from ..framework.layers import Layer, buffers_of, own_attributes
from ..framework.tensors import Tensor

_CONTAINERS = (list, tuple, dict)
_MAX_CONTAINER_LENGTH = 64
_MAX_DEPTH_OF_NAME = 3
_MAX_DEPTH_IN_BATCH = 2


def variable_holding(tensor: Tensor, frames: Sequence[FrameType]) -> str | None:
    """Find the shortest expression for a tensor in the innermost frame that has it.

    Labels never pass through the model, so their only name is that of the user's variable.
    """
    for frame in frames:
        paths = []
        for name, value in dict(frame.f_locals).items():
            if not name.startswith("__"):
                paths.extend(_paths_to(tensor, name, value, _MAX_DEPTH_OF_NAME))
        if paths:
            return min(paths, key=len)
    return None


def container_holding(tensor: Tensor, frames: Sequence[FrameType]) -> object | None:
    """Find the user's variable for the whole batch. It may hold names and ids that the model is not given."""
    for value in _local_values(frames):
        if isinstance(value, _CONTAINERS) and _paths_to(tensor, "", value, _MAX_DEPTH_IN_BATCH):
            return value
    return None


def is_buffer_of_a_layer(tensor: Tensor | None, frames: Sequence[FrameType]) -> bool:
    """Return whether some layer of the user's keeps the tensor, as a loss keeps its class weights."""
    for value in _local_values(frames):
        if not isinstance(value, Layer):
            continue
        for layer in value.sublayers(include_self=True):
            if any(buffer is tensor for buffer in buffers_of(layer).values()):
                return True
    return False


def _local_values(frames: Sequence[FrameType]) -> Iterator[object]:
    for frame in frames:
        yield from list(frame.f_locals.values())


def _paths_to(tensor: Tensor, name: str, value: object, depth: int) -> list[str]:
    """List the expressions that lead from the variable `name` to the tensor."""
    if isinstance(value, Layer):
        members = {**own_attributes(value), **buffers_of(value), **dict(value.named_parameters())}
        return [f"{name}.{key}" for key, member in members.items() if member is tensor]
    is_small_container = isinstance(value, _CONTAINERS) and len(value) <= _MAX_CONTAINER_LENGTH
    if isinstance(value, Tensor) or is_small_container:
        return [path for path, leaf in named_leaves(value, Tensor, name, depth=depth) if leaf is tensor]
    return []
