"""What a diagnosis is given, and what it returns."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import numpy as np

from ..arrays import Array
from ..calls import OpCall, Target
from ..fault import Fault
from .tape import Entry, Held, Link
from .trace import Tracer


class Identity(NamedTuple):
    """What a tensor from outside the step is to the user."""

    role: str  # "input", "parameter" or "buffer"
    name: str | None
    layer: Any = None


@dataclass
class Sink:
    """Something that a non-finite value reached: a value on the tape, a piece of state, or a parameter's gradient."""

    description: str
    tensor: Any
    source: Held | Link | None = None
    fetch_state: Callable[[], Any] | None = None
    parameter: Any = None
    layer: Any = None
    mask: np.ndarray | None = None


@dataclass
class Incident:
    step: int
    sinks: list[Sink]
    entries: list[Entry]
    names: Mapping[int, Any]
    identify: Callable[[Any], Identity]
    shelter: Callable[[], contextlib.AbstractContextManager]  # undoes what running the models again changes
    first_flagged: Any = None  # the first layer whose output was non-finite, and is not so in healthy steps
    roots: Sequence[Held | Link] = ()
    seeds: Sequence[Any] = ()
    live: Tracer | None = None


@dataclass
class Diagnosis:
    fault: Fault
    layer: Any = None
    call: OpCall | None = None
    target: Target | None = None
    batch: dict[str, Array] = field(default_factory=dict)
    intended: bool = False  # nothing but an infinity that the program wrote on purpose
    clean_replay: bool = False  # run again by itself, the step is finite
