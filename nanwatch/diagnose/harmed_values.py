"""Finds the values in a trace that stand for the tensors that the real step harmed."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from ..capture.record import TensorRole
from ..capture.tape import TapedTensor
from ..framework import tensors
from ..framework.tensors import Tensor
from ..replay.graph import NAN, Value
from ..replay.playback import Playback, Unreplayable
from ..replay.tracer import Tracer
from ..scan.choose import scan_now
from .incident import Harm

_MAX_LAST_VALUES = 8


class HarmedValue(NamedTuple):
    """A harm, and a non-finite value that stands for its tensor in a trace."""

    harm: Harm
    value: Value


def harmed_in_live_trace(harms: Sequence[Harm], tracer: Tracer) -> list[HarmedValue]:
    """Find the harms in a trace of the real step."""
    harmed: list[HarmedValue] = []
    for harm in harms:
        harmed.extend(HarmedValue(harm, value) for value in _live_values(harm, tracer) if value.bad)
    return harmed


def harmed_in_replay(harms: Sequence[Harm], playback: Playback) -> list[HarmedValue]:
    """Find the harms in a replay. A value counts only if it is what the scan of the real step read."""
    harmed: list[HarmedValue] = []
    for harm in harms:
        harmed.extend(HarmedValue(harm, value) for value in _replayed_values(harm, playback) if value.bad)
    if harmed:
        return harmed
    # A reduction leaves its result on one rank. On the others, look at what they sent.
    for op in playback.tracer.ops:
        if op.sent:
            harmed.extend(HarmedValue(harms[0], value) for value in op.sent if value.bad & NAN)
    return harmed


def _live_values(harm: Harm, tracer: Tracer) -> list[Value]:
    if harm.is_from_backward:
        return _gradients_of(harm, tracer)
    value = tracer.values.of(harm.tensor)
    if harm.role is TensorRole.GRADIENT and value.producer is None:
        return []
    return [value]


def _gradients_of(harm: Harm, tracer: Tracer) -> list[Value]:
    """List the gradients that the traced backward passes gave the harmed variable."""
    variable = harm.variable
    if variable is None:
        return []
    gradients: list[Value] = []
    for value in tracer.values_of_parameter(variable):
        gradients.extend(value.gradients.values())
    return gradients


def _replayed_values(harm: Harm, playback: Playback) -> list[Value]:
    tracer = playback.tracer
    if harm.is_from_backward:
        return _gradients_of(harm, tracer)
    if harm.source is None and harm.slot is None:
        # The call raised an error before it returned anything. Take the last non-finite values that it computed.
        outputs = [op.outputs[0] for op in reversed(tracer.ops) if op.outputs and op.outputs[0].bad]
        return outputs[:_MAX_LAST_VALUES]
    try:
        tensor = _replayed_tensor(harm, playback)
    except Unreplayable:
        return []
    if tensor is None:
        return []
    value = tracer.values.of(tracer.stand_ins.get(id(tensor), tensor))
    if value.agrees_with(harm.peak, harm.counts) or _was_harmed_through(tensor, harm):
        return [value]
    return []


def _replayed_tensor(harm: Harm, playback: Playback) -> Tensor | None:
    if isinstance(harm.source, TapedTensor):
        return playback.output_of(harm.source)
    if harm.source is not None:
        return playback.resolve(harm.source)
    assert harm.slot is not None
    return harm.slot.fetch()


def _was_harmed_through(view: Tensor, harm: Harm) -> bool:
    """Return whether the replay wrote to the harmed tensor through this view, and left it as the scan had read it."""
    if harm.tensor is None:
        return False
    storage = tensors.storage(view)
    if not storage or storage != tensors.storage(harm.tensor):
        return False
    readings = scan_now([harm.tensor])
    return readings.bad.get(0) == harm.counts and readings.peaks[0] == harm.peak
