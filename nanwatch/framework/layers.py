"""The private containers of `paddle.nn.Layer`."""

from __future__ import annotations

from operator import attrgetter
from typing import Any, Iterator, NamedTuple

import paddle
from paddle.nn import Layer

from ..core.trees import named_leaves

_MAX_HIDDEN = 2048  # a longer container is a vocabulary or a log, and too slow to search for layers

# Each gives a dict by attribute name, which stays the same object when an entry is rebound.
sublayers_of = attrgetter("_sub_layers")
parameters_of = attrgetter("_parameters")
buffers_of = attrgetter("_buffers")  # besides registered buffers, every tensor ever assigned to an attribute

with paddle.utils.unique_name.guard():
    _BOOKKEEPING = frozenset(vars(Layer())) - {"training"}


class Structure:
    """Counts the times that any layer has been given a sublayer, parameter or buffer, while a model is watched."""

    changes = 0


def is_saved_buffer(layer: Layer, name: str) -> bool:
    return name not in layer._non_persistable_buffer_names_set


def is_built(layer: Layer) -> bool:
    """False before `Layer.__init__` has run."""
    return "_sub_layers" in vars(layer)


def is_builtin(layer: Layer) -> bool:
    return type(layer).__module__.startswith("paddle.")


def has_builtin_forward(cls: type[Layer]) -> bool:
    """By where it was written, since `functools.wraps` gives a replacement Paddle's `__module__`."""
    return getattr(cls.forward, "__globals__", {}).get("__name__", "").startswith("paddle.")


def own_attributes(layer: Layer) -> dict[str, Any]:
    """What the layer's author stored on it, as opposed to Paddle's bookkeeping."""
    return {name: value for name, value in vars(layer).items() if name not in _BOOKKEEPING}


def hooks_of(layer: Layer) -> list[Any]:
    return [*layer._forward_pre_hooks.values(), *layer._forward_post_hooks.values()]


def has_hooks(layer: Layer) -> bool:
    """For the hot path: `hooks_of` builds a list, which takes twice as long."""
    return bool(layer._forward_pre_hooks or layer._forward_post_hooks)


def use_original_methods(layer: Layer) -> None:
    """Paddle 2.6's `to_static` leaves generated copies in their place, whose lines are not the user's."""
    for name, method in getattr(layer, "_original_funcs", {}).items():
        if name in vars(layer) and not hasattr(vars(layer)[name], "dygraph_function"):
            vars(layer)[name] = method.__get__(layer)


def exported_layer(content: Any) -> Layer | None:
    """The layer that `paddle.jit.save` is given, itself or through one of its compiled methods."""
    candidates = (content, getattr(content, "_class_instance", None), getattr(content, "class_instance", None))
    return next((each for each in candidates if isinstance(each, Layer)), None)


class NamedLayer(NamedTuple):
    name: str  # a layer kept in a plain list or dict has none, and goes by that of the layer that holds it
    layer: Layer
    path: str  # how its tensors' names begin


def all_layers(model: Layer) -> Iterator[NamedLayer]:
    """Each layer once, those in plain containers too."""
    found = [NamedLayer(name, layer, name) for name, layer in model.named_sublayers(include_self=True)]
    seen = {id(each.layer) for each in found}
    for holder in found:  # grows as hidden layers turn up
        yield holder
        for path, hidden in _hidden_layers(holder.layer):
            for inner_name, inner in hidden.named_sublayers(include_self=True):
                if id(inner) not in seen:
                    seen.add(id(inner))
                    found.append(
                        NamedLayer(holder.name, inner, ".".join(filter(None, [holder.path, path, inner_name])))
                    )


def _hidden_layers(layer: Layer) -> Iterator[tuple[str, Layer]]:
    for attribute, value in own_attributes(layer).items():
        if isinstance(value, (list, tuple, dict)) and len(value) <= _MAX_HIDDEN:
            yield from named_leaves(value, Layer, attribute, depth=3)
