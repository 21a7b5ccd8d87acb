"""A traced step: ops, the values between them, and the gradients of those values."""

from __future__ import annotations

import functools
import operator
import weakref
from math import prod
from typing import Any, Callable, Hashable, Iterable

import numpy as np

from ..capture.inventory import LayerInfo
from ..core import traits
from ..core.api_calls import NO_API_CALL, outermost, public_name
from ..core.arrays import FLOAT_TYPES, HALF_TYPES, Array, Counts
from ..core.calls import DType, Here, Input, OpCall
from ..core.sites import Site
from ..core.trees import leaves, substitute
from ..framework import tensors
from ..framework.execution_state import ExecutionState
from ..framework.ops import OpSpec
from ..framework.tensors import Tensor
from ..messages import say
from ..report.wording import short_site

NAN, POSINF, NEGINF = 1, 2, 4
SMALL_BYTES = 64 << 10  # a value this small is always kept


class NotKept(Exception):
    """The trace let go of a value to save memory."""


def kinds_in(counts: Counts | None) -> int:
    """Which of NAN, POSINF and NEGINF a tensor holds."""
    return sum(kind for kind, count in zip((NAN, POSINF, NEGINF), counts or ()) if count)


def kinds_of(values: Iterable[Value]) -> int:
    return functools.reduce(operator.or_, (value.bad for value in values), 0)


def tolerance_of(dtype: str) -> float:
    """How far, as a share of the largest value, two runs of the same kernels may part."""
    return 0.05 if dtype in HALF_TYPES else 2e-3


class Value:
    """One state of one tensor. It is made by an op, or by backward, or it is a leaf: older than the trace."""

    def __init__(self, time: int, tensor: Tensor, bad: int, peak: float) -> None:
        self.time, self.bad, self.peak = time, bad, peak
        self.defined = tensors.is_defined(tensor)
        self.shape: list[int] = list(tensor.shape) if self.defined else []
        self.dtype = tensors.name_of_dtype(tensor.dtype) if self.defined else ""
        self.device = tensors.device_of(tensor) if tensors.has_memory(tensor) else None
        self.is_small = prod(self.shape) * 4 <= SMALL_BYTES
        self.is_distributed = tensor.is_dist()
        self.kept: Tensor | None = None
        self.producer: Op | None = None
        self.consumers: list[Op] = []
        self.gradients: dict[Pass, Value] = {}
        self.gradient_of: tuple[Value, Pass] | None = None
        self.hooked = False
        self.source = self  # where its non-finite values began, as far as flags alone can tell
        self.label: str | None = None  # the model argument that it was passed as
        self.original: Tensor | None = None  # a leaf's tensor in the user's program
        self.written_to: weakref.ref[Tensor] | None = None  # of the result of an in-place op
        self.inside: Op | None = None  # the PyLayer in which a leaf first appeared
        self.opaque: str | None = None  # why a leaf cannot be taken for data

    def array(self) -> Array | None:
        if not self.defined:
            return None
        if self.kept is None:
            raise NotKept
        return tensors.to_host(self.kept)

    def agrees_with(self, peak: float, counts: Counts | None) -> bool:
        """Whether it is what a scan of the real step read."""
        return self.bad == kinds_in(counts) and abs(self.peak - peak) <= tolerance_of(self.dtype) * peak


class Pass:
    """One run of backward: the step's own, one nested in it, or a `paddle.grad`."""

    def __init__(self, seeds: dict[Value, Value]) -> None:
        self.seeds = seeds
        self.hook_ops: list[Op] = []  # what the user's gradient hooks ran


