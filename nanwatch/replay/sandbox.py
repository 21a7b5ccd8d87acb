"""Undoes what a replay does to the program: its models' state and attributes, its tensors, its random streams."""

from __future__ import annotations

import contextlib
from typing import Iterable, Iterator, Sequence

from ..capture.inventory import Inventory, present
from ..capture.tape import Entry, Held, HeldArray, Link
from ..core import objects
from ..framework import ambient, layers, tensors
from ..framework.layers import Layer
from ..framework.observers import unobserved
from ..framework.tensors import Tensor

_TAKEN_CARE_OF = (Layer, Tensor, Held, Link, HeldArray)


def layers_of(inventories: Iterable[Inventory]) -> list[Layer]:
    found = (info.ref() for inventory in inventories for info in inventory.layers.values())
    return [layer for layer in found if layer is not None]


def inventories_of(entries: Iterable[Entry]) -> list[Inventory]:
    """Of the layers that these entries call, watched or not."""
    found: dict[Inventory, None] = {}
    for entry in entries:
        found.update(dict.fromkeys(snapshot.inventory for snapshot in entry.snapshots))
        layer = entry.layer() if entry.layer else None
        if layer is not None and not any(id(layer) in inventory.layers for inventory in found):
            found[Inventory(layer)] = None
    return list(found)


def rewound_by(entries: Sequence[Entry]) -> list[Tensor]:
    """The tensors that going back to before these entries writes to."""
    held = [source.tensor for entry in entries for source in entry.copied_sources()]
    saved = [tensor for entry in entries for snapshot in entry.snapshots for tensor in snapshot.targets()]
    return held + saved


@contextlib.contextmanager
def sandbox(inventories: Sequence[Inventory], others: Iterable[Tensor] = ()) -> Iterator[None]:
    """Whatever running these models changes, and the values of the other tensors, are put back afterwards."""
    inside = layers_of(inventories)
    holders = [get(layer) for layer in inside for get in (vars, layers.buffers_of, layers.parameters_of)]
    attributes = [value for layer in inside for value in layers.own_attributes(layer).values()]
    restores = list(map(objects.saved, [*holders, *objects.reachable(attributes, _TAKEN_CARE_OF)]))
    state = [tensor for inventory in inventories for tensor in present(inventory.copied)[1]]
    with unobserved():
        copies = [(each, tensors.copy_of(each)) for each in {id(each): each for each in [*state, *others]}.values()]
    try:
        with ambient.random_state_kept():
            yield
    finally:
        for restore in filter(None, restores):
            restore()
        with unobserved():
            for tensor, copy in copies:
                tensors.overwrite(tensor, copy)


def leaves_no_trace(entries: Sequence[Entry]) -> bool:
    """Whether all that these calls can reach is of a type that the sandbox is known to put back."""
    inside = layers_of(inventories_of(entries))
    roots = [entry.arguments for entry in entries if entry.is_call]
    for layer in inside:
        roots += [*layers.own_attributes(layer).values(), *layers.hooks_of(layer)]
    classes = {cls for layer in inside for cls in type(layer).__mro__ if not cls.__module__.startswith("paddle.")}
    methods = [member for cls in classes for name, member in vars(cls).items() if name != "__init__"]
    return objects.is_restorable(roots, _TAKEN_CARE_OF) and objects.is_restorable_code(methods, _TAKEN_CARE_OF, set())
