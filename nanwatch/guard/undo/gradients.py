"""Takes a bad backward pass out of the accumulated gradients again."""

from __future__ import annotations

from typing import Iterable, NamedTuple, Sequence

import numpy as np
import paddle

from ...framework import execution_state, tensors
from ...framework.tensors import Tensor
from ...scan.choose import scan_now
from ..gradients import GradientTracker


class _Copy(NamedTuple):
    values: Tensor
    rows: list[int] | None  # of a sparse gradient


class GradientCopies:
    """The gradients from before one thread's last backward. Most loops clear them first, and so need no copy."""

    def __init__(self, tracker: GradientTracker) -> None:
        self._tracker = tracker
        # Both go by the id of the parameter.
        self._copies: dict[int, _Copy] = {}
        self._absent: set[int] = set()  # those that had no gradient

    def save(self, parameters: Sequence[Tensor]) -> None:
        """Copy the gradients that have accumulated, ahead of a backward that may be skipped."""
        self.drop_copies(parameters)
        self._absent.difference_update(map(id, parameters))
        for parameter, gradient in zip(parameters, tensors.gradients_of(parameters)):
            if gradient is None:
                self._absent.add(id(parameter))
            elif not self._tracker.holds_nothing(parameter):
                self._copies[id(parameter)] = _copy_of(gradient)
        self._tracker.note_backward(parameters)

    def drop_copies(self, parameters: Iterable[Tensor]) -> None:
        if self._copies:
            for parameter in parameters:
                self._copies.pop(id(parameter), None)

    def take_from(self, other: GradientCopies) -> None:
        """Take over the copies of a thread that has ended."""
        self._copies.update(other._copies)
        self._absent.update(other._absent)
        other._copies.clear()

    def restore(self, parameters: Sequence[Tensor], keep_buffers: bool) -> None:
        """Leave each gradient as it was before the backward. With `keep_buffers`, one that was None stays zeros."""
        copies = self._copies_worth_restoring(parameters)
        self.drop_copies(parameters)
        for parameter in parameters:
            if id(parameter) in copies:
                _put_back(parameter, copies[id(parameter)])
            elif keep_buffers or id(parameter) not in self._absent:
                self._tracker.drop(parameter)
            else:
                self._tracker.drop_first(parameter)

    def _copies_worth_restoring(self, parameters: Sequence[Tensor]) -> dict[int, _Copy]:
        copies = {}
        for parameter in parameters:
            if id(parameter) in self._copies and not self._tracker.was_cleared(parameter):
                copies[id(parameter)] = self._copies[id(parameter)]
        readings = scan_now([copy.values for copy in copies.values()])
        were_zeroed_by_hand = not any(readings.peaks) and not readings.bad
        if were_zeroed_by_hand:
            return {}
        return copies


def _copy_of(gradient: Tensor) -> _Copy:
    rows = None
    if gradient.is_selected_rows():
        rows = gradient.rows()
    return _Copy(tensors.copy_of(tensors.dense_part(gradient)), rows)


def _put_back(parameter: Tensor, copy: _Copy) -> None:
    if copy.rows is None:
        tensors.overwrite(tensors.dense_part(tensors.gradient_of(parameter)), copy.values)
        return
    # Paddle can build a sparse gradient only in a backward.
    tensors.clear_gradient(parameter, False)
    if copy.rows:
        with execution_state.modes(amp=None, gradients=True):
            rows = paddle.to_tensor(np.array(copy.rows))
            paddle.nn.functional.embedding(rows, parameter, sparse=True).backward(copy.values)
