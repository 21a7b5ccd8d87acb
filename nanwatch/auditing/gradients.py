"""Measures and rounds the gradients of a pass, through hooks on each op's inputs and results."""

from __future__ import annotations

import functools
from typing import Sequence

from ..framework import tensors
from ..framework.observers import unobserved
from ..framework.tensors import Tensor
from .data import INVALID
from .ledger import Finding, Ledger, Place, peak_of
from .values import Value, Values, is_emulated, read


class Node:
    """Stands for one call of an op in backward."""

    def __init__(self, place: Place) -> None:
        self.place = place.in_backward()
        self.has_bad_upstream = False  # a gradient that entered was non-finite, or a value in forward was
        self.has_large_upstream = False  # a gradient that entered had overflowed, and kept its size
        self.gave_large_gradient = False
        self.given_peak = 0.0  # of the gradients that it gave to its half-precision inputs, after rounding

    def mark_as_harmed(self) -> None:
        """Note that the op's forward had NaN or Inf, so that such gradients are no news."""
        self.has_bad_upstream = True


class Gradients:
    """Puts the hooks on the tensors of one pass."""

    def __init__(self, values: Values, ledger: Ledger) -> None:
        self._values = values
        self._ledger = ledger
        self._readers: dict[int, list[Node]] = {}  # by the id of a half-precision tensor that has a hook

    def note_use(self, tensor: Tensor, node: Node) -> None:
        """Note that an op reads a half-precision tensor."""
        readers = self._readers.get(id(tensor))
        if readers is not None:
            readers.append(node)

    def watch_input(self, tensor: Tensor, node: Node, is_half: bool, suspects: Sequence[Place]) -> None:
        """Watch the gradient that an op gives to one input. No other op may read this tensor."""
        hook = functools.partial(self._on_input_gradient, node, is_half, suspects)
        tensors.add_gradient_hook(tensor, hook)

    def watch_result(self, tensor: Tensor, node: Node, is_half: bool) -> None:
        """Watch the gradient that enters an op, which is the sum over all the uses of its result."""
        if tensor.stop_gradient:
            self._readers.pop(id(tensor), None)
            return
        readers: list[Node] = []
        self._readers[id(tensor)] = readers
        tensors.add_gradient_hook(tensor, functools.partial(self._on_result_gradient, node, is_half, readers))

    def watch_weight(self, tensor: Tensor, place: Place) -> None:
        """Watch the whole gradient of a weight that is in half precision."""
        self.watch_result(tensor, Node(place), is_half=True)

    def _on_input_gradient(
        self, node: Node, is_half: bool, suspects: Sequence[Place], gradient: Tensor | None
    ) -> Tensor | None:
        with unobserved():
            if gradient is None or not is_emulated(gradient):
                return None
            value = Value(is_half, read(gradient))
            if not value.reading.is_finite and not node.has_bad_upstream:
                self._ledger.report(Finding(node.place, INVALID, peak_of(value.reading), [node.place, *suspects]))
            if not is_half:
                self._ledger.note_peak(node.place, False, value.reading.peak)
                return None
            node.gave_large_gradient |= self._values.is_too_large(value)
            node.given_peak = max(node.given_peak, self._values.rounded_peak(value))
            return self._rounded(gradient, value, [node.place, *suspects], node.has_large_upstream)

    def _on_result_gradient(
        self, node: Node, is_half: bool, readers: Sequence[Node], gradient: Tensor | None
    ) -> Tensor | None:
        with unobserved():
            if gradient is None or not is_emulated(gradient):
                return None
            value = Value(is_half, read(gradient))
            node.has_bad_upstream |= not value.reading.is_finite
            node.has_large_upstream |= self._values.is_too_large(value)
            if not is_half or _is_from_only_reader(value, readers):
                return None
            is_inherited = any(each.has_large_upstream or each.gave_large_gradient for each in readers)
            rounded = self._rounded(gradient, value, [node.place], is_inherited)
            node.has_bad_upstream |= self._values.is_too_large(value) and not read(rounded).is_finite
            return rounded

    def _on_higher_gradient(self, suspects: Sequence[Place], gradient: Tensor | None) -> Tensor | None:
        """Round the gradient of a half-precision gradient, which has the same type."""
        with unobserved():
            if gradient is None or not is_emulated(gradient):
                return None
            return self._rounded(gradient, Value(True, read(gradient)), suspects, is_inherited=False)

    def _rounded(self, gradient: Tensor, value: Value, suspects: Sequence[Place], is_inherited: bool) -> Tensor:
        """Return a rounded copy. The gradient itself may be shared with another input."""
        copy = gradient.clone()
        self._values.narrow(copy, value, suspects, may_be_mask=False, is_inherited=is_inherited)
        if not copy.stop_gradient:  # under `create_graph=True`
            tensors.add_gradient_hook(copy, functools.partial(self._on_higher_gradient, suspects))
        return copy


def _is_from_only_reader(gradient: Value, readers: Sequence[Node]) -> bool:
    """Tell whether a tensor's one reader has already measured and rounded a gradient as large as this.

    The list of readers is not enough. In a higher derivative, an op's own backward adds to the gradient of its result.
    """
    return len(readers) == 1 and gradient.reading.peak <= readers[0].given_peak
