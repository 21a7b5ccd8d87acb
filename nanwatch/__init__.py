"""A NaN/Inf sentinel for PaddlePaddle training. Start with `nanwatch.attach(model)`."""

from . import fault, integrations
from .api import attach, audit, compare, record
from .auditing.result import Audit, LayerRange, Overflow
from .comparison.result import ComparedOp, Comparison
from .errors import NanWatchWarning, NonFiniteError, UnreadableFile
from .fault import Cause, Fault, FaultTensors, Frame, Rollback, Sample, StepValues, TensorSummary, Trial
from .report import fault_views
from .version import __version__
from .watch import Watch

fault.use_views(fault_views)

__all__ = [
    "Audit",
    "Cause",
    "ComparedOp",
    "Comparison",
    "Fault",
    "FaultTensors",
    "Frame",
    "LayerRange",
    "NanWatchWarning",
    "NonFiniteError",
    "Overflow",
    "Rollback",
    "Sample",
    "StepValues",
    "TensorSummary",
    "Trial",
    "UnreadableFile",
    "Watch",
    "__version__",
    "attach",
    "audit",
    "compare",
    "integrations",
    "record",
]
