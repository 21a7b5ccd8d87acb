"""Defines what a diagnosis gives: plain data, with no Paddle in it."""

# These annotations are evaluated when a report is loaded, so they keep to what Python 3.8 can evaluate.
import textwrap
from dataclasses import dataclass, field
from typing import Any, Dict, List, NamedTuple, Optional, Protocol, Union

import numpy as np

from .core.arrays import Array, count_bad
from .core.json_values import to_plain

RATE_FACTOR = 0.5  # by which each rollback multiplies the learning rate

# The limits of a TensorSummary's `bad_map` and `samples`
_MAX_MAP_ROWS = 32
_MAX_MAP_COLUMNS = 64
_MAX_SAMPLES = 8

_MAX_HEADLINE_IN_REPR = 160

# Whether a verdict means that only this device fails. For any other verdict, that is not known.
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
        """The number of elements that are not finite."""
        return self.nan + self.posinf + self.neginf


def summarise(array: Array, name: str = "") -> TensorSummary:
    """Measure the finite values of an array, and count and locate the others."""
    summary = TensorSummary(list(array.data.shape), array.dtype, name=name)
    values = _as_real_floats(array.data)
    finite = np.isfinite(values)
    if not finite.all():
        counts = count_bad(values)
        summary.nan = counts.nan
        summary.posinf = counts.posinf
        summary.neginf = counts.neginf
        _locate_bad_elements(summary, array.bad())
        values = values[finite]
    if values.size:
        summary.min = float(values.min())
        summary.max = float(values.max())
        summary.abs_min = float(np.abs(values).min())
    return summary


def _as_real_floats(values: np.ndarray) -> np.ndarray:
    """Return the values as floating-point numbers. A complex number becomes two, along a new last axis."""
    if values.dtype.kind == "c":
        return np.stack([values.real, values.imag], axis=-1)
    if values.dtype.kind == "f":
        return values
    return values.astype(np.float64)


def _locate_bad_elements(summary: TensorSummary, bad: np.ndarray) -> None:
    """Fill in where the elements of the mask `bad` lie."""
    if bad.ndim == 0:
        summary.first_bad = []
        return
    first = np.unravel_index(int(bad.argmax()), bad.shape)
    summary.first_bad = [int(index) for index in first]
    grid = bad.reshape(len(bad), -1)
    bad_rows = np.flatnonzero(grid.any(axis=1))
    summary.samples = bad_rows[:_MAX_SAMPLES].tolist()
    summary.bad_map = _bad_map(grid)


def _bad_map(grid: np.ndarray) -> List[List[float]]:
    """Divide a two-dimensional mask into cells, and return the share of each cell that is set, to two digits."""
    height, width = grid.shape
    column_bands = np.array_split(grid, min(_MAX_MAP_COLUMNS, width), axis=1)
    narrowed = np.stack([band.mean(axis=1) for band in column_bands], axis=1)
    rows = []
    for band in np.array_split(narrowed, min(_MAX_MAP_ROWS, height)):
        rows.append([float(f"{share:.2g}") for share in band.mean(axis=0)])
    return rows


@dataclass
class Rerun:
    """What the op gave when it ran again on the same inputs."""

    where: str
    outcome: str  # "finite", "NaN", "Inf", "differs" or "failed"
    detail: str = ""


@dataclass
class Cause:
    """Where the value at which the op failed came from."""

    kind: str = "unknown"
    op: Optional[str] = None
    file: Optional[str] = None
    line: Optional[int] = None
    subject: Optional[str] = None  # the batch entry, weight or state
    layer: Optional[str] = None
    why: str = ""  # the evidence, in words


@dataclass
class Sample:
    """One sample of the batch."""

    position: int
    index: Optional[int] = None  # in the data set
    labels: Dict[str, Union[str, int]] = field(default_factory=dict)  # the batch's strings and ids that name it
    name: Optional[str] = None  # its file, or what `describe_sample` gave
    doubt: Optional[str] = None  # such as "mixed" or "differs"; docs/reports.md lists them all


@dataclass
class Frame:
    """One of the user's frames at the op."""

    file: str
    line: int
    function: str
    source: str = ""


