"""A NaN/Inf sentinel for PaddlePaddle training. Start with `nanwatch.attach(model)`."""

from . import integrations
from .api import attach, audit, compare, record
from .auditing.result import Audit, LayerRange, Overflow
from .comparison.result import ComparedOp, Comparison
from .errors import NanWatchWarning, NonFiniteError, UnreadableFile
from .fault import Cause, Fault, Frame, Rollback, Sample, StepValues, TensorSummary, Trial
from .version import __version__
from .watch import Watch

__all__ = [
    "Audit",
    "Cause",
    "ComparedOp",
    "Comparison",
    "Fault",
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
