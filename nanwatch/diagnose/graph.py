"""A traced step: ops, the values between them, and the gradients of those values."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from .. import opnames
from ..arrays import FLOAT_TYPES, HALF_TYPES, Array
from ..calls import DType, Here, Input, OpCall
from ..framework import tensors
from ..framework.ambient import Ambient
from ..framework.ops import OpSpec
from ..sites import Site
from ..trees import leaves, substitute

NAN, POSINF, NEGINF = 1, 2, 4
SMALL_BYTES = 64 << 10  # a value this small is always kept


class NotKept(Exception):
    """The trace let go of a value to save memory."""


class Value:
    """One state of one tensor. It is made by an op, or by backward, or it is a leaf: older than the trace."""

    def __init__(self, time: int, tensor: Any, bad: int) -> None:
        self.time, self.bad = time, bad
        self.defined = tensors.is_defined(tensor)
        self.shape: list[int] = list(tensor.shape) if self.defined else []
        self.dtype = tensors.name_of_dtype(tensor.dtype) if self.defined else ""
        self.device = tensors.device_of(tensor) if self.defined and tensors.has_memory(tensor) else None
        self.is_small = int(np.prod(self.shape)) * 4 <= SMALL_BYTES
        self.kept: Any = None
        self.producer: Op | None = None
        self.consumers: list[Op] = []
        self.gradients: dict[Pass, Value] = {}
        self.gradient_of: tuple[Value, Pass] | None = None
        self.hooked = False
        self.source = self  # where its non-finite values began, as far as flags alone can tell
        self.label: str | None = None  # the model argument that it was passed as
        self.original: Any = None  # a leaf's tensor in the user's program
        self.inside: Op | None = None  # the PyLayer in which a leaf first appeared
        self.opaque: str | None = None  # why a leaf cannot be taken for data

    def array(self) -> Array | None:
        if not self.defined:
            return None
        if self.kept is None:
            raise NotKept
        return tensors.to_host(self.kept)


class Pass:
    """One run of backward: the step's own, one nested in it, or a `paddle.grad`."""

    def __init__(self, seeds: dict[Value, Value]) -> None:
        self.seeds = seeds
        self.hook_ops: list[Op] = []  # what the user's gradient hooks ran


class Op:
    def __init__(self, time: int, spec: OpSpec, layer: Any, site: Site | None, ambient: Ambient) -> None:
        self.time, self.spec, self.layer, self.site, self.ambient = time, spec, layer, site, ambient
        self.name = spec.name
        self.arguments: tuple[Any, Any] = ((), {})
        self.inputs: list[Value] = []
        self.needs_gradient: list[bool] = []
        self.outputs: list[Value] = []
        self.in_model = False
        self.in_backward = False  # run by a hand-written backward or a gradient hook
        self.inner: dict[Value, Value] = {}  # for an op that runs other ops: what each output was inside it
        self.returned: dict[tuple[Value, Pass], Value] = {}  # what a PyLayer's backward gave each input

    @property
    def device(self) -> str:
        return next((value.device for value in self.outputs + self.inputs if value.device), "cpu")

    @property
    def at_site(self) -> str:
        """To follow the op's name in a sentence."""
        return f" at {self.site}" if self.site else ""

    def upstream(self, run: Pass) -> dict[int, Value]:
        """The gradients that entered this op's backward, by output."""
        return {index: value.gradients[run] for index, value in enumerate(self.outputs) if run in value.gradients}

    def has_non_finite_attribute(self) -> bool:
        constants = leaves(self.arguments, (float, np.floating, np.ndarray, str))
        return any(_is_non_finite(constant) for constant in constants)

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
            self.ambient,
        )

    def _token(self, item: Any) -> Any:
        if isinstance(item, Value):
            return Input(self.inputs.index(item))
        return DType(tensors.name_of_dtype(item)) if isinstance(item, tensors.DTYPE_CLASSES) else Here()

    def _compute_dtype(self) -> str | None:
        """Mixed precision casts inside the op, in C++; the output's type tells to what."""
        if not self.ambient.amp or not self.outputs or self.name in opnames.NORMS or self.name == "cast":
            return None
        given = {value.dtype for value in self.inputs if value.dtype in FLOAT_TYPES}
        result = self.outputs[0].dtype
        return result if result in (*HALF_TYPES, "float32") and given - {result} else None


def _is_non_finite(constant: Any) -> bool:
    if isinstance(constant, str):  # Paddle 2.6 passes some scalars as text
        return constant.lower() in ("nan", "inf", "-inf")
    return np.asarray(constant).dtype.kind in "fc" and not np.isfinite(constant).all()
