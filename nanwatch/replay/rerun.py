"""Runs one op again, on any device and in any width. Faults, bundles and `compare` all go through here."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

import numpy as np
import paddle

from ..core import traits
from ..core.arrays import FLOAT_TYPES, HALF_TYPES, Array
from ..core.calls import GROUP, DType, Here, Input, OpCall, Outcome
from ..core.trees import leaves, substitute
from ..errors import brief
from ..framework import execution_state, tensors
from ..framework.observers import SILENT, ReplayRefused, observing
from ..framework.ops import find_op
from ..framework.tensors import Tensor
from ..messages import say

_WIDER = {"float16": "float64", "bfloat16": "float64", "float32": "float64", "complex64": "complex128"}
_SINGLE = dict.fromkeys(HALF_TYPES, "float32")


class CannotRerun(Exception):
    pass


def rerun(call: OpCall, device: str) -> Outcome:
    """Run the op in its own types, and its backward too if the call has seeds.

    Where the device has no 16-bit kernel, compute in float32 and round. Else every float16 overflow would look
    like the fault of the one device that can compute it.
    """
    if call.compute_dtype and not (device != "cpu" and call.execution_state and call.execution_state.amp):
        return _in_single_precision(call, device)
    try:
        return _run(call, device, {})
    except CannotRerun:
        if not any(dtype in HALF_TYPES for dtype in dtypes_of(call)):
            raise
        return _in_single_precision(call, device)


def rerun_wide(call: OpCall) -> Outcome:
    """Run the op on the CPU in float64, or in float32 for a 16-bit op that has no float64 kernel."""
    try:
        return _run(call, "cpu", _WIDER)
    except CannotRerun:
        if not (call.compute_dtype or any(dtype in HALF_TYPES for dtype in dtypes_of(call))):
            raise
        return _run(call, "cpu", _SINGLE)


def dtypes_of(call: OpCall) -> list[str]:
    named = [dtype.name for dtype in leaves([call.args, call.kwargs], DType)]
    return named + [array.dtype for array in call.inputs if array is not None]


def _in_single_precision(call: OpCall, device: str) -> Outcome:
    named = [dtype.name for dtype in leaves([call.args, call.kwargs], DType) if dtype.name in FLOAT_TYPES]
    half = call.compute_dtype or next(dtype for dtype in dtypes_of(call) if dtype in HALF_TYPES)

    def narrowed(array: Array | None, dtype: str) -> Array | None:
        return array.astype(dtype) if array is not None and array.dtype == "float32" else array

    inputs = [narrowed(array, half) for array in call.inputs] if call.compute_dtype else call.inputs
    outcome = _run(call, device, _SINGLE, inputs)
    outputs = [narrowed(array, named[0] if named else half) for array in outcome.outputs]
    gradients = [
        narrowed(gradient, source.dtype) if source else None for gradient, source in zip(outcome.gradients, inputs)
    ]
    return Outcome(outputs, gradients)


@contextlib.contextmanager
def _isolated(call: OpCall, device: str, mixed: bool) -> Iterator[None]:
    amp = call.execution_state.amp if call.execution_state and mixed else None
    kept = (
        execution_state.random_state_kept()
        if call.execution_state is None or call.execution_state.random
        else contextlib.nullcontext()
    )
    try:
        with observing(SILENT, is_replay=True), kept, execution_state.on_device(device), execution_state.modes(
            amp, True
        ):
            if call.execution_state and call.execution_state.random:
                call.execution_state.random.restore()
            yield
    except (Exception, ReplayRefused) as error:
        raise CannotRerun(brief(error)) from None


def _run(call: OpCall, device: str, retype: dict[str, str], arrays: list[Array | None] | None = None) -> Outcome:
    is_local = call.name == "c_embedding" or (call.name in traits.LOCAL_PARTS and not call.seeds)
    if call.owner == GROUP or (traits.COLLECTIVE.match(call.attribute) and not is_local):
        raise CannotRerun(say("refused.collective"))
    spec = None if call.function else find_op(call.owner, call.attribute)
    function = spec.function if spec else call.function
    if function is None:
        raise CannotRerun(say("unknown.no_such_op", op=call.attribute, version=paddle.__version__))

    def upload(array: Array | None, needs_gradient: bool) -> Any:
        if array is None:
            return Tensor()
        array = array.astype(retype[array.dtype]) if array.dtype in retype else array
        return tensors.from_host(array, device, needs_gradient and bool(call.seeds))

    def argument(token: Any) -> Any:
        if isinstance(token, Input):
            return operands[token.index]
        return tensors.dtype_named(retype.get(token.name, token.name)) if isinstance(token, DType) else place

    with _isolated(call, device, mixed=not retype and device != "cpu"):
        place = tensors.place_named(device)
        inputs = [upload(array, needs) for array, needs in zip(arrays or call.inputs, call.needs_gradient)]
        operands = list(inputs)
        args, kwargs = substitute((call.args, call.kwargs), (Input, DType, Here), argument)
        if args and isinstance(args[0], Tensor) and not args[0].stop_gradient and call.writes_first_argument:
            args = (args[0].clone(), *args[1:])  # Paddle refuses to write to a leaf that needs a gradient
        result = function(*args, **kwargs)
        outputs = leaves(args[0] if result is None else result, Tensor)
        values = [tensors.to_host(output) if tensors.is_defined(output) else None for output in outputs]
        return Outcome(values, _backward(call, inputs, outputs, device))


def _backward(call: OpCall, inputs: list[Tensor], outputs: list[Tensor], device: str) -> list[Array | None]:
    given = {index: seed for index, seed in call.seeds.items() if not outputs[index].stop_gradient}
    if not given:
        return [None] * len(inputs)
    # The backward of `unstack`, `batch_norm` and others crashes the process if a result has no gradient. That of `svd`
    # leaves out a term instead, which zeros would make singular.
    for index, output in enumerate(outputs if call.name != "svd" else ()):
        if index not in given and not output.stop_gradient and tensors.is_defined(output) and tensors.is_float(output):
            given[index] = Array(np.zeros(output.shape), "float64")
    roots = {index: outputs[index] for index in given}
    seeds = [given[index].astype(tensors.name_of_dtype(root.dtype)) for index, root in roots.items()]
    with execution_state.modes(None, True):
        results, weights = list(roots.values()), [tensors.from_host(seed, device) for seed in seeds]
        for _ in range(call.order - 1):
            results = _derivatives(results, weights, inputs)
            weights = [paddle.ones_like(result) for result in results]
        if results:
            tensors.backward_from(results, weights)
    gradients = [None if tensor.stop_gradient else tensors.gradient_of(tensor) for tensor in inputs]
    return [None if gradient is None else tensors.to_host(gradient) for gradient in gradients]


def _derivatives(results: list[Tensor], weights: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
    """Those that can be differentiated again."""
    variables = [tensor for tensor in inputs if not tensor.stop_gradient]
    found = paddle.grad(results, variables, weights, create_graph=True, allow_unused=True) if results else []
    return [each for each in found if each is not None and not each.stop_gradient]
