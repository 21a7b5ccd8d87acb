"""Defines the plain data that an audit produces."""

# These annotations are evaluated when a worker's answer is read, so they use only what Python 3.8 can evaluate.
import math
from dataclasses import dataclass, field
from typing import Any, Dict, List, Optional

from ..core.plain import to_plain

VERSION = 1

LARGEST = {"float16": 65504.0, "bfloat16": 3.3895313892515355e38, "float32": 3.4028234663852886e38}
HALF_TYPES = ("float16", "bfloat16")
LEVELS = ("O1", "O2")

# The kinds of Overflow
RANGE = "range"  # a value is too large for the type
INVALID = "invalid"  # the op makes NaN or Inf from finite inputs
MASK = "mask"  # the op makes NaN or Inf from an infinite mask
GIVEN = "given"  # the op reads an input, a weight or a buffer that is already non-finite


@dataclass
class Overflow:
    """Describes an op that leaves the type's range, or makes NaN or Inf. All its calls at one line count as one."""

    op: str
    layer: Optional[str]
    file: Optional[str]
    line: Optional[int]
    phase: str
    peak: float  # the largest magnitude that it would need; NaN or Inf if it makes that even in float32 arithmetic
    kind: str = RANGE
    source: Optional[str] = None
    swallowed_by: Optional[str] = None  # the op that made the value finite again, if it reached no output
    in_float32: bool = False  # whether it also happens without mixed precision


@dataclass
class LayerRange:
    """Holds the largest values among the ops of one layer. If some are in half precision, only those count."""

    layer: Optional[str]
    dtype: str
    peak: float
    gradient_peak: float = 0.0  # at a loss scale of 1

    @property
    def headroom(self) -> float:
        """The type's largest value over the peak."""
        if self.peak == 0:
            return math.inf
        return LARGEST[self.dtype] / self.peak


@dataclass
class AuditData:
    """Holds the fields of an `Audit`, which adds the ways to show them."""

    dtype: str
    level: str
    overflows: List[Overflow] = field(default_factory=list)  # forward in order, then backward in order
    layers: List[LayerRange] = field(default_factory=list)  # in the order in which they first ran
    keep_float32: List[str] = field(default_factory=list)
    custom_black_list: List[str] = field(default_factory=list)  # another fix: either is enough
    max_loss_scale: Optional[float] = None
    error: Optional[float] = None
    fixed_error: Optional[float] = None  # with `keep_float32`, or else with `custom_black_list`
    batches: int = 1
    notes: List[str] = field(default_factory=list)  # what the audit assumed, or could not see

    @property
    def is_safe(self) -> bool:
        """Whether nothing overflowed or became non-finite, masks aside."""
        return not self.overflows

    @property
    def headroom(self) -> Dict[str, float]:
        """For each layer that runs an op, the largest value of its type over its peak in forward."""
        return {each.layer: each.headroom for each in self.layers if each.layer is not None}

    def to_dict(self) -> Dict[str, Any]:
        """Return the audit as strict JSON data."""
        header = {"format": "nanwatch-audit", "version": VERSION, "is_safe": self.is_safe}
        return {**header, **to_plain(self), "headroom": to_plain(self.headroom)}
