"""Works out from the tape which models and weights a backward pass is about to run through."""

from __future__ import annotations

from typing import Sequence

from ..capture.inventory import Inventory
from ..capture.recorder import Recorder
from ..capture.registry import Registry
from ..capture.tape import Entry, ExternalTensor, Scaling, Source, ancestors
from ..framework import intercept
from ..framework.tensors import Tensor
from .program import Program


class Graph:
    """What a backward pass runs through, as far as the tape knows it."""

    def __init__(self, roots: Sequence[Tensor], program: Program) -> None:
        recorder = program.thread().recorder
        registry = program.registry
        self.roots: list[Source] = [recorder.tape.source_of(root) for root in roots]
        self.entries = ancestors(self.roots, through_gradients=True)
        self.inventories: dict[Inventory, None] = {}  # of the watched models in it, in order
        self.scalings: list[Scaling] = []
        self.unwatched_weights: list[Tensor] = []
        self.received: list[Tensor] = []  # the variables that came from another rank
        self.has_gaps = any(map(_hides_its_inputs, self.entries))  # it may reach models that the tape does not show

        variables = self._variables()
        if variables:
            self._add_variables(variables, recorder, registry)
        self._add_calls(self.entries)
        if self.has_gaps:
            self._add_calls(recorder.calls)
        if recorder.running is not None:
            self._add_calls([recorder.running])
        if self.has_gaps:
            self._add_calls_of_other_threads(variables, program)
        if variables:
            for inventory in registry.owners_of(variables):
                self.inventories[inventory] = None

    @property
    def spans_threads(self) -> bool:
        """Whether it may run through a model with running statistics that another thread has called."""
        return self.has_gaps and any(each.was_called_elsewhere and each.state for each in self.inventories)

    def _variables(self) -> list[Tensor]:
        """List the tensors from outside the tape that take gradients."""
        sources: list[Source] = []
        for entry in self.entries:
            sources += entry.sources
        sources += self.roots
        external = [source.tensor for source in sources if type(source) is ExternalTensor]
        return [tensor for tensor in external if not tensor.stop_gradient]

    def _add_variables(self, variables: list[Tensor], recorder: Recorder, registry: Registry) -> None:
        registry.on_weights(variables)
        distinct = {id(variable): variable for variable in variables}
        for variable in distinct.values():
            if not variable.is_leaf:
                self.has_gaps = True
            if variable.persistable:
                if registry.slot_of(variable) is None:
                    self.unwatched_weights.append(variable)
            elif recorder.tape.sender_of(variable) is not None:
                self.received.append(variable)

    def _add_calls_of_other_threads(self, variables: list[Tensor], program: Program) -> None:
        """Add the models whose forward may have run in another thread. One that only trains beside this is left out."""
        makers = []
        for other in program.threads():
            if any(map(other.recorder.tape.has_made, variables)):
                makers.append(other.thread)
        for inventory in program.registry.inventories:
            if not inventory.was_called_elsewhere:
                continue
            if inventory.last_user in makers or not inventory.is_in_use_elsewhere:
                self.inventories[inventory] = None

    def _add_calls(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            for snapshot in entry.snapshots:
                self.inventories[snapshot.inventory] = None
            if entry.scaling is not None:
                self.scalings.append(entry.scaling)


def _hides_its_inputs(entry: Entry) -> bool:
    """Return whether an entry no longer knows what it read, or never did.

    Where Paddle's compiler gives up on a function, that function runs unseen, and no program shows its weights.
    """
    if entry.is_released:
        return True
    if not entry.is_call or entry.snapshots or entry.spec is None:
        return False
    return entry.spec.attribute == intercept.STATIC
