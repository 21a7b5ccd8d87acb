"""Gives an optimizer's state tensors the names of the model's weights."""

from __future__ import annotations

from typing import Sequence

from ..capture.inventory import Inventory, TensorSlot
from ..capture.record import ScanGroup, TensorRole
from ..framework.optimizers import StateTensor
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

    def __init__(self, state: list[StateTensor], inventory: Inventory) -> None:
        self._state = state
        self._inventory = inventory
        self._finder: ParameterFinder | None = None

    def __len__(self) -> int:
        return len(self._state)

    def __getitem__(self, index: int) -> str:  # type: ignore[override]
        if self._finder is None:
            self._finder = ParameterFinder(self._inventory)
        kind, name, _ = self._state[index]
        slot = self._finder.find(name)
        if slot is not None:
            name = slot.name
        return say("optimizer_state", kind=kind, name=name)


def state_group(state: list[StateTensor], inventory: Inventory, role: TensorRole = TensorRole.OPTIMIZER) -> ScanGroup:
    """Make a group to scan from an optimizer's state."""
    return ScanGroup(role, [each.tensor for each in state], inventory, names=_StateNames(state, inventory))
