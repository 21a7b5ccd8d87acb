"""Reads every tensor of one file, and keeps what is needed to tell whether it is clean."""

from __future__ import annotations

import re
import sys
import zlib
from dataclasses import dataclass, field
from pathlib import Path

from ...errors import UnreadableFile
from ...fault import TensorSummary
from . import infinities, parts, reader, tensor_kinds
from .infinities import NonFinite, SignOfIntent
from .stored import TYPES, StoredTensor
from .tensor_kinds import Label, TensorKind

_EMA = re.compile(r"(?<![a-z])(ema|shadow|swa)(?![a-z])")
_SAMPLED_BYTES = 4096
_KINDS_OF_WEIGHTS = (TensorKind.PARAMETER, TensorKind.UNKNOWN)


@dataclass
class Scanned:
    """Holds the result of checking one file."""

    path: str
    modified: float = 0.0
    error: str | None = None
    kinds: set[TensorKind] = field(default_factory=set)
    fingerprint: int = 0  # a checksum of the start of each tensor
    weight_size: float = 0.0  # the sum of the peaks of its matrices and kernels
    finite: list[str] = field(default_factory=list)  # the keys of the finite tensors
    non_finite: list[NonFinite] = field(default_factory=list)
    intended: set[NonFinite] = field(default_factory=set)  # may hold those of other files too

    @property
    def tensors(self) -> int:
        """Count those that have a floating type and were checked."""
        return len(self.finite) + len(self.non_finite)

    @property
    def bad(self) -> list[TensorSummary]:
        """Return the tensors whose NaN or Inf is harmful."""
        return [tensor.summary for tensor in self.non_finite if tensor not in self.intended]

    @property
    def masks(self) -> list[str]:
        """Name the tensors whose Inf is taken as intended."""
        return [tensor.label.key for tensor in self.non_finite if tensor in self.intended]

    @property
    def has_weights(self) -> bool:
        return bool(self.kinds - {TensorKind.OPTIMIZER, TensorKind.MASTER_WEIGHT})


def scan_file(path: Path) -> Scanned:
    """Check one file, and decide from that file alone which of its infinities are intended."""
    result = Scanned(str(path))
    labels: list[Label] = []
    bad_values = {}  # a summary and a digest of the positions, by the tensor's index
    peaks = {}  # of the finite tensors, by their index
    try:
        with reader.opened(path) as file:
            result.modified = path.stat().st_mtime
            for tensor in reader.tensors_in(file):
                if tensor.dtype not in TYPES:
                    result.error = f"its {tensor.name} has the type {tensor.dtype}, which nanwatch cannot check"
                    continue
                peak = tensor.peak()
                if peak is None:
                    bad_values[len(labels)] = (tensor.non_finite_summary(), tensor.positions_digest())
                else:
                    peaks[len(labels)] = peak
                labels.append(_label(tensor))
                start = tensor.read(0, min(tensor.byte_count, _SAMPLED_BYTES))
                result.fingerprint = zlib.crc32(start, result.fingerprint)
    except UnreadableFile as error:
        result.error = str(error)

    part = parts.read(path)
    kinds = tensor_kinds.kinds_of(labels, part.is_named_as_state)
    result.kinds = set(kinds)
    for index, label in enumerate(labels):
        if index not in bad_values:
            result.finite.append(label.key)
            if kinds[index] in _KINDS_OF_WEIGHTS and len(label.shape) > 1:
                result.weight_size += peaks[index]
            continue
        summary, positions = bad_values[index]
        is_ema = part.is_ema or _EMA.search(label.key.lower()) is not None
        found = NonFinite(label, kinds[index], summary, positions, is_ema)
        result.non_finite.append(found)
        if infinities.evidence_in_file(found) is not SignOfIntent.NONE:
            result.intended.add(found)
    return result


def _label(tensor: StoredTensor) -> Label:
    key = sys.intern(tensor.name)  # every checkpoint of a run has the same keys
    return Label(key, tensor.paddle_name, tuple(tensor.shape), tensor.dtype)
