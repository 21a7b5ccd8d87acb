"""Tells from a live trace whether the program wrote an infinity on purpose. None of the user's code runs again."""

from __future__ import annotations

import math

from ..capture.registry import Registry
from ..capture.tape import Tape
from ..core.arrays import Array
from ..framework import execution_state
from ..replay.graph import NAN, NEGINF, POSINF, NotKept, Value
from ..replay.tracer import Tracer
from .blame.propagation import worst
from .blame.walk import blame, is_written_on_purpose
from .incident import Harm


def is_meant(harm: Harm, trace: Tracer, tape: Tape, registry: Registry) -> bool | None:
    """Whether the harm's infinities are the program's own. None if the trace does not show where they came from."""
    if trace.broken or trace.is_closed:
        return None
    value = trace.values.of(harm.tensor)
    if not value.bad or value.producer is None:
        return None

    def is_buffer(leaf: Value) -> bool:
        item = registry.slot_of(leaf.original)
        return item is not None and item.is_buffer

    try:
        with execution_state.random_state_kept(), execution_state.fresh_names():
            mask = None
            if value.kept is not None:
                mask = worst(value.array() or Array.empty(), harm.mask)
            culprit = blame(value, mask, trace.ops, is_buffer)
    except NotKept:
        return None
    if culprit.datum is not None and culprit.datum.original is not None:
        link = tape.taped_tensor_of(culprit.datum.original)  # it was computed before the trace began
        if link is not None and (link.entry.is_call or not culprit.is_intended):
            return None
    if culprit.is_intended:
        return True
    if culprit.reason or (culprit.hop is not None and culprit.hop.op.spec.is_composite):
        return None
    return False


def meant_infinities(trace: Tracer) -> set[float]:
    """Collect the signs of the infinities that the traced code wrote on purpose, wherever they went."""
    signs = set()
    if trace.saw_compiled:  # its ops cannot be seen, and a mask is the usual thing
        signs.add(-math.inf)
    outputs = [value for op in trace.ops for value in op.outputs]
    for value in [*trace.values.leaves, *outputs]:
        if value.bad and not value.bad & NAN and is_written_on_purpose(value):
            if value.bad & POSINF:
                signs.add(math.inf)
            if value.bad & NEGINF:
                signs.add(-math.inf)
    return signs
