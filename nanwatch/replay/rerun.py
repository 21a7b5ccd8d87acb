"""Runs one op again, on any device and in any precision. Faults, bundles and `compare` all go through here."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any, Callable, Iterator, Mapping, Sequence

import numpy as np
import paddle

from ..core import traits
from ..core.arrays import FLOAT_TYPES, HALF_TYPES, Array
from ..core.calls import GROUP, DType, Here, Input, OpCall, RerunResult
from ..core.trees import leaves, substitute
from ..errors import brief
from ..framework import execution_state, tensors
from ..framework.observers import SILENT, ReplayRefused, observing
from ..framework.ops import find_op
from ..framework.tensors import Tensor
from ..messages import say

# Each of these maps a type in the call to the type that is used in its place.
_SAME_TYPES: dict[str, str] = {}
_SINGLE_TYPES = dict.fromkeys(HALF_TYPES, "float32")
_DOUBLE_TYPES = {"float16": "float64", "bfloat16": "float64", "float32": "float64", "complex64": "complex128"}


class CannotRerun(Exception):
    """The op cannot run again here. The message says why."""


def rerun(call: OpCall, device: str) -> RerunResult:
    """Run the op in its own types, and its backward too if the call has seeds.

    Where the device has no 16-bit kernel, compute in float32 and round. Otherwise every float16 overflow would look
    like a fault of the one device that can compute it.
    """
    can_auto_cast = device != "cpu" and call.execution_state is not None and call.execution_state.amp
    if call.compute_dtype and not can_auto_cast:
        return _emulate_half(call, device, call.compute_dtype)
    try:
        return _run(call, call.inputs, device, _SAME_TYPES)
    except CannotRerun:
        half_dtype = _half_dtype_of(call)
        if half_dtype is None:
            raise
        if call.compute_dtype:
            half_dtype = call.compute_dtype
        return _emulate_half(call, device, half_dtype)


def rerun_as_reference(call: OpCall) -> RerunResult:
    """Run the op on the CPU, to judge another device by. A 16-bit op is computed in float32, and rounded once.

    The CPU's own 16-bit kernels are no reference: Paddle 2.6's cast truncates, and a sum may add up in 16 bits.
    """
    half_dtype = call.compute_dtype or _half_dtype_of(call)
    if half_dtype is not None:
        with contextlib.suppress(CannotRerun):
            return _emulate_half(call, "cpu", half_dtype)
    return rerun(call, "cpu")


def rerun_wide(call: OpCall) -> RerunResult:
    """Run the op on the CPU in float64, or in float32 for a 16-bit op that has no float64 kernel."""
    try:
        return _run(call, call.inputs, "cpu", _DOUBLE_TYPES)
    except CannotRerun:
        if not call.compute_dtype and _half_dtype_of(call) is None:
            raise
        return _run(call, call.inputs, "cpu", _SINGLE_TYPES)


def dtypes_of(call: OpCall) -> list[str]:
    """List the types that a call names in its arguments, and then those of its inputs."""
    input_dtypes = [array.dtype for array in call.inputs if array is not None]
    return _named_dtypes(call) + input_dtypes


def _named_dtypes(call: OpCall) -> list[str]:
    return [dtype.name for dtype in leaves([call.args, call.kwargs], DType)]


def _half_dtype_of(call: OpCall) -> str | None:
    """Return the first 16-bit type that a call uses, if any."""
    for dtype in dtypes_of(call):
        if dtype in HALF_TYPES:
            return dtype
    return None


def _emulate_half(call: OpCall, device: str, half_dtype: str) -> RerunResult:
    """Run a 16-bit op in float32, and round its results to the types that they would have had."""
    inputs = call.inputs
    if call.compute_dtype:  # mixed precision rounds the inputs first, and the gradients that enter backward
        call = dataclasses.replace(call, seeds={index: seed.astype(half_dtype) for index, seed in call.seeds.items()})
        inputs = [_narrowed(array, half_dtype) for array in call.inputs]
    outcome = _run(call, inputs, device, _SINGLE_TYPES)

    output_dtype = half_dtype
    named_floats = [dtype for dtype in _named_dtypes(call) if dtype in FLOAT_TYPES]
    if named_floats:  # as for `cast`
        output_dtype = named_floats[0]
    outputs = [_narrowed(array, output_dtype) for array in outcome.outputs]

    gradients: list[Array | None] = []
    for gradient, array in zip(outcome.gradients, inputs):
        if array is None:
            gradients.append(None)
        else:
            gradients.append(_narrowed(gradient, array.dtype))
    return RerunResult(outputs, gradients)


def _narrowed(array: Array | None, dtype: str) -> Array | None:
    """Cast a float32 array to `dtype`. Return any other as it is."""
    if array is not None and array.dtype == "float32":
        return array.astype(dtype)
    return array


def _run(call: OpCall, arrays: Sequence[Array | None], device: str, new_types: Mapping[str, str]) -> RerunResult:
    """Run the op on `arrays`, with each type in `new_types` replaced. Raise CannotRerun if anything fails."""
    function = _function_of(call)
    with _isolated(call, device, may_auto_cast=not new_types and device != "cpu"):
        inputs = []
        for array, needs_gradient in zip(arrays, call.needs_gradient):
            inputs.append(_upload(array, device, new_types, needs_gradient and bool(call.seeds)))
        args, kwargs = _arguments_for(call, inputs, device, new_types)
        result = function(*args, **kwargs)
        if result is None:  # some in-place ops return nothing
            result = args[0]
        outputs = leaves(result, Tensor)
        output_arrays = [_download(output) for output in outputs]
        return RerunResult(output_arrays, _backward(call, inputs, outputs, device))


def _function_of(call: OpCall) -> Callable[..., Any]:
    """Find the function that runs an op. Raise CannotRerun if there is none, or if it needs other ranks."""
    is_local = call.name == "c_embedding" or (call.name in traits.LOCAL_PARTS and not call.seeds)
    if call.owner == GROUP or (traits.COLLECTIVE.match(call.attribute) and not is_local):
        raise CannotRerun(say("refused.collective"))
    if call.function is not None:
        return call.function
    spec = find_op(call.owner, call.attribute)
    if spec is None:
        raise CannotRerun(say("unknown.no_such_op", op=call.attribute, version=paddle.__version__))
    return spec.function


@contextlib.contextmanager
def _isolated(call: OpCall, device: str, may_auto_cast: bool) -> Iterator[None]:
    """Run a block unobserved, in the call's own modes and random state. Turn any failure into CannotRerun."""
    state = call.execution_state
    amp = None
    if state is not None and may_auto_cast:
        amp = state.amp
    may_be_random = state is None or state.random
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(observing(SILENT, is_replay=True))
            if may_be_random:
                stack.enter_context(execution_state.random_state_kept())
            stack.enter_context(execution_state.on_device(device))
            stack.enter_context(execution_state.modes(amp, True))
            if state is not None and state.random:
                state.random.restore()
            yield
    except (Exception, ReplayRefused) as error:
        raise CannotRerun(brief(error)) from None


