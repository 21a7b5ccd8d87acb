"""What a diagnosis yields: plain data, with no Paddle in it."""

# These annotations are evaluated when a report is loaded, so they keep to what Python 3.8 can evaluate.
from dataclasses import dataclass, field
from typing import Any, Dict, List, Optional

from .plain import to_plain

_DEVICE_SPECIFIC = {"device": True, "precision": False, "math": False, "data": False}


@dataclass
class TensorSummary:
    """The ranges of a tensor's finite values, and where its other values lie."""

    shape: List[int]
    dtype: str
    min: Optional[float] = None
    max: Optional[float] = None
    abs_min: Optional[float] = None
    nan: int = 0
    posinf: int = 0
    neginf: int = 0
    first_bad: Optional[List[int]] = None
    name: str = ""
    samples: List[int] = field(default_factory=list)  # the first few bad positions along axis 0
    bad_map: List[List[float]] = field(default_factory=list)  # bad share per cell: axis 0 down, the rest across

    @property
    def bad(self) -> int:
        return self.nan + self.posinf + self.neginf


@dataclass
class Rerun:
    """What the op gave when it ran again on the same inputs."""

    where: str
    outcome: str  # "finite", "NaN", "Inf", "differs" or "failed"
    detail: str = ""


@dataclass
class Fault:
    """A harmful non-finite value and its cause."""

    step: int
    phase: str
    layer: Optional[str] = None
    op: Optional[str] = None
    file: Optional[str] = None
    line: Optional[int] = None
    inputs: List[TensorSummary] = field(default_factory=list)
    output: Optional[TensorSummary] = None
    verdict: str = "unknown"
    rank: int = 0
    path: Optional[str] = None
    kind: str = "NaN"
    source: Optional[str] = None
    subject: Optional[str] = None  # the batch entry, weight or optimizer state at fault
    harm: str = ""  # what the value reached
    upstream: List[TensorSummary] = field(default_factory=list)  # the gradients that entered a backward op
    device: str = "cpu"
    amp: Optional[str] = None
    reruns: List[Rerun] = field(default_factory=list)
    reason: Optional[str] = None  # why the verdict is "unknown"
    notes: List[str] = field(default_factory=list)
    findings: List[str] = field(default_factory=list)  # what `nanwatch doctor` sees wrong with the installation
    lead_up: List[str] = field(default_factory=list)
    position: Dict[str, int] = field(default_factory=dict)  # the toolkit's own epoch and step
    state: str = ""  # what became of the weights
    action: str = "raise"
    last_checkpoint: Optional[str] = None
    has_repro: bool = False
    time: float = 0.0

    @property
    def device_specific(self) -> Optional[bool]:
        return _DEVICE_SPECIFIC.get(self.verdict)

    @property
    def place(self) -> tuple:
        """What makes two faults the same one met again."""
        return (self.phase, self.layer, self.op, self.file, self.line, self.subject)

    def to_dict(self) -> Dict[str, Any]:
        return {**to_plain(self), "device_specific": self.device_specific}
