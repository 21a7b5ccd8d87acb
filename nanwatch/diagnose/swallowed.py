"""Finds the ops that turned a NaN into an ordinary number by accident, in a step that came to no harm."""

from __future__ import annotations

from .. import opnames
from ..framework.lane import ReplayRefused, unobserved
from .diagnosis import replayed
from .graph import NAN, Op
from .incident import Incident


def _where(op: Op) -> str:
    layer = f" in {op.layer.name}" if op.layer is not None and op.layer.name else ""
    return op.name + layer + (f" ({op.site})" if op.site else "")


def swallowed_nans(incident: Incident) -> dict[str, str]:
    """A message for each place. A NaN that the program masks on purpose, with `where` say, gets none."""
    found = {}
    try:
        with unobserved(), replayed(incident) as replay:
            for op in replay.tracer.ops:
                tainted = [value for value in op.inputs if value.bad & NAN]
                if op.name in opnames.SWALLOWERS and tainted and not op.outputs[0].bad & NAN:
                    maker = tainted[0].source.producer
                    origin = f"It was made by {_where(maker)}." if maker else "It came in with the data."
                    found[_where(op)] = (
                        f"{_where(op)} turned a NaN into an ordinary number at step {incident.step}. {origin}"
                    )
    except (Exception, ReplayRefused):
        return {}
    return found
