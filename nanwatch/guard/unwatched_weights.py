"""Reads weights that no watch covers, so that `nanwatch run` can warn of bad ones."""

from __future__ import annotations

from typing import Any

from ..capture.inventory import Inventory, bound_tensors
from ..capture.record import ScanGroup, TensorRole
from ..framework.layers import Layer
from ..scan.choose import scan_now
from .allowances import may_start_so
from .harm import find_harm
from .saved_state import entries_in


def bad_weights_of(layer: Layer) -> list[str]:
    """Name the layer's weights and saved buffers that hold values which no program means."""
    inventory = Inventory(layer)
    buffers = [slot for slot in inventory.state if slot.is_buffer]
    slots, weights = bound_tensors([*inventory.parameters, *buffers])
    return _bad_names(ScanGroup(TensorRole.WEIGHT, weights, inventory, slots))


def bad_weights_in(content: Any) -> list[str]:
    """Name such weights in what is about to be saved. Only parameters are surely weights."""
    weights = {str(key): value for key, value in entries_in(content) if getattr(value, "persistable", False)}
    return _bad_names(ScanGroup(TensorRole.WEIGHT, list(weights.values()), names=list(weights)))


def _bad_names(group: ScanGroup) -> list[str]:
    return [harm.name for harm in find_harm([group], [scan_now(group.tensors)]) if not may_start_so(harm)]
