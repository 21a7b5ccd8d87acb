"""Takes a bad backward pass out of the accumulated gradients again, and leaves out an update that has nothing left."""

from __future__ import annotations

import weakref
from typing import Any, Iterable, NamedTuple, Sequence

import numpy as np
import paddle

from ..framework import execution_state, tensors
from ..framework.observers import unobserved
from ..framework.patches import Patches
from ..framework.tensors import Tensor
from ..scan.choose import scan_now


class _Copy(NamedTuple):
    values: Tensor
    rows: list[int] | None  # of a sparse gradient


class Gradients:
    """Gradients are copied only if they have not been cleared since the last backward, so most loops copy none."""

    def __init__(self) -> None:
        self.may_skip = False
        self._patches = Patches()
        self._cleared: set[int] = set()  # all of these go by the id of the parameter
        self._copies: dict[int, _Copy] = {}
        self._absent: set[int] = set()
        self._skipped: set[int] = set()  # they hold nothing, because their only backward was skipped
        self._stale: dict[int, weakref.ref[Tensor]] = {}

    def prepare_for_skips(self) -> None:
        if not self.may_skip:
            self.may_skip = True
            self._patches.wrap(Tensor, "clear_gradient", self._on_clear)

    def close(self) -> None:
        self._patches.undo()

    def _on_clear(self, clear: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if tensor.persistable:
            self._cleared.add(id(tensor))
        return clear(tensor, *args, **kwargs)

    def has_earlier(self, parameters: Iterable[Tensor]) -> bool:
        return not self._copies.keys().isdisjoint(map(id, parameters))

    def _take_copies(self, parameters: Iterable[Tensor]) -> dict[int, _Copy]:
        """Remove the copies of these parameters' gradients. Any others belong to another thread's backward."""
        if not self._copies:
            return {}
        return {id(each): self._copies.pop(id(each)) for each in parameters if id(each) in self._copies}

    def copy_aside(self, parameters: Sequence[Tensor]) -> None:
        """Copy the gradients that have accumulated, ahead of a backward that may be skipped."""
        self._take_copies(parameters)
        self._absent.difference_update(map(id, parameters))
        for parameter, gradient in zip(parameters, tensors.gradients_of(parameters)):
            key = id(parameter)
            if gradient is None:
                self._absent.add(key)
            elif key not in self._cleared and key not in self._skipped:
                rows = gradient.rows() if gradient.is_selected_rows() else None
                self._copies[key] = _Copy(tensors.copy_of(tensors.dense_part(gradient)), rows)
        self._cleared.difference_update(map(id, parameters))

    def keep_last(self, parameters: Sequence[Tensor]) -> None:
        self._take_copies(parameters)
        if self._skipped:
            self._skipped.difference_update(map(id, parameters))

    def leave_for_inspection(self, parameters: Sequence[Tensor]) -> None:
        """After a stop. If the program goes on, they are cleared before they can do harm."""
        self._take_copies(parameters)
        self._stale.update({id(parameter): weakref.ref(parameter) for parameter in parameters})

    def clear_stale(self) -> None:
        if not self._stale:
            return
        with unobserved():
            alive = [ref() for ref in self._stale.values()]
            having = [each for each in alive if each is not None and tensors.gradient_of(each) is not None]
            self._stale.clear()
            if scan_now(tensors.gradients_of(having)).bad:
                self.drop_all(having)

    def drop_last(self, parameters: Sequence[Tensor], keep_buffers: bool = False) -> None:
        """Leave each gradient as it was before the last backward. Other ranks may need its buffer to be there."""
        copies = self._take_copies(parameters)
        copies = {key: copy for key, copy in copies.items() if key not in self._cleared}
        earlier = scan_now([copy.values for copy in copies.values()])
        if not (any(earlier.peaks) or earlier.bad):  # they were zeroed by hand
            copies = {}
        for parameter in parameters:
            if id(parameter) in copies:
                _put_back(parameter, copies[id(parameter)])
            else:
                self._drop(parameter, keep_buffers or id(parameter) not in self._absent)

    def drop_all(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            self._drop(parameter, keep_buffer=True)

    def _drop(self, parameter: Tensor, keep_buffer: bool) -> None:
        tensors.zero_gradient(parameter, keep_buffer)
        self._skipped.add(id(parameter))

    def leaves_nothing_for(self, parameters: Sequence[Tensor]) -> bool:
        """Asked once for each update. Zeros are not nothing: momentum and weight decay would move the weights."""
        self.clear_stale()
        if not self._skipped:
            return False
        ids = set(map(id, parameters))
        used = {id(each) for each in parameters if tensors.gradient_of(each) is not None} - self._cleared
        is_empty = not ids.isdisjoint(self._skipped) and used <= self._skipped
        self._skipped -= ids
        return is_empty


def _put_back(parameter: Tensor, copy: _Copy) -> None:
    if copy.rows is None:
        tensors.overwrite(tensors.dense_part(tensors.gradient_of(parameter)), copy.values)
        return
    tensors.clear_gradient(parameter, False)
    if copy.rows:
        with execution_state.modes(None, True):
            rows = paddle.to_tensor(np.array(copy.rows))
            paddle.nn.functional.embedding(rows, parameter, sparse=True).backward(copy.values)
