"""Writes a state dict as `paddle.save` does, with only one tensor in host memory at a time."""

from __future__ import annotations

import pickle
from typing import Any, BinaryIO, Iterator, cast

import numpy as np

from .tensors import Tensor

_NAME_TABLE = "StructuredToParameterName@@"
_PROTOCOL = 5  # the first that writes an array's memory without a copy


class Zeros:
    """Takes the place of a tensor in a state dict, and is written as zeros of that tensor's name, type and shape."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.name = tensor.name


class _Values:
    """Is written as the NumPy array of a tensor, which is read only when its turn comes."""

    def __init__(self, source: Tensor | Zeros) -> None:
        self._source = source

    def __reduce__(self) -> tuple[Any, ...]:
        array = self._read()
        rebuild, arguments, (version, *_) = cast(tuple, np.empty(0).__reduce__())
        memory = pickle.PickleBuffer(array.reshape(-1).view(np.uint8).data.toreadonly())  # is written as `bytes`
        return rebuild, arguments, (version, array.shape, array.dtype, False, memory)

    def _read(self) -> np.ndarray:
        if isinstance(self._source, Zeros):
            array = self._source.tensor.numpy()
            array.fill(0)
            return array
        return np.asarray(self._source.numpy(), order="C")


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, (Tensor, Zeros)):
            return tuple, ((value.name, _Values(value)),)
        return NotImplemented


def write_state(state: dict[str, Any], file: BinaryIO) -> None:
    """Write `state` so that `paddle.load` gives what it would give after `paddle.save`."""
    if all(map(_suits_name_table, state.values())):
        state = _with_name_table(state)
    pickler = _Pickler(file, _PROTOCOL)
    pickler.fast = True  # its memo would keep every array alive
    pickler.dump(state)
    file.flush()


def tensors_in(node: Any) -> Iterator[Tensor]:
    """Yield every tensor in a state dict, at any depth."""
    if isinstance(node, Tensor):
        yield node
    elif isinstance(node, Zeros):
        yield node.tensor
    elif isinstance(node, dict):
        yield from tensors_in(list(node.values()))
    elif isinstance(node, (list, tuple)):
        for item in node:
            yield from tensors_in(item)


def _suits_name_table(value: Any) -> bool:
    """Paddle has two layouts: arrays with one table of their names, and pairs of a name and an array."""
    if isinstance(value, dict):
        return next(tensors_in(value), None) is None
    return isinstance(value, (Tensor, Zeros))


def _with_name_table(state: dict[str, Any]) -> dict[str, Any]:
    names = {key: value.name for key, value in state.items() if not isinstance(value, dict)}
    arrays = {key: _Values(state[key]) for key in names}
    return {**state, **arrays, _NAME_TABLE: names}
