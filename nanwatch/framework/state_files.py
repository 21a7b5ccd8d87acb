"""Writes a state dict as `paddle.save` does, with only one tensor in host memory at a time."""

from __future__ import annotations

import pickle
from typing import Any, BinaryIO, Iterator, cast

import numpy as np

from .tensors import Tensor

_NAME_TABLE = "StructuredToParameterName@@"  # the key under which Paddle saves the names of the tensors
_PROTOCOL = 5  # the first that writes an array's memory without a copy


class Zeros:
    """Takes the place of a tensor in a state dict, and is written as zeros of that tensor's name, type and shape."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.name = tensor.name


class _Values:
    """Pickles as the NumPy array of a tensor. The tensor is read only at the time that it is written."""

    def __init__(self, source: Tensor | Zeros) -> None:
        self._source = source

    def __reduce__(self) -> tuple[Any, ...]:
        """Return what an array's own `__reduce__` does, but without its copy of the values."""
        array = self._read()
        rebuild, arguments, empty_state = cast(tuple, np.empty(0).__reduce__())
        version = empty_state[0]
        is_fortran_order = False
        raw_bytes = array.reshape(-1).view(np.uint8)
        memory = pickle.PickleBuffer(raw_bytes.data.toreadonly())  # a read-only buffer is written as `bytes`
        return rebuild, arguments, (version, array.shape, array.dtype, is_fortran_order, memory)

    def _read(self) -> np.ndarray:
        if isinstance(self._source, Zeros):
            array = self._source.tensor.numpy()
            array.fill(0)
            return array
        return np.asarray(self._source.numpy(), order="C")


class _Pickler(pickle.Pickler):
    """Writes each tensor as a pair of its name and its array."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, (Tensor, Zeros)):
            pair = (value.name, _Values(value))
            return tuple, (pair,)
        return NotImplemented


def write_state(state: dict[str, Any], file: BinaryIO) -> None:
    """Write `state` so that `paddle.load` gives what it would give after `paddle.save`."""
    if all(_suits_name_table(value) for value in state.values()):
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
        for element in node:
            yield from tensors_in(element)


def _suits_name_table(value: Any) -> bool:
    """Return whether a value of a state dict is a tensor, or a dict without any.

    Paddle has two layouts. If all values are such, it writes arrays and one table of their names. Otherwise it writes
    pairs of a name and an array.
    """
    if isinstance(value, dict):
        return not list(tensors_in(value))
    return isinstance(value, (Tensor, Zeros))


def _with_name_table(state: dict[str, Any]) -> dict[str, Any]:
    """Return a state dict in the layout that has a table of names."""
    arrays = {}
    names = {}
    for key, value in state.items():
        if not isinstance(value, dict):
            arrays[key] = _Values(value)
            names[key] = value.name
    return {**state, **arrays, _NAME_TABLE: names}
