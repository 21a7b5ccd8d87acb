"""Collects the keys and variables under which the program holds the scalars of a trace. Some are terms of the loss."""

from __future__ import annotations

from types import FrameType
from typing import Callable, Iterator, Sequence

from ..framework.tensors import Tensor
from .graph import Value
from .values import Values

_MAX_CONTAINER_LENGTH = 256
_MAX_DEPTH = 3

Lookup = Callable[[Tensor], "Value | None"]


class ScalarNames:
    """Knows a key and a variable for some of the scalar values of one trace. The first name of a value stays."""

    def __init__(self, values: Values) -> None:
        self._values = values
        self.keys: dict[Value, str] = {}
        self.variables: dict[Value, str] = {}

    def note_keys(self, container: object, value_of: Lookup | None = None) -> None:
        """Note the keys of the dicts in a container. `value_of` is for tensors that are not the trace's own."""
        for key, tensor in _keyed_tensors(container, _MAX_DEPTH):
            self._note(self.keys, key, tensor, value_of)

    def note_variables(self, frames: Sequence[FrameType], value_of: Lookup | None = None) -> None:
        """Note the names in these frames, which are innermost first. A caller's name goes before a helper's."""
        for frame in reversed(frames):
            for name, held in list(frame.f_locals.items()):
                if not name.isidentifier() or name == "_" or name.startswith("__"):
                    continue
                self.note_keys(held, value_of)
                for path, tensor in _tensors_in_variable(name, held):
                    self._note(self.variables, path, tensor, value_of)

    def _note(self, names: dict[Value, str], name: str, tensor: Tensor, value_of: Lookup | None) -> None:
        if value_of is None:
            value_of = self._values.last_value_of
        value = value_of(tensor)
        if value is not None and value.is_scalar:
            names.setdefault(value, name)


def _keyed_tensors(node: object, depth: int) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor that a dict or a named tuple in `node` holds under a string, with that string."""
    if not isinstance(node, (dict, list, tuple)) or not depth or len(node) > _MAX_CONTAINER_LENGTH:
        return
    if isinstance(node, dict):
        items = list(node.items())
    else:
        items = list(zip(getattr(node, "_fields", range(len(node))), node))
    for key, child in items:
        if isinstance(child, Tensor) and isinstance(key, str):
            yield key, child
        else:
            yield from _keyed_tensors(child, depth - 1)


def _tensors_in_variable(name: str, held: object) -> Iterator[tuple[str, Tensor]]:
    if isinstance(held, Tensor):
        yield name, held
    elif isinstance(held, (list, tuple)) and len(held) <= _MAX_CONTAINER_LENGTH:
        for index, child in enumerate(held):
            if isinstance(child, Tensor):
                yield f"{name}[{index}]", child
