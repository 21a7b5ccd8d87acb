"""A NaN/Inf sentinel for PaddlePaddle training. Start with `nanwatch.attach(model)`."""

from . import integrations
from .api import attach, compare, record
from .comparison.result import ComparedOp, Comparison
from .errors import NanWatchWarning, NonFiniteError, UnreadableFile
from .fault import Cause, Fault, Rollback, Sample, StepValues, TensorSummary, Trial
from .version import __version__
from .watch import Watch

__all__ = [
    "Cause",
    "ComparedOp",
    "Comparison",
    "Fault",
    "NanWatchWarning",
    "NonFiniteError",
    "Rollback",
    "Sample",
    "StepValues",
    "TensorSummary",
    "Trial",
    "UnreadableFile",
    "Watch",
    "__version__",
    "attach",
    "compare",
    "integrations",
    "record",
]