class Op:
    """One traced op, with the values that it took and gave."""

    def __init__(
        self, time: int, spec: OpSpec, layer: LayerInfo | None, site: Site | None, execution_state: ExecutionState
    ) -> None:
        self.time, self.spec, self.layer, self.site, self.execution_state = time, spec, layer, site, execution_state
        self.name = spec.name
        self.arguments: tuple[Any, Any] = ((), {})
        self.inputs: list[Value] = []
        self.needs_gradient: list[bool] = []
        self.outputs: list[Value] = []
        self.api_call = NO_API_CALL
        self.taped_at: int | None = None  # if it ran outside any layer call
        self.in_model = False
        self.in_backward = False  # run by a hand-written backward or a gradient hook
        self.doubt: str | None = None  # why the replay that ran it is not believed
        self.own_pass: Pass | None = None  # of a paddle.grad
        self.inner: dict[Value, Value] = {}  # for an op that runs other ops: what each output was inside it
        self.returned: dict[tuple[Value, Pass], Value] = {}  # what a PyLayer's backward gave each input
        self.sent: list[Value] | None = None  # of a collective: this rank's share
        self.bad_senders: dict[int, int] | None = None  # and the kinds of non-finite value from other ranks, if known

    @property
    def device(self) -> str:
        return next((value.device for value in self.outputs + self.inputs if value.device), "cpu")

    @functools.cached_property
    def api(self) -> str | None:
        """The public function or layer of Paddle's that the user's line called."""
        return public_name(self.api_call, self.layer and self.layer.ref())

    @property
    def is_called_directly(self) -> bool:
        return self.api is None or self.api.rstrip("_") == self.name

    @property
    def place(self) -> Hashable:
        """The same for each time that the program comes by here."""
        return self.name, self.site, outermost(self.api_call)

    @property
    def at_site(self) -> str:
        """Its name and line, for a sentence."""
        return say("op_at", op=self.name, site=short_site(self.site)) if self.site else self.name

    def upstream(self, run: Pass) -> dict[int, Value]:
        """The gradients that entered this op's backward, by output."""
        return {index: value.gradients[run] for index, value in enumerate(self.outputs) if run in value.gradients}

    def has_non_finite_attribute(self) -> bool:
        constants = leaves(self.arguments, (float, np.floating, np.ndarray, str))
        return any(_is_non_finite(constant) for constant in constants)

    @property
    def computes_with_infinity(self) -> bool:
        """As `mask * -inf` does. Any NaN in its result is its own work."""
        numbers = leaves(self.arguments, (float, np.floating))
        return self.name in traits.ARITHMETIC and any(map(np.isinf, numbers)) and not any(map(np.isnan, numbers))

    def as_call(self, run: Pass | None = None, fetch: Callable[[Value], Array | None] = Value.array) -> OpCall:
        """The op with host copies of its inputs, and of its gradients in `run`."""
        args, kwargs = substitute(self.arguments, (Value, *tensors.DTYPE_CLASSES, *tensors.PLACE_CLASSES), self._token)
        seeds = {index: fetch(value) for index, value in self.upstream(run).items()} if run else {}
        return OpCall(
            self.name,
            self.spec.owner,
            self.spec.attribute,
            args,
            kwargs,
            [fetch(value) for value in self.inputs],
            list(self.needs_gradient),
            {index: seed for index, seed in seeds.items() if seed is not None},
            self._compute_dtype(),
            self.spec.function,
            self.execution_state,
        )

    def _token(self, item: Any) -> Any:
        if isinstance(item, Value):
            return Input(self.inputs.index(item))
        return DType(tensors.name_of_dtype(item)) if isinstance(item, tensors.DTYPE_CLASSES) else Here()

    def _compute_dtype(self) -> str | None:
        """Mixed precision casts inside the op, in C++; the output's type tells to what."""
        if not self.execution_state.amp or not self.outputs or self.name in traits.NORMS or self.name == "cast":
            return None
        given = {value.dtype for value in self.inputs if value.dtype in FLOAT_TYPES}
        result = self.outputs[0].dtype
        return result if result in (*HALF_TYPES, "float32") and given - {result} else None


def _is_non_finite(constant: Any) -> bool:
    if isinstance(constant, str):  # Paddle 2.6 passes some scalars as text
        return constant.lower() in ("nan", "inf", "-inf")
    return np.asarray(constant).dtype.kind in "fc" and not np.isfinite(constant).all()
