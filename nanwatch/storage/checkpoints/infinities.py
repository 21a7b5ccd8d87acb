"""Decides whether the Inf in a saved tensor is intended. It is harmful unless the files show otherwise."""

from __future__ import annotations

import enum
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Hashable, Iterable, Iterator, NamedTuple, Sequence

from ...fault import TensorSummary
from .tensor_kinds import Label, TensorKind

_MINIMUM_WORDS = frozenset({"min", "minimum", "lowest", "smallest", "best"})
_MAXIMUM_WORDS = frozenset({"max", "maximum", "highest", "largest", "best"})


class SignOfIntent(enum.Enum):
    """Says how well a file shows that the Inf in a tensor is intended."""

    NONE = "nothing shows that it is intended"
    WEAK = "it is intended, unless the tensor was finite earlier in the run"
    STRONG = "it is a mask or a running extreme, which may take on Inf at any time"


@dataclass(frozen=True, eq=False)
class NonFinite:
    """Describes a saved tensor that holds NaN or Inf."""

    label: Label
    kind: TensorKind
    summary: TensorSummary
    positions: bytes  # a digest of where those values are
    is_ema: bool

    @property
    def may_be_intended(self) -> bool:
        return not self.summary.nan and self.kind not in (TensorKind.OPTIMIZER, TensorKind.STATISTIC)

    @property
    def is_all_inf(self) -> bool:
        return self.summary.posinf + self.summary.neginf == math.prod(self.label.shape)

    @property
    def forbids_some(self) -> bool:
        """Tell whether it has only -Inf, and leaves some choice open."""
        return not self.summary.posinf and not self.is_all_inf

    @property
    def looks_like_mask(self) -> bool:
        """Tell whether it consists of 0 and -Inf."""
        return self.forbids_some and self.is_zero_elsewhere

    @property
    def is_zero_elsewhere(self) -> bool:
        """Tell whether it has finite values, and all of them are 0."""
        return not self.is_all_inf and self.summary.min == 0 and self.summary.max == 0

    @property
    def pattern(self) -> Hashable:
        """Return a key that is the same for tensors with the same infinities in the same positions."""
        return self.label.shape, self.summary.posinf, self.summary.neginf, self.positions


class SavedFile(NamedTuple):
    """Describes one file of a run, with what is needed to compare it with the others."""

    counterpart_key: Hashable  # the same for the corresponding file of each checkpoint
    fingerprint: int  # differs if training went on between two files
    finite: Sequence[str]  # keys
    non_finite: Sequence[NonFinite]


def evidence_in_file(tensor: NonFinite) -> SignOfIntent:
    """Return how well the tensor's own file shows that its Inf is intended."""
    if not tensor.may_be_intended or tensor.kind is TensorKind.MASTER_WEIGHT:
        return SignOfIntent.NONE
    if _name_explains(tensor):
        return SignOfIntent.STRONG
    if tensor.kind is TensorKind.BUFFER:
        return _evidence_for_buffer(tensor)
    if tensor.kind is TensorKind.PARAMETER:
        return _evidence_for_parameter(tensor)
    return _evidence_for_unknown(tensor)


def _name_explains(tensor: NonFinite) -> bool:
    """Tell whether the name explains the Inf.

    A mask holds -Inf, a running minimum starts at +Inf, and a running maximum at -Inf.
    """
    if tensor.kind is TensorKind.PARAMETER or tensor.label.may_be_trained:
        return False
    words = tensor.label.words
    is_named_mask = tensor.label.attribute.endswith("mask")
    if not tensor.summary.neginf:
        return bool(words & _MINIMUM_WORDS) or (is_named_mask and tensor.is_zero_elsewhere)
    if not tensor.summary.posinf:
        return bool(words & _MAXIMUM_WORDS) or is_named_mask
    return False


def _evidence_for_buffer(tensor: NonFinite) -> SignOfIntent:
    if tensor.looks_like_mask:
        return SignOfIntent.STRONG
    if tensor.label.is_narrow and not tensor.is_all_inf:
        return SignOfIntent.NONE
    if tensor.is_ema and tensor.label.may_be_trained:  # some EMA classes register their averages as buffers
        return SignOfIntent.NONE
    return SignOfIntent.WEAK


