"""Gives an optimizer's state tensors the names of the model's weights."""

from __future__ import annotations

import functools
from typing import Sequence

from ..capture.inventory import Inventory, TensorSlot
from ..capture.record import ScanGroup, TensorRole
from ..framework.optimizers import OptimizerState
from ..framework.tensors import Tensor
from ..messages import say


class ParameterFinder:
    """Finds the parameter behind a key of an optimizer's state. Such a key begins with Paddle's own name for it."""

    def __init__(self, inventory: Inventory) -> None:
        self._slots: dict[str, TensorSlot] = {}
        for slot in inventory.parameters:
            parameter = slot.fetch()
            if parameter is not None:
                self._slots[parameter.name] = slot

    def find(self, key: str) -> TensorSlot | None:
        name = key
        while name and name not in self._slots:
            name = name.rpartition("_")[0]
        return self._slots.get(name)


class _StateNames(Sequence[str]):
    """The names of state tensors. A name is worked out only for a tensor that turns out to be bad."""

    def __init__(self, state: OptimizerState, inventory: Inventory) -> None:
        self._state = state
        self._inventory = inventory

    @functools.cached_property
    def _keys(self) -> list[tuple[str, str]]:
        keys = []
        for kind, by_owner in self._state.items():
            keys += [(kind, owner) for owner in by_owner]
        return keys

    @functools.cached_property
    def _finder(self) -> ParameterFinder:
        return ParameterFinder(self._inventory)

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, index: int) -> str:  # type: ignore[override]
        kind, name = self._keys[index]
        slot = self._finder.find(name)
        if slot is not None:
            name = slot.name
        return say("optimizer_state", kind=kind, name=name)


def state_group(state: OptimizerState, inventory: Inventory, role: TensorRole = TensorRole.OPTIMIZER) -> ScanGroup:
    """Make a group to scan from an optimizer's state."""
    tensors: list[Tensor] = []
    for by_owner in state.values():
        tensors += by_owner.values()
    return ScanGroup(role, tensors, inventory, names=_StateNames(state, inventory))
