"""Gives the ops of a pass their own tensors in place of the program's, and undoes what they write to the program's."""

from __future__ import annotations

import contextlib

from ..framework import tensors
from ..framework.tensors import Tensor
from ..replay.sandbox import sandbox
from .data import HALF_TYPES
from .gradients import Gradients
from .ledger import Ledger, Place
from .values import Value, Values, is_emulated, read

_CUT_GRAPH = "Backward stopped at a tensor that was computed outside the audited call."


class StandIns:
    """Takes in each tensor that no op of the pass has made: an input, a weight, a buffer or a constant."""

    def __init__(self, values: Values, gradients: Gradients, ledger: Ledger, decorated: dict[int, Tensor]) -> None:
        self._values = values
        self._gradients = gradients
        self._ledger = ledger
        self._decorated = decorated
        self._pairs: dict[int, tuple[Tensor, Tensor]] = {}  # the program's tensor and its stand-in, by the first's id
        self._unsaved: dict[int, list[Tensor]] = {}  # the program's tensors, by their storage
        self._restores = contextlib.ExitStack()

    def is_decorated(self, tensor: Tensor) -> bool:
        return id(tensor) in self._decorated

    def argument_for(self, tensor: Tensor, place: Place) -> Tensor:
        """Return what the op at `place` gets for a tensor. No gradient reaches the program's graph through it."""
        if id(tensor) in self._pairs:
            original, stand_in = self._pairs[id(tensor)]
            if stand_in is not original and stand_in.is_leaf and not original.stop_gradient:
                stand_in.stop_gradient = False  # the program may have asked for a gradient since the first use
            return stand_in
        if self._values.find(tensor) is not None or not tensors.is_defined(tensor):
            return tensor
        stand_in = self._take_in(tensor, place)
        self._pairs[id(tensor)] = (tensor, stand_in)
        self._unsaved.setdefault(tensors.storage(tensor), []).append(tensor)
        return stand_in

    def gradient_for(self, tensor: Tensor) -> Tensor | None:
        """Return the gradient that the pass has given to the stand-in of one of the program's tensors, if any."""
        if id(tensor) not in self._pairs:
            return None
        _, stand_in = self._pairs[id(tensor)]
        return tensors.gradient_of(stand_in)

    def separate(self, tensor: Tensor, place: Place) -> None:
        """Give a weight's stand-in its own memory before an op writes it.

        The two also share their count of writes, and the program's own backward fails if that has changed.
        """
        if tensor.stop_gradient or self._values.find(tensor) is not None:
            return
        stand_in = self.argument_for(tensor, place)
        if tensors.storage(stand_in) == tensors.storage(tensor):
            copy = tensors.copy_of(stand_in)
            copy.stop_gradient = False
            self._values.bind(copy, self._values.of(stand_in))
            self._pairs[id(tensor)] = (tensor, copy)

    def before_write(self, tensor: Tensor) -> None:
        """Save the program's tensors that share this one's memory."""
        originals = self._unsaved.pop(tensors.storage(tensor), None)
        if originals:
            self._restores.enter_context(sandbox([], originals))

    def close(self) -> None:
        self._restores.close()
        self._pairs.clear()
        self._unsaved.clear()

    def _take_in(self, tensor: Tensor, place: Place) -> Tensor:
        if not tensor.is_leaf and not tensor.stop_gradient:
            self._ledger.remark(_CUT_GRAPH)
        is_half = tensors.name_of_dtype(tensor.dtype) in HALF_TYPES  # as from `to_tensor(data, x.dtype)`
        is_decorated = self.is_decorated(tensor) and is_emulated(tensor)
        if is_half:
            stand_in = tensors.detach(tensor).astype("float32")
        elif is_decorated:
            stand_in = tensors.copy_of(tensor)
        elif tensors.is_float(tensor):
            stand_in = tensors.detach(tensor)
        else:
            return tensor
        stand_in.stop_gradient = tensor.stop_gradient

        value = Value(is_half)
        if is_emulated(stand_in):
            reading = read(stand_in)
            value = Value(is_half, reading, self._ledger.taint_of_given(place, reading))
        if is_decorated:
            value = self._values.narrow(stand_in, value, [place], may_be_mask=tensor.stop_gradient)
            self._gradients.watch_weight(stand_in, place)
        self._values.bind(stand_in, value)
        return stand_in
