"""Gives the Python expressions that reach what a model's `state_dict` misses, for code that the user is to run."""

from __future__ import annotations

import keyword

from .layers import Layer, containers_of, layers_in, sublayers_of
from .optimizers import Optimizer


def parameter_list(optimizer: Optimizer, variable: str) -> str:
    """Return the expression for what `parameters_of` returns. Paddle has no public one."""
    entries = optimizer._parameter_list
    if entries and isinstance(entries[0], dict):
        return f"[p for group in {variable}._param_groups for p in group['params']]"
    return f"{variable}._parameter_list"


def hidden_layers(model: Layer, variable: str) -> dict[str, Layer]:
    """Find the layers that `model` keeps in plain lists and dicts. Each key is the expression that reaches one."""
    hidden = {}
    seen: set[int] = set()
    holders = _tree_of(model, variable, seen)
    for expression, holder in holders:  # the list grows as hidden layers are found
        for name, container in containers_of(holder):
            for path, layer in layers_in(container, _attribute(expression, name)):
                if id(layer) not in seen:
                    hidden[path] = layer
                    holders += _tree_of(layer, path, seen)
    return hidden


def _tree_of(layer: Layer | None, expression: str, seen: set[int]) -> list[tuple[str, Layer]]:
    """List the layer and its sublayers that are not in `seen`, each after its expression, and add them to `seen`."""
    if layer is None or id(layer) in seen:
        return []
    seen.add(id(layer))
    tree = [(expression, layer)]
    for name, sublayer in sublayers_of(layer).items():
        tree += _tree_of(sublayer, _attribute(expression, name), seen)
    return tree


def _attribute(expression: str, name: str) -> str:
    """Return the expression for a layer's attribute. A sublayer's name, such as "0", need not be an identifier."""
    if str(name).isidentifier() and not keyword.iskeyword(name):
        return f"{expression}.{name}"
    return f"{expression}._sub_layers[{name!r}]"
