"""The private containers of `paddle.nn.Layer`."""

from __future__ import annotations

from typing import Any, Iterator

import paddle

from ..trees import named_leaves

Layer = paddle.nn.Layer
_MAX_HIDDEN = 2048  # a longer container is a vocabulary or a log, and too slow to search for layers

# Each maps an attribute's name to a tensor or None, and stays the same object when an entry is rebound.
Shelf = dict


def parameters_of(layer: Any) -> Shelf:
    return layer._parameters


def buffers_of(layer: Any) -> Shelf:
    """Besides registered buffers, every tensor ever assigned to an attribute."""
    return layer._buffers


def is_saved_buffer(layer: Any, name: str) -> bool:
    return name not in layer._non_persistable_buffer_names_set


def is_builtin(layer: Any) -> bool:
    return type(layer).__module__.startswith("paddle.")


with paddle.utils.unique_name.guard():
    _BOOKKEEPING = frozenset(vars(Layer())) - {"training"}


def own_attributes(layer: Any) -> Iterator[tuple[str, Any]]:
    """What the layer's author stored on it, as opposed to Paddle's bookkeeping."""
    return ((name, value) for name, value in vars(layer).items() if name not in _BOOKKEEPING)


def all_layers(model: Any) -> Iterator[tuple[str, Any, str]]:
    """Each layer once, with its name and the prefix for its tensors' names.

    A layer kept in a plain list or dict has no name, and goes by that of the layer that holds it.
    """
    found = [(name, layer, name) for name, layer in model.named_sublayers(include_self=True)]
    seen = {id(layer) for _, layer, _ in found}
    for name, layer, prefix in found:  # grows as hidden layers turn up
        yield name, layer, prefix
        for attribute, value in own_attributes(layer):
            is_container = isinstance(value, (list, tuple, dict)) and len(value) <= _MAX_HIDDEN
            for path, hidden in named_leaves(value, Layer, attribute, depth=3) if is_container else ():
                for inner_name, inner in hidden.named_sublayers(include_self=True):
                    if id(inner) not in seen:
                        seen.add(id(inner))
                        found.append((name, inner, ".".join(filter(None, [prefix, path, inner_name]))))