def _evidence_for_parameter(tensor: NonFinite) -> SignOfIntent:
    """Accept -Inf that may be added to scores, to forbid a choice. In a factor it makes every result non-finite."""
    if tensor.looks_like_mask:
        return SignOfIntent.WEAK
    if tensor.forbids_some and not (tensor.label.is_factor or tensor.label.is_narrow or tensor.is_ema):
        return SignOfIntent.WEAK
    return SignOfIntent.NONE


def _evidence_for_unknown(tensor: NonFinite) -> SignOfIntent:
    label = tensor.label
    if not tensor.looks_like_mask or label.is_factor:
        return SignOfIntent.NONE
    if label.is_narrow and label.may_be_trained and len(label.shape) < 2:  # a bias starts at 0, and may overflow
        return SignOfIntent.NONE
    return SignOfIntent.WEAK


def intended_in(runs: Iterable[Sequence[SavedFile]]) -> set[NonFinite]:
    """Return the tensors whose Inf is intended. Each run lists its files from the oldest to the newest."""
    intended: list[NonFinite] = []
    doubtful: list[NonFinite] = []
    for run in runs:
        for tensor, is_intended in _classify_run(run):
            if is_intended:
                intended.append(tensor)
            else:
                doubtful.append(tensor)

    originals: set[tuple[str | None, Hashable]] = set()
    for tensor in intended:
        if tensor.kind in (TensorKind.PARAMETER, TensorKind.BUFFER):
            originals.add((tensor.label.attribute, tensor.pattern))
            originals.add((tensor.label.paddle_name, tensor.pattern))
    intended += [tensor for tensor in doubtful if _is_copy_of(tensor, originals)]
    return set(intended)


def _is_copy_of(tensor: NonFinite, originals: set[tuple[str | None, Hashable]]) -> bool:
    """Tell whether it is an export, an EMA or a master weight that inherits an intended Inf from the model itself."""
    if not tensor.may_be_intended:
        return False
    if tensor.kind is TensorKind.MASTER_WEIGHT:
        return (tensor.label.key.rpartition("/")[2], tensor.pattern) in originals
    if tensor.kind is TensorKind.UNKNOWN or tensor.is_ema:
        return (tensor.label.attribute, tensor.pattern) in originals
    return False


def _classify_run(run: Sequence[SavedFile]) -> Iterator[tuple[NonFinite, bool]]:
    """Yield each non-finite tensor, and whether its file and the run's history show that it is intended."""
    patterns = defaultdict(set)
    fingerprints = defaultdict(set)
    for file in run:
        for tensor in file.non_finite:
            patterns[file.counterpart_key, tensor.label.key].add(tensor.pattern)
            fingerprints[file.counterpart_key, tensor.label.key].add(file.fingerprint)
    if not patterns:
        return

    first_finite: dict[Hashable, int] = {}
    for index, file in enumerate(run):
        for key in file.finite:
            first_finite.setdefault((file.counterpart_key, key), index)

    for index, file in enumerate(run):
        for tensor in file.non_finite:
            identity = (file.counterpart_key, tensor.label.key)
            evidence = evidence_in_file(tensor)
            if evidence is SignOfIntent.STRONG:
                yield tensor, True
            elif evidence is SignOfIntent.WEAK:
                was_finite_earlier = identity in first_finite and first_finite[identity] < index
                yield tensor, not was_finite_earlier
            else:
                is_constant = identity not in first_finite and len(patterns[identity]) == 1
                has_trained_on = len(fingerprints[identity]) > 1
                yield tensor, is_constant and has_trained_on and _constancy_counts(tensor)


def _constancy_counts(tensor: NonFinite) -> bool:
    """Tell whether an Inf that stays in the same positions throughout training is a sign of intent in this tensor.

    An overflow also stays where it is: in an average, in each new cast, and in a weight that diverged.
    """
    if not tensor.may_be_intended or tensor.kind is TensorKind.MASTER_WEIGHT or tensor.is_ema or tensor.label.is_narrow:
        return False
    if tensor.kind is TensorKind.PARAMETER or tensor.label.may_be_trained:
        return tensor.forbids_some
    return True
