"""What a comparison yields: plain data."""

# These annotations are evaluated when a worker's answer is read, so they keep to what Python 3.8 can evaluate.
from dataclasses import dataclass, field
from typing import Any, Dict, List, Optional

from ..core.plain import to_plain

VERSION = 1


@dataclass
class ComparedOp:
    """One op in one pass. A relative error is the largest difference over the largest value."""

    op: str
    layer: Optional[str]
    file: Optional[str]
    line: Optional[int]
    phase: str = "forward"
    source: Optional[str] = None
    made: float = 0.0  # relative error against float64 on the same inputs
    allowed: float = 0.0  # how much of that rounding explains
    absolute: float = 0.0  # difference from the reference's own run, inherited error included
    relative: float = 0.0
    inherited: float = 0.0  # the largest absolute difference among its inputs
    gain: float = 0.0  # how many times larger that is after the op
    swell: float = 0.0  # in backward: how many times larger the gradient that leaves is than the one that entered
    cause: Optional[str] = None  # for an op that errs by more than is allowed: "tf32" or "kernel"
    skipped: Optional[str] = None  # why it was not judged


@dataclass
class LayerError:
    layer: Optional[str]
    absolute: float = 0.0
    relative: float = 0.0
    gradient_absolute: float = 0.0
    gradient_relative: float = 0.0


@dataclass
class ComparisonData:
    device: str
    against: str
    ops: List[ComparedOp]  # forward in order, then backward in order
    origins: List[ComparedOp] = field(default_factory=list)  # every op that errs by more than rounding
    amplifiers: List[ComparedOp] = field(default_factory=list)  # strongest first
    layers: List[LayerError] = field(default_factory=list)
    environment: Dict[str, List[Optional[str]]] = field(default_factory=dict)  # what differs: [recorded, here]
    path: Optional[str] = None  # the origin's bundle, with its repro.py

    @property
    def origin(self) -> Optional[ComparedOp]:
        """The first op with a wrong kernel; failing that, the first that TF32 affects."""
        return min(self.origins, key=lambda op: op.cause != "kernel", default=None)

    def to_dict(self) -> Dict[str, Any]:
        return {"format": "nanwatch-comparison", "version": VERSION, "origin": to_plain(self.origin), **to_plain(self)}
