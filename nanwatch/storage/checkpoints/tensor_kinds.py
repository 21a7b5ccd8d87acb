"""Tells what each tensor in a file is, from its key and from Paddle's own name for it."""

from __future__ import annotations

import enum
import re
from typing import NamedTuple, Sequence

# A buffer has such a name, but so has the result of any op: a cast, a clone, an average.
_GENERATED = re.compile(r"generated_tensor|eager_tmp|eager_in_tmp|_buffers_|.*_generated_var|$")
_ACCUMULATOR = re.compile(
    r"(^|[._/])(moment\d?|momentum|velocity|beta\d_pow_acc|inf_norm|mean_square|mean_grad|exp_avg|exp_avg_sq)"
    r"(_max)?(_\d+)?$"
    r"|\.[wb]_\d+(_deepcopy_\d+)*_(?!deepcopy)"
)
_IN_OPTIMIZER = re.compile(r"(?<![a-z])(optimizers?(?![a-z]).*[./]|(opt|optim)(?![a-z]).*/)")
_MASTER_WEIGHT = re.compile(r"(^|[./])master_weights[./]")
_BATCH_NORM = re.compile(r"batch_norm\w*\.w_[12](?!\d)")
_STATISTIC_WORDS = frozenset({"mean", "var", "variance", "std", "avg", "average", "sum"})
_FACTOR = re.compile(r"weights?(_[a-z]+)?$|^(w|kernel|gamma)(_?\d+)?$")
_BIAS = re.compile(r"bias$|^(b|beta)(_?\d+)?$")


class TensorKind(enum.Enum):
    """Says what a saved tensor is."""

    PARAMETER = "has a name that Paddle gives only to a parameter"
    BUFFER = "has a generated name, in a state dict whose parameters have kept theirs"
    STATISTIC = "is a running mean, variance or sum"
    OPTIMIZER = "is an optimizer's own state"
    MASTER_WEIGHT = "is an optimizer's float32 copy of a parameter"
    UNKNOWN = "is a copy, or is in a format that does not say"


class Label(NamedTuple):
    """Holds what a file says about a tensor, apart from its values."""

    key: str  # with the keys of the containers around it, as in "model/encoder.bias"
    paddle_name: str | None
    shape: tuple[int, ...]
    dtype: str

    @property
    def container(self) -> str:
        return self.key.rpartition("/")[0]

    @property
    def attribute(self) -> str:
        """Return the name that the tensor has in its layer."""
        return re.split(r"[./]", self.key)[-1].lower()

    @property
    def is_keyed_by_paddle_name(self) -> bool:
        """Tell whether it is saved as an optimizer saves its state. A layer uses the names of its attributes."""
        return self.key.rpartition("/")[2] == self.paddle_name

    @property
    def words(self) -> set[str]:
        return set(re.findall(r"[a-z]+", self.attribute))

    @property
    def is_factor(self) -> bool:
        """Tell whether it is named as a weight that inputs are multiplied by."""
        return _FACTOR.search(self.attribute) is not None

    @property
    def may_be_trained(self) -> bool:
        """Tell whether it is named as a weight or a bias, or has only a number, as in `.pdiparams`."""
        is_unnamed = re.fullmatch(r"(tensor ?)?\d*", self.attribute) is not None
        return is_unnamed or self.is_factor or _BIAS.search(self.attribute) is not None

    @property
    def is_narrow(self) -> bool:
        """Tell whether a cast to its type makes Inf of an ordinary number."""
        return self.dtype in ("float16", "float8_e5m2")


def kinds_of(labels: Sequence[Label], is_named_as_state: bool) -> list[TensorKind]:
    """Classify all tensors of one file."""
    kinds = [_kind_alone(label) for label in labels]
    parameters = [label for label, kind in zip(labels, kinds) if kind is TensorKind.PARAMETER]
    if is_named_as_state and all(label.is_keyed_by_paddle_name for label in parameters):
        return [_kind_in_state(kind) for kind in kinds]

    state_dicts = {label.container for label in parameters}
    types = {(label.container, label.dtype) for label in parameters}
    originals = {(label.attribute, label.shape) for label in parameters}
    for index, label in enumerate(labels):
        if kinds[index] is not TensorKind.UNKNOWN or label.paddle_name is None or label.container not in state_dicts:
            continue
        is_layer_bias = label.attribute == "bias" and len(label.shape) == 1
        is_copy = label.is_factor or is_layer_bias or (label.attribute, label.shape) in originals
        is_cast = label.is_narrow and (label.container, label.dtype) not in types
        if not is_copy and not is_cast:
            kinds[index] = TensorKind.BUFFER
    return kinds


def _kind_in_state(kind: TensorKind) -> TensorKind:
    """Classify a tensor in a file that holds only an optimizer's state."""
    if kind is TensorKind.MASTER_WEIGHT:
        return kind
    return TensorKind.OPTIMIZER


def _kind_alone(label: Label) -> TensorKind:
    """Classify a tensor by its own names, without looking at the others in its file."""
    key = label.key.lower()
    paddle_name = label.paddle_name or ""
    if _MASTER_WEIGHT.search(key):
        return TensorKind.MASTER_WEIGHT
    if _ACCUMULATOR.search(key) or _ACCUMULATOR.search(paddle_name):
        return TensorKind.OPTIMIZER
    if label.words & _STATISTIC_WORDS or _BATCH_NORM.search(paddle_name) or _BATCH_NORM.search(key):
        return TensorKind.STATISTIC
    if _IN_OPTIMIZER.search(key):
        return TensorKind.OPTIMIZER
    if _GENERATED.match(paddle_name):
        return TensorKind.UNKNOWN
    return TensorKind.PARAMETER