@dataclass
class Trial:
    """A change that was tried on the failing step, and whether the loss and all gradients were then finite."""

    change: str
    finite: bool


@dataclass
class ChainLink:
    """One place on the value's way. Its role is "cause", "passed", "culprit" or "spread"."""

    role: str
    name: str
    file: Optional[str] = None
    line: Optional[int] = None


@dataclass
class StepValues:
    """The numbers of one step near the onset of a blow-up. Each is None if it is not known."""

    step: int
    loss: Optional[float] = None
    largest_output: Optional[float] = None
    learning_rate: Optional[float] = None  # of the update before this step


@dataclass
class Rollback:
    """Where a rollback took the run."""

    step: int  # the state is as it was before this step
    steps_back: int  # how many backward calls ago that was
    count: int  # of the model's rollbacks, with this one
    rate_factor: float  # by which the learning rate is multiplied from here on


class FaultTensors(NamedTuple):
    """The arrays of a fault. bfloat16 values are given as float32."""

    inputs: List[np.ndarray]  # of the op, in the order of `Fault.inputs`
    output: Optional[np.ndarray]  # the result or the gradient that `Fault.output` describes
    upstream: List[np.ndarray]  # the gradients that entered a backward op
    batch: Dict[str, np.ndarray]


class Views(Protocol):
    """Shows a fault and reads its files. The module that does so imports this one, so it is given to `use_views`."""

    def show(self, fault: "Fault") -> None: ...
    def as_text(self, fault: "Fault") -> str: ...
    def as_line(self, fault: "Fault") -> str: ...
    def as_html(self, fault: "Fault") -> str: ...
    def tensors(self, fault: "Fault") -> FaultTensors: ...


_views: Views


def use_views(views: Views) -> None:
    global _views
    _views = views


@dataclass(repr=False)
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
    cause: Cause = field(default_factory=Cause)
    samples: List[Sample] = field(default_factory=list)
    trials: List[Trial] = field(default_factory=list)
    api: Optional[str] = None  # the public function or layer on the user's line that the op is inside
    training: bool = True
    advice: str = ""
    chain: List[ChainLink] = field(default_factory=list)
    term: Optional[str] = None  # the key or variable of the loss term that the value reached first
    stack: List[Frame] = field(default_factory=list)  # outermost first
    caller: Optional[Frame] = None  # the user's calling line, if the op is in a helper or an installed package
    # In a job with several ranks: where the origin is, and when.
    mesh: Dict[str, int] = field(default_factory=dict)  # its stage, and its rank along each other axis
    host: Optional[str] = None
    card: Optional[str] = None
    update: Optional[int] = None  # like `step`, from 0 when the watch began
    micro_batch: Optional[int] = None  # within that update
    # After a blow-up.
    onset: Optional[int] = None
    onset_steps: List[StepValues] = field(default_factory=list)
    rollback: Optional[Rollback] = None

    @property
    def device_specific(self) -> Optional[bool]:
        """Whether only this device fails at the op, or None if that is not known."""
        return _DEVICE_SPECIFIC.get(self.verdict)

    @property
    def is_finite(self) -> bool:
        """Whether this is a blow-up that has made no NaN or Inf."""
        return self.phase == "training"

    @property
    def place(self) -> tuple:
        """A key that is equal for two faults if the second is a repeat of the first."""
        return (self.phase, self.layer, self.op, self.file, self.line, self.subject)

    def to_dict(self) -> Dict[str, Any]:
        """Return the fields as values that strict JSON can hold."""
        return {**to_plain(self), "device_specific": self.device_specific}

    def show(self) -> None:
        """Print the report."""
        _views.show(self)

    def tensors(self) -> FaultTensors:
        """Read the op's inputs, output and upstream gradients, and the batch, from the bundle as NumPy arrays."""
        return _views.tensors(self)

    def __str__(self) -> str:
        return _views.as_text(self)

    def __repr__(self) -> str:
        headline = textwrap.shorten(_views.as_line(self), _MAX_HEADLINE_IN_REPR, placeholder=" ...")
        return f"<nanwatch.Fault: {headline}>"

    def _repr_html_(self) -> str:
        return _views.as_html(self)
