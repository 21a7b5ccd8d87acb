"""What has written to a model's weights, and what to say when it has left them non-finite."""

from __future__ import annotations

from typing import Callable, Sequence

from ..capture.inventory import Inventory, TensorSlot
from ..capture.record import ScanGroup, TensorRole
from ..core.sites import Site
from ..diagnose.weight_writes import WeightWrite, WriteKind
from ..framework import optimizers
from ..framework.optimizers import Optimizer, StateTensor
from ..messages import say


def update_by(optimizer: Optimizer, step: int, site: Site | None) -> WeightWrite:
    rate, epsilon = optimizers.learning_rate(optimizer), optimizers.epsilon(optimizer)
    return WeightWrite(WriteKind.UPDATED, step, site, type(optimizer).__name__, rate, epsilon)


class _StateNames(Sequence[str]):
    """Worked out only for a tensor that turns out to be bad."""

    def __init__(self, state: list[StateTensor], inventory: Inventory) -> None:
        self._state, self._inventory = state, inventory
        self._parameter_behind: Callable[[str], TensorSlot | None] | None = None

    def __len__(self) -> int:
        return len(self._state)

    def __getitem__(self, index: int) -> str:  # type: ignore[override]
        kind, owner, _ = self._state[index]
        self._parameter_behind = self._parameter_behind or parameter_finder(self._inventory)
        slot = self._parameter_behind(owner)
        return say("optimizer_state", kind=kind, name=slot.name if slot else owner)


def state_group(state: list[StateTensor], inventory: Inventory, role: TensorRole = TensorRole.OPTIMIZER) -> ScanGroup:
    """Make a group to scan of an optimizer's state."""
    return ScanGroup(role, [each.tensor for each in state], inventory, names=_StateNames(state, inventory))


def parameter_finder(inventory: Inventory) -> Callable[[str], TensorSlot | None]:
    """An optimizer's keys begin with Paddle's own name for the parameter."""
    named = {slot.fetch().name: slot for slot in inventory.parameters if slot.fetch() is not None}

    def parameter_behind(key: str) -> TensorSlot | None:
        ends = [len(key), *(end for end in range(len(key) - 1, 0, -1) if key[end] == "_")]
        return next((named[key[:end]] for end in ends if key[:end] in named), None)

    return parameter_behind
