"""Undoes what a replay does to the program: to its models' state and attributes, its tensors and its random state."""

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

# The search for objects to save does not look into these types. They are restored in other ways.
_SAVED_SEPARATELY = (Layer, Tensor, ExternalTensor, TapedTensor, ExternalArray)
_ARRAY_BYTES = 512 << 20  # the most bytes of NumPy arrays that are copied for one replay


def layers_of(inventories: Iterable[Inventory]) -> list[Layer]:
    """List the layers of these inventories that still exist."""
    found = []
    for inventory in inventories:
        for info in inventory.layers.values():
            layer = info.ref()
            if layer is not None:
                found.append(layer)
    return found


def inventories_of(entries: Iterable[Entry]) -> list[Inventory]:
    """List the inventories of the layers that these entries call. An unwatched layer gets a new one."""
    found: list[Inventory] = []
    for entry in entries:
        for snapshot in entry.snapshots:
            if snapshot.inventory not in found:
                found.append(snapshot.inventory)
        if entry.layer is None:
            continue
        layer = entry.layer()
        if layer is not None and not any(id(layer) in inventory.layers for inventory in found):
            found.append(Inventory(layer))
    return found


def rewound_by(entries: Sequence[Entry]) -> list[Tensor]:
    """List the tensors that are overwritten when the state is rewound to before these entries."""
    rewound: list[Tensor] = []
    for entry in entries:
        rewound.extend(source.tensor for source in entry.copied_sources())
    for entry in entries:
        for snapshot in entry.snapshots:
            rewound.extend(snapshot.targets())
    return rewound


@contextlib.contextmanager
def sandbox(
    inventories: Sequence[Inventory], others: Iterable[Tensor] = (), arguments: Iterable[Any] = ()
) -> Iterator[None]:
    """Undo, after the block, what it changed in these models, in the `others` tensors and in the models' arguments.

    Each restore runs even if an earlier one fails, or is interrupted by Ctrl-C.
    """
    all_layers = layers_of(inventories)
    state: list[Tensor] = []
    for inventory in inventories:
        _, bound = bound_tensors(inventory.copied_slots)
        state.extend(bound)
    attributes: list[Any] = []
    for layer in all_layers:
        attributes.extend(layers.own_attributes(layer).values())

    with contextlib.ExitStack() as stack:
        for restore in _save_tensors([*state, *others]):
            stack.callback(_try_to_restore, restore)
        for restore in _save_layers(all_layers):
            stack.callback(_try_to_restore, restore)
        for restore in _save_objects([*attributes, *arguments]):
            stack.callback(_try_to_restore, restore)
        stack.enter_context(execution_state.random_state_kept())
        yield


def _try_to_restore(restore: Restore) -> None:
    with suppress_internal_errors("restore after a replay"), unobserved():
        restore()


def _save_tensors(candidates: Sequence[Tensor]) -> list[Restore]:
    """Save which memory each tensor uses, and the values in it."""
    restores: list[Restore] = []
    with unobserved():
        by_id = {id(tensor): tensor for tensor in candidates if tensors.has_memory(tensor)}
        for tensor in by_id.values():
            memory = tensors.detach(tensor)
            values = tensors.copy_of(tensor)
            restores.append(functools.partial(_restore_tensor, tensor, memory, values))
    return restores


def _restore_tensor(tensor: Tensor, memory: Tensor, values: Tensor) -> None:
    tensors.restore_memory(tensor, memory)
    tensors.overwrite(tensor, values)


def _save_layers(all_layers: Sequence[Layer]) -> Iterator[Restore]:
    """Save what each attribute, buffer and parameter of the layers is bound to."""
    for layer in all_layers:
        for mapping in (vars(layer), layers.buffers_of(layer), layers.parameters_of(layer)):
            yield functools.partial(objects.restore_mapping, mapping, dict(mapping))


def _save_objects(roots: Sequence[Any]) -> Iterator[Restore]:
    """Save every object that can be reached from the roots. An array that is too large to copy is made read-only."""
    bytes_left = _ARRAY_BYTES
    for node in objects.reachable(roots, _SAVED_SEPARATELY):
        if not isinstance(node, np.ndarray):
            for restore in (objects.saved(node), objects.saved_attributes(node)):
                if restore is not None:
                    yield restore
        elif not node.flags.writeable:
            continue
        elif node.nbytes <= bytes_left:
            bytes_left -= node.nbytes
            yield objects.saved_array(node)
        else:
            yield objects.locked_array(node)
