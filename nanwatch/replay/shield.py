"""Protects the user's model from the ops of a replay, by choosing the tensors that they get."""

from __future__ import annotations

from ..framework import tensors
from ..framework.observers import ReplayRefused
from ..framework.tensors import Tensor
from ..messages import say
from .values import Values


class Shield:
    """Gives ops a stand-in for each parameter, so that no gradient accumulates on it and none of its hooks runs.

    It also refuses the tensors on which an op could hang or crash the process.
    """

    def __init__(self, values: Values, has_partners: bool) -> None:
        self.stand_ins: dict[int, Tensor] = {}  # by the id of the real step's tensor
        self._values = values
        self._has_partners = has_partners

    def close(self) -> None:
        self.stand_ins = {}

    def add_stand_in(self, tensor: Tensor, stand_in: Tensor) -> None:
        self.stand_ins[id(tensor)] = stand_in

    def argument_for(self, tensor: Tensor) -> Tensor:
        """Return what an op gets in place of a tensor. Raise ReplayRefused if no op may run on it."""
        if tensor.is_dist() and not self._has_partners:  # any op on it may be a collective
            raise ReplayRefused(say("refused.collective"))
        if self._was_freed(tensor):  # a kernel would crash the process on it
            raise ReplayRefused(say("refused.freed"))
        is_weight = tensor.persistable and tensor.is_leaf and not tensor.stop_gradient
        if is_weight and id(tensor) not in self.stand_ins and not self._values.is_alias(tensor):
            self.add_stand_in(tensor, self._values.alias(tensor))
        return self.stand_ins.get(id(tensor), tensor)

    def _was_freed(self, tensor: Tensor) -> bool:
        """Return whether the program has freed a tensor's memory since the step, as pipelines and offloading do."""
        if tensors.is_defined(tensor) or tensor.is_dist() or id(tensor) in self.stand_ins:
            return False
        if tensor.is_dense() and not tensors.is_float(tensor):  # a recurrent layer's dropout state starts out empty
            return False
        return self._values.of(tensor).producer is None  # some ops return placeholders, which other ops take
