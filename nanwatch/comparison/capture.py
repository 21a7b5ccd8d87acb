"""Runs one step under a tracer and turns it into a recording. The model is left as it was."""

from __future__ import annotations

import sys
from typing import Any, Callable, Sequence

import numpy as np
import paddle

from ..capture.inventory import Inventory
from ..core import traits
from ..core.arrays import Array
from ..core.sites import user_site
from ..core.trees import leaves, substitute
from ..doctor.installation import environment
from ..framework import distributed, execution_state, intercept, tensors
from ..framework.observers import observing, unobserved
from ..framework.tensors import Tensor
from ..replay.graph import Op, Value
from ..replay.rerun import CannotRerun, rerun
from ..replay.sandbox import sandbox
from ..replay.tracer import Tracer
from ..replay.values import Keep
from ..report.console import progress
from .recording import OpInfo, RecordedOp, Recording


def capture(
    model: Any, inputs: Sequence[Any], loss: Callable[[Any], Any] | None, limit: int | None = None
) -> Recording:
    if not isinstance(model, paddle.nn.Layer):
        raise TypeError(f"model must be a paddle.nn.Layer, not {type(model).__name__}")
    if loss is not None and not callable(loss):
        raise TypeError(f"loss must be a function of the model's output, not {type(loss).__name__}")
    if not paddle.in_dynamic_mode():
        raise RuntimeError("nanwatch compares dynamic graphs only. Call paddle.disable_static() first.")
    model = distributed.unwrap(model)
    inventory = Inventory(model)
    tracer = Tracer(inventory.layers, keep=Keep.ALL)
    tracer.site, tracer.boundary = user_site(), sys._getframe()
    with intercept.intercepting(), unobserved(), sandbox([inventory]):
        try:
            _run_step(tracer, model, substitute(tuple(inputs), Tensor, tracer.values.alias), loss)
            return _RecordingBuilder(limit).record(tracer)
        finally:
            tracer.close()


def _run_step(tracer: Tracer, model: Any, inputs: tuple, loss: Callable[[Any], Any] | None) -> None:
    with observing(tracer.observer, is_replay=True), execution_state.fresh_names(), paddle.set_grad_enabled(True):
        output = model(*inputs)
        roots = [root for root in leaves(loss(output) if loss else output, Tensor) if not root.stop_gradient]
        # The gradient of a plain sum vanishes behind softmax and normalisation; that of a random weighting does not.
        random = np.random.RandomState(0)
        seeds = [np.ones(root.shape) if loss else random.uniform(-1, 1, root.shape) for root in roots]
        weights = [
            Array(np.asarray(seed), "float64").astype(tensors.name_of_dtype(root.dtype))
            for root, seed in zip(roots, seeds)
        ]
        if roots:
            tensors.backward_from(
                roots, [tensors.from_host(w, tensors.device_of(root)) for root, w in zip(roots, weights)]
            )
    if tracer.broken:
        raise tracer.broken


def _why_not_judged(op: Op) -> str | None:
    if op.spec.is_composite:
        return "it runs Python code; the ops inside it are judged"
    if op.name in traits.UNINITIALISED:
        return "its result is uninitialised memory"
    return "it is random" if op.name in traits.RANDOM and not _is_deterministic_rnn(op) else None


def _is_deterministic_rnn(op: Op) -> bool:
    """Its only floating-point attribute is its dropout rate."""
    return op.name == "rnn" and not any(leaves(op.arguments, float))


class _RecordingBuilder:
    def __init__(self, limit: int | None) -> None:
        self._limit, self._bytes = limit, 0
        self._arrays: dict[Value, Array | None] = {}

    def _count(self, arrays: Sequence[Array | None]) -> None:
        self._bytes += sum(array.data.nbytes for array in arrays if array)
        if self._limit is not None and self._bytes > self._limit:
            raise ValueError(f"the recording would exceed {self._limit} bytes: use a smaller batch, or raise limit=")

    def _array(self, value: Value) -> Array | None:
        if value not in self._arrays:
            self._arrays[value] = value.array()
            self._count([self._arrays[value]])
        return self._arrays[value]

    def record(self, tracer: Tracer) -> Recording:
        ops = [self._op(op, tracer) for op in progress(tracer.ops, "Recording")]
        device = next((op.device for op in tracer.ops if op.device != "cpu"), "cpu")
        return Recording(device, environment(device), ops)

    def _op(self, op: Op, tracer: Tracer) -> RecordedOp:
        node = OpInfo(op.name, [value.time for value in op.inputs], [value.time for value in op.outputs])
        node.layer, node.skipped = op.layer.name if op.layer else None, _why_not_judged(op)
        if op.site:
            node.file, node.line, node.source = (op.site.file, op.site.line, op.site.source)
        if node.skipped:
            return RecordedOp(node)
        run = next((run for run in reversed(tracer.passes) if op.upstream(run)), None)
        call = op.as_call(run, self._array)
        # Only the main result is judged, and those that are used: the rest is scratch space that differs by device.
        outputs = [
            self._array(value) if index == 0 or value.consumers else None for index, value in enumerate(op.outputs)
        ]
        try:
            gradients = rerun(call, op.device).gradients if call.seeds else []
        except CannotRerun:
            gradients = []
        self._count(gradients)
        call.function = call.function if op.spec.attribute.startswith("_run_") else None
        return RecordedOp(node, call, outputs, gradients)
