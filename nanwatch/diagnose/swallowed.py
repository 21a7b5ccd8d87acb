"""Finds the ops that turned NaN into a number, so that the user can be warned of them."""

from __future__ import annotations

from typing import Callable

from ..capture.inventory import LayerInfo
from ..core import traits
from ..messages import say
from ..replay.graph import NAN, Op
from ..replay.tracer import Tracer


def swallowed_nans(trace: Tracer, step: int, is_allowed: Callable[[LayerInfo | None], bool]) -> dict[str, str]:
    """Return a warning for each place that swallowed NaN. Masking it on purpose, as with `where`, gets none."""
    messages = {}
    for op in trace.ops:
        nan_inputs = [value for value in op.inputs if value.bad & NAN]
        if op.name not in traits.SWALLOWERS or not nan_inputs or op.outputs[0].bad & NAN:
            continue
        place = _place_of(op)
        maker = nan_inputs[0].source.producer
        if is_allowed(op.layer) or (maker is not None and is_allowed(maker.layer)):
            continue
        if maker is None:
            messages[place] = say("swallowed.given", op=place, step=step)
        else:
            messages[place] = say("swallowed.made", op=place, step=step, maker=_place_of(maker))
    return messages


def may_mask_nan(trace: Tracer) -> bool:
    """Return whether the traced call has an op with which a program removes NaN on purpose."""
    return any(op.name in traits.NAN_MASKS for op in trace.ops)


def _place_of(op: Op) -> str:
    place = op.name
    if op.layer is not None and op.layer.name:
        place = say("op_in", op=op.name, layer=op.layer.name)
    if op.site is None:
        return place
    return f"{place} ({op.site})"
