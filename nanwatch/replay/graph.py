"""Describes a traced step: its ops, the values between them, and the gradients of those values.

The tracer builds this graph through the methods here. A diagnosis then reads it.
"""

from __future__ import annotations

import functools
import math
import weakref
from typing import Any, Callable, Hashable, Iterable

import numpy as np

from ..capture.inventory import LayerInfo
from ..core import traits
from ..core.api_calls import NO_API_CALL, ApiCall, outermost, public_name
from ..core.arrays import FLOAT_TYPES, HALF_TYPES, Array, Counts
from ..core.calls import DType, Here, Input, OpCall
from ..core.sites import Site, Stack
from ..core.trees import leaves, substitute
from ..framework import tensors
from ..framework.execution_state import ExecutionState
from ..framework.exported.program import Position
from ..framework.ops import OpSpec
from ..framework.tensors import Tensor
from ..messages import say
from ..report.wording import short_site

# The kinds of non-finite number. They are bits, so one integer holds a set of them.
NAN = 1
POSINF = 2
NEGINF = 4

_SMALL_ELEMENTS = 16_384  # a value with no more elements than this (64 KiB of float32) is always kept
_HALF_TOLERANCE = 0.05
_FULL_TOLERANCE = 2e-3

_VIEW_WRITE = OpSpec("view_write", "python", "view_write", None)


class NotKept(Exception):
    """The trace dropped the contents of a value to save memory."""


def kinds_in(counts: Counts | None) -> int:
    """Return which of NAN, POSINF and NEGINF a scanned tensor holds."""
    if counts is None:
        return 0
    kinds = 0
    for kind, count in zip((NAN, POSINF, NEGINF), counts):
        if count:
            kinds |= kind
    return kinds


def kinds_of(values: Iterable[Value]) -> int:
    """Return which of NAN, POSINF and NEGINF occur in any of the values."""
    kinds = 0
    for value in values:
        kinds |= value.bad
    return kinds


def tolerance_of(dtype: str) -> float:
    """Return how much two runs of the same kernels may differ, as a fraction of the largest value."""
    if dtype in HALF_TYPES:
        return _HALF_TOLERANCE
    return _FULL_TOLERANCE


class Value:
    """Describes one state of one tensor. An in-place op gives the same tensor a new Value.

    A value is the result of an op, or a gradient, or a leaf. A leaf is a value that no op of the trace made.
    """

    def __init__(self, time: int, tensor: Tensor, bad: int, peak: float) -> None:
        self.time = time  # the values and ops of a trace are numbered in one sequence
        self.bad = bad  # which of NAN, POSINF and NEGINF it holds
        self.peak = peak  # its largest finite magnitude

        self.defined = tensors.is_defined(tensor)  # false for the placeholders that some ops return
        self.shape: list[int] = []
        self.dtype = ""
        if self.defined:
            self.shape = list(tensor.shape)
            self.dtype = tensors.name_of_dtype(tensor.dtype)
        self.device: str | None = None
        if tensors.has_memory(tensor):
            self.device = tensors.device_of(tensor)
        self.is_small = math.prod(self.shape) <= _SMALL_ELEMENTS
        self.is_distributed = tensor.is_dist()
        self.kept: Tensor | None = None  # its contents, if the trace keeps them

        self.producer: Op | None = None
        self.consumers: list[Op] = []
        self.source = self  # where its non-finite numbers began, as far as the scans alone can tell
        self.label: str | None = None  # the model argument that it was passed as
        self.is_inner_argument = False  # the label is from a sublayer, as when the program calls `model.forward`
        self.written_to: weakref.ref[Tensor] | None = None  # for the result of an in-place op: the tensor written

        self.hooked = False  # whether the trace has a gradient hook on it
        self.gradients: dict[Pass, Value] = {}
        self.gradient_of: tuple[Value, Pass] | None = None

        # These describe a leaf.
        self.original: Tensor | None = None  # its tensor in the user's program
        self.inside: Op | None = None  # the PyLayer in which it first appeared
        self.opaque: str | None = None  # the reason, if it cannot be treated as input data
        self.was_overwritten = False  # by the replay, so what the tape knows of `original` is about a later value

    @property
    def is_scalar(self) -> bool:
        """Whether it has exactly one element."""
        return self.defined and math.prod(self.shape) == 1

    def array(self) -> Array | None:
        """Return a host copy, or None for a placeholder. Raise NotKept if the contents were dropped."""
        if not self.defined:
            return None
        if self.kept is None:
            raise NotKept
        return tensors.to_host(self.kept)

    def agrees_with(self, peak: float, counts: Counts | None) -> bool:
        """Return whether the value matches what a scan of the real step read."""
        if self.bad != kinds_in(counts):
            return False
        return abs(self.peak - peak) <= tolerance_of(self.dtype) * peak

    def mark_as_leaf(self, original: Tensor, inside: Op | None, opaque: str | None) -> None:
        """Record that no op of the trace made this value, and what is known of it instead."""
        self.original = original
        self.inside = inside
        self.opaque = opaque

    def mark_as_overwritten(self) -> None:
        self.was_overwritten = True

    def mark_as_argument(self, path: str, is_inner: bool) -> None:
        """Record that the model was called with this value. The first name is the one that stays."""
        if not self.label:
            self.label = path
            self.is_inner_argument = is_inner

    def mark_as_written_to(self, target: Tensor) -> None:
        """Record that an in-place op left this value in `target`."""
        self.written_to = weakref.ref(target)

    def mark_as_hooked(self) -> None:
        self.hooked = True

    def add_gradient(self, run: Pass, gradient: Value) -> None:
        """Record the gradient that a backward pass gave this value."""
        self.gradients[run] = gradient
        gradient.gradient_of = (self, run)

    def keep_contents(self, contents: Tensor) -> None:
        self.kept = contents

    def drop_contents(self) -> None:
        self.kept = None

    def drop_tensors(self) -> None:
        """Stop referring to any tensor, because the trace is closed."""
        self.kept = None
        self.original = None