def _upload(array: Array | None, device: str, new_types: Mapping[str, str], needs_gradient: bool) -> Tensor:
    """Copy an input to the device. None stands for an undefined tensor."""
    if array is None:
        return Tensor()
    if array.dtype in new_types:
        array = array.astype(new_types[array.dtype])
    return tensors.from_host(array, device, needs_gradient)


def _download(tensor: Tensor) -> Array | None:
    if not tensors.is_defined(tensor):
        return None
    return tensors.to_host(tensor)


def _arguments_for(call: OpCall, inputs: list[Tensor], device: str, new_types: Mapping[str, str]) -> tuple[Any, dict]:
    """Return the call's args and kwargs, with a real tensor, dtype or place for each token."""
    place = tensors.place_named(device)

    def argument_for(token: Input | DType | Here) -> Any:
        if isinstance(token, Input):
            return inputs[token.index]
        if isinstance(token, DType):
            return tensors.dtype_named(new_types.get(token.name, token.name))
        return place

    args, kwargs = substitute((call.args, call.kwargs), (Input, DType, Here), argument_for)
    if args and isinstance(args[0], Tensor) and not args[0].stop_gradient and call.writes_first_argument:
        args = (args[0].clone(), *args[1:])  # Paddle refuses to write to a leaf that needs a gradient
    return args, kwargs


def _backward(call: OpCall, inputs: list[Tensor], outputs: list[Tensor], device: str) -> list[Array | None]:
    """Run the op's backward from the call's seeds, and return the gradient of each input."""
    seeds = _seeds_for(call, outputs)
    if not seeds:
        return [None] * len(inputs)
    with execution_state.modes(amp=None, gradients=True):
        roots = []
        root_gradients = []
        for index, seed in seeds.items():
            root = outputs[index]
            roots.append(root)
            root_gradients.append(tensors.from_host(seed.astype(tensors.name_of_dtype(root.dtype)), device))
        for _ in range(call.order - 1):
            roots = _derivatives(roots, root_gradients, inputs)
            root_gradients = [paddle.ones_like(root) for root in roots]
        if roots:
            tensors.backward_from(roots, root_gradients)
    return [_gradient_of(tensor) for tensor in inputs]


def _seeds_for(call: OpCall, outputs: list[Tensor]) -> dict[int, Array]:
    """Return the gradients to start backward from, by output index. Without any, backward is not run."""
    seeds = {index: seed for index, seed in call.seeds.items() if not outputs[index].stop_gradient}
    # The backward of `svd` leaves out the term of an output that has no gradient. Zeros would make that term singular.
    if not seeds or call.name == "svd":
        return seeds
    # The backward of `unstack`, `batch_norm` and others crashes the process if an output has no gradient.
    for index, output in enumerate(outputs):
        if index not in seeds and not output.stop_gradient and tensors.is_defined(output) and tensors.is_float(output):
            seeds[index] = Array(np.zeros(output.shape), "float64")
    return seeds


def _derivatives(roots: list[Tensor], root_gradients: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
    """Differentiate the roots once, and return the derivatives that can be differentiated again."""
    if not roots:
        return []
    variables = [tensor for tensor in inputs if not tensor.stop_gradient]
    derivatives = paddle.grad(roots, variables, root_gradients, create_graph=True, allow_unused=True)
    return [derivative for derivative in derivatives if derivative is not None and not derivative.stop_gradient]


def _gradient_of(tensor: Tensor) -> Array | None:
    if tensor.stop_gradient:
        return None
    gradient = tensors.gradient_of(tensor)
    if gradient is None:
        return None
    return tensors.to_host(gradient)
