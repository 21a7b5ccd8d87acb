"""Defines the plain data that a comparison produces."""

# These annotations are evaluated when a worker's answer is read, so they use only what Python 3.8 can evaluate.
from dataclasses import dataclass, field
from typing import Any, Dict, List, Optional

from ..core.plain import to_plain

VERSION = 1


@dataclass
class ComparedOp:
    """Describes the errors of one op in one pass. A relative error is the largest difference over the largest value."""

    op: str
    layer: Optional[str]
    file: Optional[str]
    line: Optional[int]
    phase: str = "forward"
    source: Optional[str] = None
    made: float = 0.0  # the relative error that the op makes itself: against float64, on the same inputs
    allowed: float = 0.0  # how much of that error rounding explains
    absolute: float = 0.0  # the difference from the reference's own run, inherited error included
    relative: float = 0.0
    inherited: float = 0.0  # the largest absolute difference among its inputs
    gain: float = 0.0  # how many times larger that difference is after the op
    swell: float = 0.0  # in backward: how many times larger the gradient that leaves is than the one that entered
    cause: Optional[str] = None  # if its error is larger than allowed: "tf32" or "kernel"
    skipped: Optional[str] = None  # why it was not compared


@dataclass
class LayerError:
    """Holds the largest differences from the reference among the ops of one layer."""

    layer: Optional[str]
    absolute: float = 0.0
    relative: float = 0.0
    gradient_absolute: float = 0.0
    gradient_relative: float = 0.0


@dataclass
class ComparisonData:
    """Holds the fields of a `Comparison`, which adds the ways to show them."""

    device: str
    against: str
    ops: List[ComparedOp]  # forward in order, then backward in order
    origins: List[ComparedOp] = field(default_factory=list)  # every op whose error is more than rounding
    amplifiers: List[ComparedOp] = field(default_factory=list)  # strongest first
    layers: List[LayerError] = field(default_factory=list)
    environment: Dict[str, List[Optional[str]]] = field(default_factory=dict)  # what differs: [recorded, here]
    path: Optional[str] = None  # the origin's bundle, with its repro.py

    @property
    def origin(self) -> Optional[ComparedOp]:
        """The first op with a wrong kernel. If there is none, the first op that TF32 affects."""
        for op in self.origins:
            if op.cause == "kernel":
                return op
        if self.origins:
            return self.origins[0]
        return None

    def to_dict(self) -> Dict[str, Any]:
        """Return the comparison as strict JSON data, as `nanwatch compare --json` prints it."""
        header = {"format": "nanwatch-comparison", "version": VERSION, "origin": to_plain(self.origin)}
        return {**header, **to_plain(self)}
