"""Tells from a live trace whether the program wrote an infinity on purpose. None of the user's code runs again."""

from __future__ import annotations

import math

from ..capture.registry import Registry
from ..capture.tape import Tape
from ..framework import execution_state
from ..framework.names import fresh_names
from ..replay.graph import NAN, NEGINF, POSINF, NotKept
from ..replay.tracer import Tracer
from .blame.infinities import is_written_on_purpose
from .blame.walk import blame
from .incident import Harm


def is_meant(harm: Harm, trace: Tracer, tape: Tape, registry: Registry) -> bool | None:
    """Return whether the program meant the harm's infinities, or None if the trace does not show their origin."""
    if trace.broken or trace.is_closed:
        return None
    value = trace.values.of(harm.tensor)
    if not value.bad or value.producer is None:
        return None
    try:
        with execution_state.random_state_kept(), fresh_names():
            culprit = blame(value, harm.mask, trace.ops, registry)
    except NotKept:
        return None

    if culprit.datum is not None and culprit.datum.original is not None:
        # A datum that is on the tape was computed before the trace began.
        taped = tape.taped_tensor_of(culprit.datum.original)
        if taped is not None and (taped.entry.is_call or not culprit.is_intended):
            return None
    if culprit.is_intended:
        return True
    if culprit.reason:
        return None
    if culprit.result is not None and culprit.result.op.spec.is_composite:
        return None
    return False


def meant_infinities(trace: Tracer) -> set[float]:
    """Collect the signs of the infinities that the traced code wrote on purpose, wherever they went."""
    signs = set()
    if trace.saw_compiled or trace.saw_exported:  # its ops cannot be seen, and most infinities are masks
        signs.add(-math.inf)
    values = list(trace.values.leaves)
    for op in trace.ops:
        values.extend(op.outputs)
    for value in values:
        if value.bad and not value.bad & NAN and is_written_on_purpose(value):
            if value.bad & POSINF:
                signs.add(math.inf)
            if value.bad & NEGINF:
                signs.add(-math.inf)
    return signs