class Pass:
    """Describes one backward pass: the step's own, one nested in it, or a `paddle.grad`."""

    def __init__(self, seeds: dict[Value, Value]) -> None:
        self.seeds = seeds  # the gradient that the caller gave for each root
        self.hook_ops: list[Op] = []  # what the user's gradient hooks ran

    def add_hook_op(self, op: Op, hooked_layer: LayerInfo | None) -> None:
        """Record an op that a gradient hook ran. If it has no layer, it counts as part of the hooked layer."""
        if op.layer is None:
            op.layer = hooked_layer
        self.hook_ops.append(op)


class Op:
    """Describes one traced op, with its input and output values."""

    def __init__(
        self,
        time: int,
        spec: OpSpec,
        name: str,
        execution_state: ExecutionState,
        *,
        layer: LayerInfo | None = None,
        site: Site | None = None,
        stack: Stack = (),
        api_call: ApiCall = NO_API_CALL,
        taped_at: int | None = None,
        in_model: bool = False,
        in_backward: bool = False,
        position: Position | None = None,
    ) -> None:
        self.time = time
        self.spec = spec
        self.name = name
        self.execution_state = execution_state
        self.layer = layer
        self.site = site
        self.stack = stack
        self.api_call = api_call
        self.taped_at = taped_at  # the time of its tape entry, if it ran outside any layer call
        self.in_model = in_model
        self.in_backward = in_backward  # whether a hand-written backward or a gradient hook ran it
        self.position = position  # in an exported program

        self.arguments: tuple[Any, Any] = ((), {})  # args and kwargs, with a Value in place of each tensor
        self.inputs: list[Value] = []
        self.needs_gradient: list[bool] = []  # for each input
        self.outputs: list[Value] = []
        self.doubt: str | None = None  # why the replay that ran it is not believed

        # These describe an op that runs other ops.
        self.inner: dict[Value, Value] = {}  # what each output was inside it
        self.own_pass: Pass | None = None  # the pass that a `paddle.grad` ran
        self.returned: dict[tuple[Value, Pass], Value] = {}  # the gradient that a PyLayer's backward gave each input

        # These describe a collective.
        self.sent: list[Value] | None = None  # what this rank sent
        self.bad_senders: dict[int, int] | None = None  # the kinds of non-finite number from each other rank, if known

    @classmethod
    def view_write(cls, time: int, inputs: list[Value]) -> Op:
        """Make the op that stands for writes to a tensor's memory through other tensors. The program never ran it."""
        op = cls(time, _VIEW_WRITE, _VIEW_WRITE.name, ExecutionState(None, False, None))
        op.inputs = inputs
        op.needs_gradient = [False] * len(inputs)
        return op

    # Building the graph

    def add_input(self, value: Value, needs_gradient: bool) -> None:
        self.inputs.append(value)
        self.needs_gradient.append(needs_gradient)
        value.consumers.append(self)

    def record_arguments(self, arguments: tuple[Any, Any]) -> None:
        """Record the args and kwargs of the call. Each Value in them must have been added as an input."""
        self.arguments = arguments

    def add_output(self, value: Value, source: Value | None = None) -> None:
        """Add a new value that the op made. `source` is where the op's non-finite inputs began, if in one place."""
        self.outputs.append(value)
        value.producer = self
        if source is not None:
            value.source = source

    def add_unchanged_output(self, value: Value) -> None:
        """Add an input that the op returned as it was. The value keeps its earlier producer."""
        self.outputs.append(value)

    def record_inner_results(self, results: Iterable[Value], own_pass: Pass | None) -> None:
        """Record what each output was inside this op, and the backward pass that it ran, if any."""
        self.inner = dict(zip(self.outputs, results))
        self.own_pass = own_pass

    def record_returned_gradient(self, value: Value, run: Pass, gradient: Value) -> None:
        """Record the gradient that this PyLayer's backward gave one of its inputs."""
        self.returned[value, run] = gradient

    def record_sent(self, values: list[Value]) -> None:
        self.sent = values

    def record_bad_senders(self, kinds_by_rank: dict[int, int]) -> None:
        self.bad_senders = kinds_by_rank

    def mark_as_in_backward(self) -> None:
        self.in_backward = True

    def mark_as_doubtful(self, reason: str) -> None:
        """Record that the replay which ran this op did not match the real step."""
        self.doubt = reason

    # Reading the graph

    @property
    def device(self) -> str:
        """The device of its first output or input that has memory."""
        for value in self.outputs + self.inputs:
            if value.device:
                return value.device
        return "cpu"

    @functools.cached_property
    def api(self) -> str | None:
        """The public Paddle function or layer that the user's line called."""
        if self.layer is None:
            return public_name(self.api_call, None)
        return public_name(self.api_call, self.layer.ref())

    @property
    def is_called_directly(self) -> bool:
        """Whether the user's line called the op itself, and not a Paddle function that uses it."""
        return self.api is None or self.api.rstrip("_") == self.name

    @property
    def place(self) -> Hashable:
        """A key that is the same each time that the program reaches this op."""
        return self.name, self.site, outermost(self.api_call)

    @property
    def at_site(self) -> str:
        """Its name and line, for use in a sentence."""
        if self.site is None:
            return self.name
        return say("op_at", op=self.name, site=short_site(self.site))

    @property
    def computes_with_infinity(self) -> bool:
        """Whether it does arithmetic with a constant infinity, as `mask * -inf` does. It then makes its own NaNs."""
        if self.name not in traits.ARITHMETIC:
            return False
        numbers = leaves(self.arguments, (float, np.floating))
        has_infinity = any(np.isinf(number) for number in numbers)
        has_nan = any(np.isnan(number) for number in numbers)
        return has_infinity and not has_nan

    def has_non_finite_attribute(self) -> bool:
        """Return whether an argument that is not a tensor holds NaN or Inf."""
        constants = leaves(self.arguments, (float, np.floating, np.ndarray, str))
        return any(_is_non_finite(constant) for constant in constants)

    def upstream(self, run: Pass) -> dict[int, Value]:
        """Return the gradients that entered this op's backward, by output index."""
        return {index: value.gradients[run] for index, value in enumerate(self.outputs) if run in value.gradients}

    def as_call(self, run: Pass | None = None, fetch: Callable[[Value], Array | None] = Value.array) -> OpCall:
        """Return the op as data that can be run again, with host copies of its inputs and of its gradients in `run`."""
        replaced_types = (Value, *tensors.DTYPE_CLASSES, *tensors.PLACE_CLASSES)
        args, kwargs = substitute(self.arguments, replaced_types, self._token_for)
        seeds = {}
        if run is not None:
            for index, gradient in self.upstream(run).items():
                seed = fetch(gradient)
                if seed is not None:
                    seeds[index] = seed
        return OpCall(
            name=self.name,
            owner=self.spec.owner,
            attribute=self.spec.attribute,
            args=args,
            kwargs=kwargs,
            inputs=[fetch(value) for value in self.inputs],
            needs_gradient=list(self.needs_gradient),
            seeds=seeds,
            compute_dtype=self._compute_dtype(),
            function=self.spec.function,
            execution_state=self.execution_state,
        )

    def _token_for(self, argument: Any) -> Input | DType | Here:
        """Return what stands for a value, a dtype or a place in an OpCall."""
        if isinstance(argument, Value):
            return Input(self.inputs.index(argument))
        if isinstance(argument, tensors.DTYPE_CLASSES):
            return DType(tensors.name_of_dtype(argument))
        return Here()

    def _compute_dtype(self) -> str | None:
        """Return the type that mixed precision cast the inputs to, or None if it cast nothing.

        The cast happens inside the op, in C++, so only the type of the output shows it.
        """
        amp = self.execution_state.amp
        if not amp or not self.outputs:
            return None
        if self.spec.attribute == "linear" and amp.casts_products and self.outputs[0].dtype == "float32":
            return amp.dtype  # it is a product in half precision, and then a sum with a float32 bias
        if self.name in traits.NORMS or self.name == "cast":
            return None
        output_dtype = self.outputs[0].dtype
        if output_dtype not in (*HALF_TYPES, "float32"):
            return None
        for value in self.inputs:
            if value.dtype in FLOAT_TYPES and value.dtype != output_dtype:
                return output_dtype
        return None


def _is_non_finite(constant: Any) -> bool:
    if isinstance(constant, str):  # Paddle 2.6 passes some scalars as text
        return constant.lower() in ("nan", "inf", "-inf")
    is_float_or_complex = np.asarray(constant).dtype.kind in "fc"
    return is_float_or_complex and not np.isfinite(constant).all()
