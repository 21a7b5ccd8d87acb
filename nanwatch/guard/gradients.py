"""Tracks which gradients hold nothing, so that an update with nothing left to apply is left out."""

from __future__ import annotations

import weakref
from typing import Any, Iterable, List, Sequence

from ..framework import tensors
from ..framework.observers import unobserved
from ..framework.patches import Patches
from ..framework.tensors import Tensor
from ..scan.choose import scan_now

_LeftAtStop = List["weakref.ref[Tensor]"]  # all the parameters whose gradients one stop has left as they were


class GradientTracker:
    """Knows which gradients were cleared, dropped by a skip, or left behind by a stop.

    All threads share it, since one may run the backward and another the update.
    """

    def __init__(self) -> None:
        self._follows_clearing = False
        self._patches = Patches()
        # All of these go by the id of the parameter.
        self._cleared: set[int] = set()  # since the last backward
        self._skipped: set[int] = set()  # their only backward was skipped
        self._stale: dict[int, _LeftAtStop] = {}
        self._with_placeholder: set[int] = set()  # they have zeros where they had no gradient before a skip

    @property
    def may_skip(self) -> bool:
        """Whether any watch has asked for a policy that may skip a step."""
        return self._follows_clearing

    def prepare_for_skips(self) -> None:
        if not self._follows_clearing:
            self._follows_clearing = True
            self._patches.wrap(Tensor, "clear_gradient", self._on_clear)

    def close(self) -> None:
        self._patches.undo()

    def _on_clear(self, clear: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if tensor.persistable:
            self._cleared.add(id(tensor))
        return clear(tensor, *args, **kwargs)

    def was_cleared(self, parameter: Tensor) -> bool:
        return id(parameter) in self._cleared

    def holds_nothing(self, parameter: Tensor) -> bool:
        return id(parameter) in self._cleared or id(parameter) in self._skipped

    def were_all_dropped(self, parameters: Sequence[Tensor]) -> bool:
        return self._skipped.issuperset(map(id, parameters))

    def note_backward(self, parameters: Sequence[Tensor]) -> None:
        """Note that a backward is about to add to these gradients."""
        self._cleared.difference_update(map(id, parameters))

    def note_kept(self, parameters: Sequence[Tensor]) -> None:
        """Note that these gradients hold a backward that stands."""
        if self._skipped:
            self._skipped.difference_update(map(id, parameters))

    def leave_for_inspection(self, parameters: Sequence[Tensor]) -> None:
        """Leave the gradients as they are at a stop. If the program goes on, `clear_stale` clears them in time."""
        left = [weakref.ref(parameter) for parameter in parameters]
        self._stale.update(dict.fromkeys(map(id, parameters), left))

    def clear_stale(self, in_use: Iterable[Tensor]) -> None:
        """Clear what a stop has left, before these parameters are used again. Others may be another thread's."""
        if not self._stale:
            return
        for parameter in in_use:
            left = self._stale.pop(id(parameter), [])
            if any(ref() is parameter for ref in left):
                self._drop_if_bad(left)

    def _drop_if_bad(self, left: _LeftAtStop) -> None:
        """Drop all the gradients of one stop, if any of them is still non-finite."""
        parameters = [parameter for parameter in map(weakref.ref.__call__, left) if parameter is not None]
        for parameter in parameters:
            self._stale.pop(id(parameter), None)
        with unobserved():
            with_gradient = [parameter for parameter in parameters if tensors.gradient_of(parameter) is not None]
            if scan_now(tensors.gradients_of(with_gradient)).bad:
                self.drop_all(with_gradient)

    def drop_all(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            self.drop(parameter)

    def drop(self, parameter: Tensor) -> None:
        tensors.zero_gradient(parameter, keep_buffer=True)
        self._skipped.add(id(parameter))

    def drop_first(self, parameter: Tensor) -> None:
        """Drop a gradient that was None before the backward. Zeros stand in for it, since the program may read it."""
        self.drop(parameter)
        self._with_placeholder.add(id(parameter))

    def remove_placeholders(self, parameters: Iterable[Tensor]) -> None:
        """Make those gradients None again. An optimizer moves a weight whose gradient is 0, but not one with None."""
        if not self._with_placeholder:
            return
        with unobserved():
            for parameter in parameters:
                if id(parameter) in self._with_placeholder:
                    self._with_placeholder.discard(id(parameter))
                    _clear_if_zero(parameter)

    def leaves_nothing_for(self, parameters: Sequence[Tensor]) -> bool:
        """Return whether skips have dropped all that an update would apply. Ask this once for each update.

        Such an update must be left out: with gradients of zero, momentum and weight decay would still move the weights.
        """
        self.clear_stale(parameters)
        if not self._skipped:
            self.remove_placeholders(parameters)
            return False
        ids = set(map(id, parameters))
        with_gradient = {id(parameter) for parameter in parameters if tensors.gradient_of(parameter) is not None}
        in_use = with_gradient - self._cleared
        is_empty = not ids.isdisjoint(self._skipped) and in_use <= self._skipped
        self._skipped -= ids
        if not is_empty:
            self.remove_placeholders(parameters)
        return is_empty


def _clear_if_zero(parameter: Tensor) -> None:
    """Make a gradient None, unless the program has given it values."""
    gradient = tensors.gradient_of(parameter)
    if gradient is None:
        return
    readings = scan_now([gradient])
    if not readings.bad and not any(readings.peaks):
        tensors.zero_gradient(parameter, keep_buffer=False)
