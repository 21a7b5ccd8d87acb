"""Runs common ops, forward and backward, on a device and on the CPU. This runs in a worker process."""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterator, Sequence

import numpy as np
import paddle
import paddle.nn.functional as F

from ..core.arrays import Array
from ..core.calls import Input, OpCall, Outcome
from ..diagnose.verdict import is_far
from ..framework import tensors
from ..replay.rerun import CannotRerun, rerun, rerun_wide
from .installation import environment, findings

_MATRIX, _IMAGES = (24, 32), (2, 4, 12, 12)


def _labels(count: int, classes: int) -> Any:
    return paddle.to_tensor(np.arange(count) * 7 % classes)


def _batch_norm(x: Any, weight: Any, bias: Any) -> Any:
    mean, variance = (paddle.to_tensor(np.full(4, value, weight.numpy().dtype)) for value in (0, 1))
    return F.batch_norm(x, mean, variance, weight, bias, training=True)


# Paddle's name for each op, how to call it, and its inputs' shapes. Inputs lie in [0.5, 1.5].
CHECKS: dict[str, tuple[Callable[..., Any], Sequence[Sequence[int]]]] = {
    "scale": (lambda x: x * 2.0, [_MATRIX]),
    **{
        name: (getattr(paddle, name), [_MATRIX, _MATRIX])
        for name in ("add", "subtract", "multiply", "divide", "maximum")
    },
    **{name: (getattr(paddle, name), [_MATRIX]) for name in ("exp", "log", "sqrt", "rsqrt", "square", "tanh", "sin")},
    **{name: (getattr(F, name), [_MATRIX]) for name in ("relu", "sigmoid", "gelu", "silu", "softplus", "softsign")},
    **{name: (getattr(F, name), [_MATRIX]) for name in ("leaky_relu", "hardswish", "softmax", "log_softmax")},
    **{
        name: (functools.partial(getattr(paddle, name), axis=1), [_MATRIX]) for name in ("sum", "mean", "max", "cumsum")
    },
    "matmul": (paddle.matmul, [_MATRIX, (32, 16)]),
    "concat": (lambda x, y: paddle.concat([x, y], 1), [_MATRIX, _MATRIX]),
    "transpose": (lambda x: x.transpose([1, 0]), [_MATRIX]),
    "gather": (lambda x: paddle.gather(x, _labels(10, 24)), [_MATRIX]),
    "embedding": (lambda table: F.embedding(_labels(40, 24), table), [_MATRIX]),
    "cross_entropy_with_softmax": (lambda x: F.cross_entropy(x, _labels(24, 32), reduction="none"), [_MATRIX]),
    "layer_norm": (lambda x, weight, bias: F.layer_norm(x, [32], weight, bias), [_MATRIX, (32,), (32,)]),
    "batch_norm": (_batch_norm, [_IMAGES, (4,), (4,)]),
    "pool2d": (lambda x: F.max_pool2d(x, 2), [_IMAGES]),
    "linear_interp": (lambda x: F.interpolate(x, size=[24], mode="linear", data_format="NCW"), [(4, 2, 6)]),
    "bilinear_interp": (lambda x: F.interpolate(x, size=[20, 20], mode="bilinear"), [_IMAGES]),
    "nearest_interp": (lambda x: F.interpolate(x, size=[24, 24], mode="nearest"), [_IMAGES]),
    "conv2d": (F.conv2d, [_IMAGES, (8, 4, 3, 3)]),
    "depthwise_conv2d": (lambda x, weight: F.conv2d(x, weight, groups=4), [_IMAGES, (4, 1, 3, 3)]),
    "conv2d_transpose": (F.conv2d_transpose, [_IMAGES, (4, 2, 3, 3)]),
}


def _poison(device: str, expected: Outcome) -> None:
    """Leave NaN in the memory that the results are about to get, so that a kernel that does not run is caught."""
    sizes = [array.data.size for array in (*expected.outputs, *expected.gradients) if array] * 4 + [1 << 18]
    held = [tensors.from_host(Array(np.full(size, np.nan, "float32"), "float32"), device) for size in sizes]
    held.clear()


def check_op(name: str, device: str) -> str:
    function, shapes = CHECKS[name]
    random = np.random.RandomState(0)

    def draw(shape: Sequence[int]) -> Array:
        return Array(random.uniform(0.5, 1.5, shape).astype("float32"), "float32")

    def poisoned(*args: Any) -> Any:
        _poison(device, expected)
        return function(*args)

    arguments = tuple(Input(index) for index in range(len(shapes)))
    call = OpCall(
        name, "python", name, arguments, {}, [draw(shape) for shape in shapes], [True] * len(shapes), function=function
    )
    try:
        call.seeds = {0: draw((rerun(call, "cpu").outputs[0] or Array.empty()).data.shape)}
        expected = rerun_wide(call) if device == "cpu" else rerun(call, "cpu")
        call.function = poisoned
        found = rerun(call, device)
    except CannotRerun as error:
        return f"it raised {error}"
    for which, ours, theirs in (
        ("forward", found.outputs, expected.outputs),
        ("backward", found.gradients, expected.gradients),
    ):
        if any(is_far(one, other) or (one is None) != (other is None) for one, other in zip(ours, theirs)):
            untouched = any(array and np.isnan(array.data).all() for array in ours)
            flaw = "does not run, and its output is stale memory" if untouched else "gives wrong values"
            return f"the {which} kernel {flaw}"
    return "ok"


def examine(device: str | None, done: list[str]) -> Iterator[dict[str, Any]]:
    """Each op is announced before it runs, so that a crash can be laid at its door."""
    device = tensors.checked_device(device) if device else paddle.get_device()
    yield {"environment": environment(device), "findings": findings(device), "ops": list(CHECKS)}
    for name in CHECKS:
        if name not in done:
            yield {"op": name}
            yield {"op": name, "result": check_op(name, device)}
