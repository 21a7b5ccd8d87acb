"""Gives the weights of a `paddle.jit.load` model their names in its file. The layer calls them "param_0" and so on."""

from __future__ import annotations

from ..capture.registry import Registry
from ..fault import Fault
from ..framework.exported import loaded
from ..messages import say


def note_names_in_file(fault: Fault, registry: Registry) -> None:
    """Add a note for each such weight that the fault or its cause is about."""
    subjects = (fault.subject, fault.cause.subject)
    for inventory in registry.inventories:
        for slot in inventory.slots:
            layer = slot.layer.ref()
            if slot.name not in subjects or layer is None or not loaded.is_loaded(layer):
                continue
            for name, weight in loaded.weights_of(layer).items():
                if weight is slot.fetch():
                    fault.notes.append(say("note.name_in_file", attribute=slot.name, name=name))
