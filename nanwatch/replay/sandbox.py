"""Undoes what a replay does to the program: its models' state and attributes, its tensors, its random streams."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Iterable, Iterator, Sequence

import numpy as np

from ..capture.inventory import Inventory, bound_tensors
from ..capture.tape import Entry, ExternalArray, ExternalTensor, TapedTensor
from ..core import objects
from ..core.objects import Restore
from ..framework import execution_state, layers, tensors
from ..framework.layers import Layer
from ..framework.observers import unobserved
from ..framework.tensors import Tensor
from ..report.notices import suppress_internal_errors

_TAKEN_CARE_OF = (Layer, Tensor, ExternalTensor, TapedTensor, ExternalArray)
_ARRAY_BYTES = 512 << 20  # of NumPy arrays, so much is copied for a replay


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
def sandbox(
    inventories: Sequence[Inventory], others: Iterable[Tensor] = (), arguments: Iterable[Any] = ()
) -> Iterator[None]:
    """Put back afterwards what running these models changes, in them, in their arguments and in the other tensors.

    Each restore is made even if an earlier one fails, or Ctrl-C cuts it short.
    """
    inside = layers_of(inventories)
    state = [tensor for inventory in inventories for tensor in bound_tensors(inventory.copied)[1]]
    attributes = [value for layer in inside for value in layers.own_attributes(layer).values()]
    with contextlib.ExitStack() as stack:
        for restore in _saved_tensors([*state, *others]):
            stack.callback(_attempt, restore)
        for restore in _saved_layers(inside):
            stack.callback(_attempt, restore)
        for restore in _saved_objects([*attributes, *arguments]):
            stack.callback(_attempt, restore)
        stack.enter_context(execution_state.random_state_kept())
        yield


def _attempt(restore: Restore) -> None:
    with suppress_internal_errors("restore after a replay"), unobserved():
        restore()


def _saved_tensors(given: Sequence[Tensor]) -> list[Restore]:
    restores: list[Restore] = []
    with unobserved():
        for tensor in {id(each): each for each in given if tensors.has_memory(each)}.values():
            restores.append(functools.partial(_put_back, tensor, tensors.detach(tensor), tensors.copy_of(tensor)))
    return restores


def _put_back(tensor: Tensor, memory: Tensor, values: Tensor) -> None:
    tensors.restore_memory(tensor, memory)
    tensors.overwrite(tensor, values)


def _saved_layers(inside: Sequence[Layer]) -> Iterator[Restore]:
    for layer in inside:
        for holder in (vars(layer), layers.buffers_of(layer), layers.parameters_of(layer)):
            yield functools.partial(objects.restore_mapping, holder, dict(holder))


def _saved_objects(roots: Sequence[Any]) -> Iterator[Restore]:
    """Save all that hangs from the roots. An array that is too large to copy is made read-only."""
    room = _ARRAY_BYTES
    for node in objects.reachable(roots, _TAKEN_CARE_OF):
        if not isinstance(node, np.ndarray):
            yield from filter(None, [objects.saved(node), objects.saved_attributes(node)])
        elif node.flags.writeable and node.nbytes <= room:
            room -= node.nbytes
            yield objects.saved_array(node)
        elif node.flags.writeable:
            yield objects.locked_array(node)
