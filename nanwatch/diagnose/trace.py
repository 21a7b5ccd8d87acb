"""Records every op of a step, forward and backward. It serves a replay, `level="op"` and `compare` alike."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import sys
import weakref
from types import FrameType
from typing import Any, Callable, Iterator, Mapping

import paddle

from .. import opnames
from ..framework import intercept, tensors
from ..framework.ambient import Ambient, RandomState, current_amp, grad_enabled
from ..framework.lane import ReplayRefused, lane, plain_layer_call, routed
from ..framework.ops import OpSpec
from ..framework.tensors import Tensor
from ..sites import Site, user_site
from ..trees import leaves, named_leaves, substitute
from .graph import Op, Pass, Value
from .values import Values


class Tracer:
    """`names` maps the id of each named layer to an object with a `name`.

    A tracer that is not `live` shields the model: parameters are swapped for aliases, so that no gradient piles up
    on them and none of their hooks runs, and what ops write to older tensors can be undone.
    """

    def __init__(self, names: Mapping[int, Any], *, live: bool = False, keep_all: bool = False) -> None:
        self.names, self.live = names, live
        self._clock = itertools.count()
        self.values = Values(self._clock, live, keep_all)
        self.ops: list[Op] = []
        self.passes: list[Pass] = []
        self.layer_outputs: list[tuple[Any, list[Value]]] = []
        self.saw_hooks = self.saw_compiled = False
        self.broken: Exception | None = None
        self.call_layer: Callable[..., Any] = plain_layer_call
        self.layer: Any = None
        self.site: Site | None = None  # stands in where no user code lies between an op and `boundary`
        self.boundary: FrameType | None = None
        self._depth = 0
        self._running: list[Pass] = []
        self._pylayers: list[Op] = []
        self._due: Op | None = None  # the PyLayer whose backward runs next
        self._latest_layer: Any = None  # whose result last got its gradient; the user's hooks on it run next
        self._stand_ins: dict[int, Any] = {}
        self._hooked: list[Value] = []
        self._leaf_hooks: list[tuple[Any, int]] = []

    def handlers(self) -> dict[str, Any]:
        return {"on_op": self.on_op, "on_layer": self.on_layer, "on_backward": self.on_backward}

    def close(self) -> None:
        for tensor, hook in self._leaf_hooks:
            tensors.remove_gradient_hook(tensor, hook)
        self.values.close()
        self._leaf_hooks, self._hooked, self._stand_ins, self.ops, self.boundary = [], [], {}, [], None

    def values_of_parameter(self, parameter: Any) -> list[Value]:
        return [value for value in self.values.leaves if value.original is parameter]

    def on_layer(self, call: Callable[..., Any], layer: Any, args: tuple, kwargs: dict) -> Any:
        __tracebackhide__ = True
        named = self.names.get(id(layer))
        if named is None:
            return self.call_layer(call, layer, args, kwargs)
        if not self._depth and not self._running:
            with self._bookkeeping():
                self._label_arguments(layer, args, kwargs)
        outer, self.layer = self.layer, named
        self._depth += 1
        try:
            result = self.call_layer(call, layer, args, kwargs)
        finally:
            self.layer = outer
            self._depth -= 1
        if not self.live:
            with self._bookkeeping():
                self.layer_outputs.append((named, [self.values.of(tensor) for tensor in leaves(result, Tensor)]))
        return result

    def on_op(self, spec: OpSpec, args: tuple, kwargs: dict) -> Any:
        __tracebackhide__ = True
        if self.broken or not paddle.in_dynamic_mode():
            return spec.function(*args, **kwargs)
        if not self.live:
            if spec.owner != "Tensor" and opnames.COLLECTIVE.match(spec.attribute) and spec.owner != "python":
                raise ReplayRefused(f"{spec.name} talks to other ranks, which a replay must not do")
            args, kwargs = substitute((args, kwargs), Tensor, self._shielded)
        if spec.name == "register_hook":
            self.saw_hooks = True
            return spec.function(*args, **kwargs)
        if spec.owner == "python":
            return self._composite(spec, args, kwargs)
        with self._bookkeeping():
            op, given = self._begin(spec, args, kwargs)
        with routed(on_op=None):
            result = spec.function(*args, **kwargs)
        if not self.broken:
            with self._bookkeeping():
                self._finish(op, given, [args[index] for index in spec.writes if index < len(args)], result)
        return result

    def on_backward(self, run: Callable[[], Any], roots: list[Any], seeds: list[Any], retain_graph: bool) -> Any:
        __tracebackhide__ = True
        with self._pass(roots, seeds) as this:
            result = run()
        if self._running:
            with self._bookkeeping():
                self.values.link_accumulated_gradients(this, self._leaf_hooks)
        return result

    @contextlib.contextmanager
    def _bookkeeping(self) -> Iterator[None]:
        """A failure in here spoils the trace, never the user's step."""
        try:
            with routed(on_op=None, before_write=None):
                yield
        except Exception as error:
            self.broken = self.broken or error

    def _shielded(self, tensor: Any) -> Any:
        if tensor.stop_gradient or not tensor.persistable or not tensor.is_leaf or self.values.is_alias(tensor):
            return tensor
        if id(tensor) not in self._stand_ins:
            self._stand_ins[id(tensor)] = self.values.alias(tensor)
        return self._stand_ins[id(tensor)]

    def _label_arguments(self, layer: Any, args: tuple, kwargs: dict) -> None:
        for path, tensor in named_arguments(layer, args, kwargs):
            value = self.values.of(tensor)
            value.label = value.label or path
            self.values.keep(value, tensor)

    def _begin(self, spec: OpSpec, args: tuple, kwargs: dict) -> tuple[Op, list[Any]]:
        random = RandomState(python=False, numpy=False) if spec.random else None
        ambient = Ambient(current_amp(), grad_enabled(), random)
        op = Op(next(self._clock), spec, self.layer, user_site(self.boundary) or self.site, ambient)
        op.in_model = self._depth > 0
        # Under recompute, forward runs again inside backward, and with gradients on.
        op.in_backward = bool(self._running) and not ambient.gradients
        given = []

        def take(tensor: Any) -> Value:
            value = self.values.of(tensor, self._pylayers[-1] if self._pylayers else None, bool(self._running))
            if value not in op.inputs:
                op.inputs.append(value)
                op.needs_gradient.append(not tensor.stop_gradient and value.dtype.startswith(("f", "bf", "c")))
                value.consumers.append(op)
                given.append(tensor)
                self._hook(value, tensor)
            return value

        op.arguments = substitute((args, kwargs), Tensor, take)
        if (
            self._running and not self._pylayers
        ):  # a gradient hook has gradients on too, but works on what backward made
            op.in_backward |= any(
                value.opaque or (value.producer and value.producer.in_backward) for value in op.inputs
            )
        self.values.keep_inputs(op, given, [args[index] for index in spec.writes if index < len(args)])
        return op, given

    def _finish(self, op: Op, given: list[Any], written: list[Any], result: Any) -> None:
        results = leaves(written[0] if result is None and written else result, Tensor)
        self.values.add_outputs(op, given, written, results)
        for value, tensor in zip(op.outputs, results):
            self._hook(value, tensor)
        self.ops.append(op)
        if op.in_backward and not self._pylayers:
            op.layer = op.layer or self._latest_layer
            self._running[-1].hook_ops.append(op)

    def _composite(self, spec: OpSpec, args: tuple, kwargs: dict) -> Any:
        __tracebackhide__ = True
        if spec.attribute == intercept.PYLAYER_BACKWARD:
            return self._pylayer_backward(spec, args)
        if spec.attribute == intercept.STATIC:
            self.saw_compiled = True
            if not self.live:
                return spec.function(*args, **kwargs)
        with self._bookkeeping():
            op, given = self._begin(spec, args, kwargs)
        if self.broken:
            return spec.function(*args, **kwargs)
        is_grad = spec.attribute == intercept.GRAD
        with self._pass(args[0], args[2]) if is_grad else self._within(op) as run:
            result = spec.function(*args, **kwargs)
        with self._bookkeeping():
            if is_grad:
                inner = [
                    self.values.add_gradient(self.values.of(x), run, dx)
                    for x, dx in zip(args[1], result)
                    if dx is not None
                ]
            else:
                inner = [self.values.of(tensor, op) for tensor in leaves(result, Tensor)]
            self._finish(op, given, [], result)
            op.inner = dict(zip(op.outputs, inner))
        return result

    def _pylayer_backward(self, spec: OpSpec, args: tuple) -> Any:
        __tracebackhide__ = True
        op, self._due = self._due, None
        if op is None or not self._running:
            return spec.function(*args)
        run = self._running[-1]
        with self._bookkeeping():
            for output, gradient in zip(op.outputs, leaves(args[1:], Tensor)):
                if run in output.gradients:
                    self.values.bind(gradient, output.gradients[run])
        outer = (self.layer, self.site, self.boundary)
        self.layer, self.site, self.boundary = op.layer, op.site, sys._getframe()
        try:
            with self._within(op):
                result = spec.function(*args)
        finally:
            self.layer, self.site, self.boundary = outer
        with self._bookkeeping():
            gradients = leaves(result, (Tensor, type(None)))
            for value, gradient in zip(leaves(op.arguments, Value), gradients):
                if gradient is not None:
                    op.returned[value, run] = self.values.of(gradient, op, True)
        return result

    @contextlib.contextmanager
    def _within(self, op: Op) -> Iterator[Any]:
        self._pylayers.append(op)
        try:
            yield None
        finally:
            self._pylayers.pop()

    @contextlib.contextmanager
    def _pass(self, roots: list[Any], seeds: list[Any] | None) -> Iterator[Any]:
        run = Pass({})
        with self._bookkeeping():
            pairs = [(root, seed) for root, seed in zip(roots, seeds or ()) if seed is not None]
            run.seeds = {self.values.of(root): self.values.of(seed) for root, seed in pairs}
        self.passes.append(run)
        self._running.append(run)
        try:
            yield run
        finally:
            self._running.pop()

    def _hook(self, value: Value, tensor: Any) -> None:
        if value.hooked or not value.defined or tensor.stop_gradient:
            return
        value.hooked = True
        self._hooked.append(value)
        # The user's graph owns the hook and may outlive the trace, so the hook must not own the trace.
        hook = tensors.add_gradient_hook(
            tensor, functools.partial(_on_gradient, weakref.ref(self), len(self._hooked) - 1)
        )
        if tensor.is_leaf:
            self._leaf_hooks.append((tensor, hook))

    def _take_gradient(self, index: int, gradient: Any) -> None:
        if not self._running or index >= len(self._hooked) or self.broken:
            return
        value = self._hooked[index]
        self._latest_layer = value.producer and value.producer.layer
        if value.producer is not None and value.producer.spec.attribute == intercept.PYLAYER:
            self._due = value.producer
        with self._bookkeeping():
            if gradient is not None and tensors.is_defined(gradient) | tensors.has_memory(gradient):
                self.values.add_gradient(value, self._running[-1], gradient)


def _on_gradient(reference: weakref.ref[Tracer], index: int, gradient: Any) -> None:
    tracer = reference()
    if tracer is not None and lane.on_op is not None:
        tracer._take_gradient(index, gradient)


def named_arguments(layer: Any, args: tuple, kwargs: dict, kind: Any = Tensor) -> Iterator[tuple[str, Any]]:
    """The tensors of a layer call, each with an expression such as `batch['dense'][1]`."""
    try:
        bound = (
            inspect.signature(getattr(layer.forward, "dygraph_function", layer.forward)).bind(*args, **kwargs).arguments
        )
    except (TypeError, ValueError):
        bound = {"args": args, **kwargs}
    for name, argument in bound.items():
        yield from named_leaves(argument, kind, name)
