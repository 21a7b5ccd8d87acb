"""Runs one step under a tracer and turns it into a recording. The model is left as it was."""

from __future__ import annotations

import dataclasses
import sys
from typing import Any, Callable, Sequence

import numpy as np
import paddle

from ..capture.inventory import Inventory
from ..core import traits
from ..core.arrays import Array
from ..core.calls import OpCall
from ..core.sites import user_site
from ..core.trees import leaves, substitute
from ..doctor.installation import environment
from ..framework import distributed, intercept, tensors
from ..framework.layers import require_model_and_loss
from ..framework.names import fresh_names
from ..framework.observers import observing, unobserved
from ..framework.tensors import Tensor
from ..replay.graph import Op, Pass, Value
from ..replay.rerun import CannotRerun, rerun
from ..replay.sandbox import sandbox
from ..replay.tracer import Tracer
from ..replay.values import Keep
from ..report.console import progress
from .recording import OpInfo, RecordedOp, Recording

Loss = Callable[[Any], Any]


def capture(model: Any, inputs: Sequence[Any], loss: Loss | None, limit: int | None = None) -> Recording:
    """Record one forward and backward of a model. Raise ValueError if that takes more than `limit` bytes."""
    require_model_and_loss(model, loss)
    if not paddle.in_dynamic_mode():
        raise RuntimeError("nanwatch compares dynamic graphs only. Call paddle.disable_static() first.")

    model = distributed.unwrap(model)
    inventory = Inventory(model)
    tracer = Tracer(inventory.layers, keep=Keep.ALL, site=user_site())
    tracer.ignore_callers_of(sys._getframe())
    with intercept.intercepting(), unobserved(), sandbox([inventory]):
        try:
            aliases = substitute(tuple(inputs), Tensor, tracer.values.alias)
            _run_step(tracer, model, aliases, loss)
            return _RecordingBuilder(tracer, limit).build()
        finally:
            tracer.close()


def _run_step(tracer: Tracer, model: Any, inputs: tuple, loss: Loss | None) -> None:
    """Run forward and backward under the tracer. Afterwards, raise any error of the tracer."""
    with observing(tracer.observer, is_replay=True), fresh_names(), paddle.set_grad_enabled(True):
        output = model(*inputs)
        result = output
        if loss is not None:
            result = loss(output)
        roots = [tensor for tensor in leaves(result, Tensor) if not tensor.stop_gradient]
        if roots:
            tensors.backward_from(roots, _seeds_for(roots, is_loss=loss is not None))
    if tracer.broken:
        raise tracer.broken


def _seeds_for(roots: list[Tensor], is_loss: bool) -> list[Tensor]:
    """Return the gradients to start backward from: ones for a loss, and fixed random weights for other outputs.

    The gradient of a plain sum of outputs vanishes behind softmax and normalisation. That of a weighted sum does not.
    """
    random = np.random.RandomState(0)
    seeds = []
    for root in roots:
        if is_loss:
            weights = np.ones(root.shape)
        else:
            weights = np.asarray(random.uniform(-1, 1, root.shape))
        array = Array(weights, "float64").astype(tensors.name_of_dtype(root.dtype))
        seeds.append(tensors.from_host(array, tensors.device_of(root)))
    return seeds


class _RecordingBuilder:
    """Copies a trace to the host, and counts the bytes that this takes."""

    def __init__(self, tracer: Tracer, limit: int | None) -> None:
        self._tracer = tracer
        self._limit = limit
        self._bytes = 0
        self._arrays: dict[Value, Array | None] = {}  # so that each value is copied and counted once

    def build(self) -> Recording:
        ops = [self._record(op) for op in progress(self._tracer.ops, "Recording")]
        device = _device_of(self._tracer.ops)
        return Recording(device, environment(device), ops)

    def _record(self, op: Op) -> RecordedOp:
        info = _describe(op)
        if info.skipped:
            return RecordedOp(info)
        call = op.as_call(self._last_pass_through(op), self._array_of)

        # Compare only the main result, and those that are used. The rest is scratch space, which differs by device.
        outputs = []
        for index, value in enumerate(op.outputs):
            if index == 0 or value.consumers:
                outputs.append(self._array_of(value))
            else:
                outputs.append(None)

        gradients = _gradients_of(call, op.device)
        self._count(gradients)
        # Any other op is looked up by its name, as it is when a recording is read from a file.
        is_custom_op = op.spec.attribute.startswith("_run_")
        if not is_custom_op:
            call = dataclasses.replace(call, function=None)
        return RecordedOp(info, call, outputs, gradients)

    def _last_pass_through(self, op: Op) -> Pass | None:
        """Find the last backward pass in which a gradient reached the op."""
        for run in reversed(self._tracer.passes):
            if op.upstream(run):
                return run
        return None

    def _array_of(self, value: Value) -> Array | None:
        if value not in self._arrays:
            array = value.array()
            self._arrays[value] = array
            self._count([array])
        return self._arrays[value]

    def _count(self, arrays: Sequence[Array | None]) -> None:
        """Add arrays to the size of the recording. Raise ValueError if it is now over the limit."""
        self._bytes += sum(array.data.nbytes for array in arrays if array is not None)
        if self._limit is not None and self._bytes > self._limit:
            raise ValueError(f"the recording would exceed {self._limit} bytes: use a smaller batch, or increase limit=")


def _describe(op: Op) -> OpInfo:
    layer = None
    if op.layer is not None:
        layer = op.layer.name
    info = OpInfo(
        op.name,
        inputs=[value.time for value in op.inputs],
        outputs=[value.time for value in op.outputs],
        layer=layer,
        skipped=_reason_to_skip(op),
    )
    if op.site is None:
        return info
    return dataclasses.replace(info, file=op.site.file, line=op.site.line, source=op.site.source)


def _reason_to_skip(op: Op) -> str | None:
    """Return why an op cannot be compared, or None if it can."""
    if op.spec.is_composite:
        return "it runs Python code; the ops inside it are compared"
    if op.name in traits.UNINITIALISED:
        return "its result is uninitialized memory"
    if op.name in traits.RANDOM and not _is_rnn_without_dropout(op):
        return "it is random"
    return None


def _is_rnn_without_dropout(op: Op) -> bool:
    # The dropout rate is the only float argument of `rnn`.
    return op.name == "rnn" and not any(leaves(op.arguments, float))


def _gradients_of(call: OpCall, device: str) -> list[Array | None]:
    """Return the op's own part of each input's gradient. The trace has only their sum, so the op runs again."""
    if not call.seeds:
        return []
    try:
        return rerun(call, device).gradients
    except CannotRerun:
        return []


def _device_of(ops: Sequence[Op]) -> str:
    """Return the first device other than the CPU that an op ran on, or "cpu" if there is none."""
    for op in ops:
        if op.device != "cpu":
            return op.device
    return "cpu"
