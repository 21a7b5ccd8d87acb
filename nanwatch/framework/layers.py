"""Reads the private containers of `paddle.nn.Layer`."""

from __future__ import annotations

from operator import attrgetter
from typing import Any, Iterator, NamedTuple

import paddle
from paddle.nn import Layer

from ..core.trees import named_leaves

# How far to search a plain container for layers. A longer one is a vocabulary or a log, and too slow to search.
_MAX_CONTAINER_LENGTH = 2048
_MAX_CONTAINER_DEPTH = 3

# Each takes a layer and returns a dict by attribute name, which stays the same object when an entry is rebound.
sublayers_of = attrgetter("_sub_layers")
parameters_of = attrgetter("_parameters")
buffers_of = attrgetter("_buffers")  # besides registered buffers, every tensor ever assigned to an attribute

# The attributes that Paddle gives every layer for its own use.
with paddle.utils.unique_name.guard():  # or this layer would use up a name
    _BOOKKEEPING = frozenset(vars(Layer())) - {"training"}


class Structure:
    """Counts the times that any layer has been given a sublayer, parameter or buffer, while a model is watched."""

    changes: int = 0

    @classmethod
    def note_change(cls) -> None:
        cls.changes += 1


def is_saved_buffer(layer: Layer, name: str) -> bool:
    """Return whether the named buffer is part of the layer's state dict."""
    return name not in layer._non_persistable_buffer_names_set


def is_built(layer: Layer) -> bool:
    """Return whether `Layer.__init__` has run."""
    return "_sub_layers" in vars(layer)


def is_builtin(layer: Layer) -> bool:
    """Return whether the layer's class is one of Paddle's."""
    return type(layer).__module__.startswith("paddle.")


def has_builtin_forward(cls: type[Layer]) -> bool:
    """Return whether the class's `forward` was written in Paddle.

    Its `__module__` does not tell, since `functools.wraps` copies that to a replacement.
    """
    module_globals = getattr(cls.forward, "__globals__", {})
    return module_globals.get("__name__", "").startswith("paddle.")


def own_attributes(layer: Layer) -> dict[str, Any]:
    """Return what the layer's author stored on it, without Paddle's bookkeeping."""
    return {name: value for name, value in vars(layer).items() if name not in _BOOKKEEPING}


def hooks_of(layer: Layer) -> list[Any]:
    """List the hooks that run before and after the layer's `forward`."""
    return [*layer._forward_pre_hooks.values(), *layer._forward_post_hooks.values()]


def has_hooks(layer: Layer) -> bool:
    """Return whether the layer has any hook. This is for the hot path: `hooks_of` takes twice as long."""
    return bool(layer._forward_pre_hooks or layer._forward_post_hooks)


def use_original_methods(layer: Layer) -> None:
    """Give a layer back the methods that its author wrote.

    Paddle 2.6's `to_static` leaves generated copies in their place, whose lines are not the user's.
    """
    for name, method in layer._original_funcs.items():
        attributes = vars(layer)
        if name in attributes and not hasattr(attributes[name], "dygraph_function"):
            attributes[name] = method.__get__(layer)


def exported_layer(content: Any) -> Layer | None:
    """Return the layer that `paddle.jit.save` is given, either itself or through one of its compiled methods."""
    if isinstance(content, Layer):
        return content
    for name in ("_class_instance", "class_instance"):  # the name depends on Paddle's version
        owner = getattr(content, name, None)
        if isinstance(owner, Layer):
            return owner
    return None


class NamedLayer(NamedTuple):
    """A layer, and where it is in its model."""

    name: str  # a layer kept in a plain list or dict has no name, and takes that of the layer that holds it
    layer: Layer
    path: str  # how the names of its tensors begin


def all_layers(model: Layer) -> Iterator[NamedLayer]:
    """Yield each layer of a model once, also those that it keeps in plain containers."""
    found = [NamedLayer(name, layer, name) for name, layer in model.named_sublayers(include_self=True)]
    seen = {id(named.layer) for named in found}
    for holder in found:  # the list grows as hidden layers are found
        yield holder
        for attribute, container in containers_of(holder.layer):
            for hidden_path, hidden in layers_in(container, attribute):
                for inner_name, inner in hidden.named_sublayers(include_self=True):
                    if id(inner) not in seen:
                        seen.add(id(inner))
                        path = _join_path(holder.path, hidden_path, inner_name)
                        found.append(NamedLayer(holder.name, inner, path))


def containers_of(layer: Layer) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of each plain container of a layer that may hide other layers from Paddle."""
    for attribute, value in own_attributes(layer).items():
        if isinstance(value, (list, tuple, dict)) and len(value) <= _MAX_CONTAINER_LENGTH:
            yield attribute, value


def layers_in(container: Any, path: str) -> Iterator[tuple[str, Layer]]:
    """Yield each layer in a plain container, after the Python expression that reaches it from `path`."""
    return named_leaves(container, Layer, path, depth=_MAX_CONTAINER_DEPTH)


def _join_path(*parts: str) -> str:
    return ".".join(part for part in parts if part)


def require_model_and_loss(model: object, loss: object) -> None:
    """Raise TypeError unless the user has given a layer, and a function or None for its loss."""
    if not isinstance(model, Layer):
        raise TypeError(f"model must be a paddle.nn.Layer, not {type(model).__name__}")
    if loss is not None and not callable(loss):
        raise TypeError(f"loss must be a function of the model's output, not {type(loss).__name__}")
