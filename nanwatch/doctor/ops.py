"""Runs common ops, forward and backward, on a device and on the CPU. This module runs in a worker process."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import numpy as np
import paddle
import paddle.nn.functional as F

from ..core.arrays import Array
from ..core.calls import Input, OpCall, RerunResult
from ..diagnose.verdict import is_far
from ..framework import tensors
from ..framework.tensors import Tensor
from ..replay.rerun import CannotRerun, rerun, rerun_wide
from .installation import environment, findings_for

_MATRIX = (24, 32)
_CHANNELS = 4
_IMAGES = (2, _CHANNELS, 12, 12)

# Every input and seed is drawn from this range, which is inside the domain of every op below.
_LOWEST_INPUT = 0.5
_HIGHEST_INPUT = 1.5

_NAN_BUFFERS_PER_RESULT = 4
_LARGE_NAN_BUFFER = 1 << 18  # elements


class OpTest(NamedTuple):
    """Says how to call one op, and the shapes of its inputs."""

    function: Callable[..., Any]
    shapes: Sequence[Sequence[int]]


def _labels(count: int, classes: int) -> Tensor:
    """Return fixed indices that are spread over `range(classes)`."""
    return paddle.to_tensor(np.arange(count) * 7 % classes)


def _batch_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    dtype = weight.numpy().dtype
    mean = paddle.to_tensor(np.zeros(_CHANNELS, dtype))
    variance = paddle.to_tensor(np.ones(_CHANNELS, dtype))
    return F.batch_norm(x, mean, variance, weight, bias, training=True)


# By Paddle's name for the op. They run in this order.
OP_TESTS = {
    "scale": OpTest(lambda x: x * 2.0, [_MATRIX]),
    "add": OpTest(paddle.add, [_MATRIX, _MATRIX]),
    "subtract": OpTest(paddle.subtract, [_MATRIX, _MATRIX]),
    "multiply": OpTest(paddle.multiply, [_MATRIX, _MATRIX]),
    "divide": OpTest(paddle.divide, [_MATRIX, _MATRIX]),
    "maximum": OpTest(paddle.maximum, [_MATRIX, _MATRIX]),
    "exp": OpTest(paddle.exp, [_MATRIX]),
    "log": OpTest(paddle.log, [_MATRIX]),
    "sqrt": OpTest(paddle.sqrt, [_MATRIX]),
    "rsqrt": OpTest(paddle.rsqrt, [_MATRIX]),
    "square": OpTest(paddle.square, [_MATRIX]),
    "tanh": OpTest(paddle.tanh, [_MATRIX]),
    "sin": OpTest(paddle.sin, [_MATRIX]),
    "relu": OpTest(F.relu, [_MATRIX]),
    "sigmoid": OpTest(F.sigmoid, [_MATRIX]),
    "gelu": OpTest(F.gelu, [_MATRIX]),
    "silu": OpTest(F.silu, [_MATRIX]),
    "softplus": OpTest(F.softplus, [_MATRIX]),
    "softsign": OpTest(F.softsign, [_MATRIX]),
    "leaky_relu": OpTest(F.leaky_relu, [_MATRIX]),
    "hardswish": OpTest(F.hardswish, [_MATRIX]),
    "softmax": OpTest(F.softmax, [_MATRIX]),
    "log_softmax": OpTest(F.log_softmax, [_MATRIX]),
    "sum": OpTest(functools.partial(paddle.sum, axis=1), [_MATRIX]),
    "mean": OpTest(functools.partial(paddle.mean, axis=1), [_MATRIX]),
    "max": OpTest(functools.partial(paddle.max, axis=1), [_MATRIX]),
    "cumsum": OpTest(functools.partial(paddle.cumsum, axis=1), [_MATRIX]),
    "matmul": OpTest(paddle.matmul, [_MATRIX, (32, 16)]),
    "concat": OpTest(lambda x, y: paddle.concat([x, y], 1), [_MATRIX, _MATRIX]),
    "transpose": OpTest(lambda x: x.transpose([1, 0]), [_MATRIX]),
    "gather": OpTest(lambda x: paddle.gather(x, _labels(10, 24)), [_MATRIX]),
    "embedding": OpTest(lambda table: F.embedding(_labels(40, 24), table), [_MATRIX]),
    "cross_entropy_with_softmax": OpTest(lambda x: F.cross_entropy(x, _labels(24, 32), reduction="none"), [_MATRIX]),
    "layer_norm": OpTest(lambda x, weight, bias: F.layer_norm(x, [32], weight, bias), [_MATRIX, (32,), (32,)]),
    "batch_norm": OpTest(_batch_norm, [_IMAGES, (4,), (4,)]),
    "pool2d": OpTest(lambda x: F.max_pool2d(x, 2), [_IMAGES]),
    "linear_interp": OpTest(lambda x: F.interpolate(x, size=[24], mode="linear", data_format="NCW"), [(4, 2, 6)]),
    "bilinear_interp": OpTest(lambda x: F.interpolate(x, size=[20, 20], mode="bilinear"), [_IMAGES]),
    "nearest_interp": OpTest(lambda x: F.interpolate(x, size=[24, 24], mode="nearest"), [_IMAGES]),
    "conv2d": OpTest(F.conv2d, [_IMAGES, (8, 4, 3, 3)]),
    "depthwise_conv2d": OpTest(lambda x, weight: F.conv2d(x, weight, groups=4), [_IMAGES, (4, 1, 3, 3)]),
    "conv2d_transpose": OpTest(F.conv2d_transpose, [_IMAGES, (4, 2, 3, 3)]),
}


def examine(device: str | None, done: list[str]) -> Iterator[dict[str, Any]]:
    """Yield a description of the installation, and then the result of each op that is not `done` yet.

    Each op is announced before it runs, so that a crash of the process can be blamed on it.
    """
    if device:
        device = tensors.checked_device(device)
    else:
        device = str(paddle.get_device())
    yield {"environment": environment(device), "findings": findings_for(device), "ops": list(OP_TESTS)}
    for name in OP_TESTS:
        if name not in done:
            yield {"op": name}
            yield {"op": name, "result": check_op(name, device)}


def check_op(name: str, device: str) -> str:
    """Compare one op on the device with the CPU, or on the CPU with float64. Return "ok", or what is wrong."""
    try:
        call = _make_call(name)
        if device == "cpu":
            expected = rerun_wide(call)
        else:
            expected = rerun(call, "cpu")
        actual = _run_on_dirty_memory(call, device, expected)
    except CannotRerun as error:
        return f"it raised {error}"

    if _differ(actual.outputs, expected.outputs):
        return f"the forward kernel {_describe_flaw(actual.outputs)}"
    if _differ(actual.gradients, expected.gradients):
        return f"the backward kernel {_describe_flaw(actual.gradients)}"
    return "ok"


def _make_call(name: str) -> OpCall:
    """Make a call of an op with fixed random inputs, and a seed for its backward. May raise CannotRerun."""
    function, shapes = OP_TESTS[name]
    random = np.random.RandomState(0)

    def draw(shape: Sequence[int]) -> Array:
        data = random.uniform(_LOWEST_INPUT, _HIGHEST_INPUT, shape)
        return Array(data.astype("float32"), "float32")

    call = OpCall(
        name=name,
        owner="python",
        attribute=name,
        args=tuple(Input(index) for index in range(len(shapes))),
        kwargs={},
        inputs=[draw(shape) for shape in shapes],
        needs_gradient=[True] * len(shapes),
        function=function,
    )
    output = rerun(call, "cpu").outputs[0]  # run only to learn the shape of the seed
    if output is None:
        output = Array.empty()
    return dataclasses.replace(call, seeds={0: draw(output.data.shape)})


def _run_on_dirty_memory(call: OpCall, device: str, expected: RerunResult) -> RerunResult:
    """Run an op so that its results get memory which is full of NaN. This shows a kernel that does not run at all."""

    def dirty_memory_and_run(*inputs: Tensor) -> Any:
        _fill_free_memory_with_nan(device, expected)
        return OP_TESTS[call.name].function(*inputs)

    return rerun(dataclasses.replace(call, function=dirty_memory_and_run), device)


def _fill_free_memory_with_nan(device: str, expected: RerunResult) -> None:
    """Allocate NaN tensors with the sizes of the expected results, and free them all at once."""
    result_sizes = [array.data.size for array in (*expected.outputs, *expected.gradients) if array is not None]
    sizes = result_sizes * _NAN_BUFFERS_PER_RESULT + [_LARGE_NAN_BUFFER]
    buffers = []
    for size in sizes:
        nans = Array(np.full(size, np.nan, "float32"), "float32")
        buffers.append(tensors.from_host(nans, device))
    buffers.clear()


def _differ(actual: list[Array | None], expected: list[Array | None]) -> bool:
    """Return whether a result is far from the expected one, or exists on only one side."""
    for one, other in zip(actual, expected):
        is_missing_on_one_side = (one is None) != (other is None)
        if is_missing_on_one_side or is_far(one, other):
            return True
    return False


def _describe_flaw(results: list[Array | None]) -> str:
    for array in results:
        if array is not None and np.isnan(array.data).all():
            return "does not run, and its output is stale memory"
    return "gives wrong values"
