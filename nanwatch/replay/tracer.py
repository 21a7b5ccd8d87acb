"""Records every op of a step, forward and backward. It serves a replay, `level="op"` and `compare` alike."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import sys
import weakref
from types import FrameType, TracebackType
from typing import Any, Callable, Iterator, Mapping, Sequence

import paddle

from ..capture.inventory import LayerInfo
from ..capture.tape import OBJECT_LEVELS, Entry
from ..core.calls import GROUP
from ..core.interruptions import is_interruption
from ..core.sites import Site, stack_frames, user_call
from ..core.trees import leaves, named_leaves, substitute
from ..framework import gpu, intercept, tensors
from ..framework.collectives import Collective
from ..framework.execution_state import ExecutionState, RandomState, current_amp, grad_enabled
from ..framework.layers import Layer
from ..framework.observers import MAX_LAYER_DEPTH, Observer, ReplayRefused, current, layer_calls_unobserved, unobserved
from ..framework.ops import OpSpec, outs_in
from ..framework.tensors import Tensor
from ..messages import say
from .changes import Change
from .graph import Op, Pass, Value, kinds_of
from .partners import Partners
from .values import Keep, Values

_MAX_HEALTHY_OPS = 20_000


class _GivenUp(Exception):
    """A step that may be healthy is too long to trace, or is being captured into a CUDA graph."""


class _Bookkeeping:
    """A block whose failure spoils the trace, and never the user's step.

    It is no generator: one that a signal handler's exception cuts short would end at some later time.
    """

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> bool:
        if error is None:
            return False
        self._tracer.spoil(error)
        return not is_interruption(error)


def _plain_call(call: Callable[..., Any], layer: Layer, args: tuple, kwargs: dict) -> Any:
    __tracebackhide__ = True
    return call(layer, *args, **kwargs)


class Tracer:
    """Builds the graph of the ops that it is shown. `names` maps the id of each named layer to its LayerInfo.

    Unless it `is_live`, it shields the model: parameters are swapped for aliases, so that no gradient piles up on them
    and none of their hooks runs, and what ops write to older tensors is undone.
    """

    def __init__(self, names: Mapping[int, LayerInfo], *, is_live: bool = False, keep: Keep = Keep.NEEDED) -> None:
        self.names, self.is_live, self.keep = names, is_live, keep
        self.observer = Observer(self.on_op, self.on_layer, self.on_backward)
        self._clock = itertools.count()
        self.values = Values(self._clock, is_live, keep)
        self.ops: list[Op] = []
        self.passes: list[Pass] = []
        self.layer_outputs: list[tuple[LayerInfo, list[Value]]] = []
        self.saw_hooks = self.saw_compiled = self.is_closed = False
        self.broken: BaseException | None = None
        self.call_layer: Callable[..., Any] = _plain_call
        self.layer: LayerInfo | None = None
        self.site: Site | None = None  # stands in where no user code lies between an op and `boundary`
        self.entry: Entry | None = None  # the one that is being replayed
        self.change: Change | None = None  # what a trial does to the step
        self.boundary: FrameType | None = None
        self.partners: Partners | None = None  # the ranks that replay the step at the same time
        self._depth = 0
        self._running: list[Pass] = []
        self._pylayers: list[Op] = []
        self._due: Op | None = None  # the PyLayer whose backward runs next
        self._latest_layer: LayerInfo | None = (
            None  # whose result last got its gradient; the user's hooks on it run next
        )
        self.stand_ins: dict[int, Tensor] = {}  # what ops are given in place of a tensor of the real step, by its id
        self._roots: list[Tensor] = []
        self._hooked: list[Value] = []
        self._leaf_hooks: list[tuple[Tensor, int]] = []

    def observer_for_backward(self) -> Observer:
        """A layer that `recompute` calls again in backward has had its scan."""
        self.call_layer = _plain_call
        return self.observer

    def call_layers_with(self, call_layer: Callable[..., Any]) -> None:
        """Have each layer call go through `call_layer`, until the trace is closed."""
        self.call_layer = call_layer

    def close(self) -> None:
        for tensor, hook in self._leaf_hooks:
            if tensor.is_leaf and not tensor.stop_gradient:  # else its node may be gone, and Paddle would crash
                tensors.remove_gradient_hook(tensor, hook)
        self.values.close()
        self.is_closed = True
        self._roots = []
        self._leaf_hooks, self._hooked, self.stand_ins, self.ops, self.boundary = [], [], {}, [], None

    def values_of_parameter(self, parameter: Tensor) -> list[Value]:
        return [value for value in self.values.leaves if value.original is parameter]

    def on_layer(self, call: Callable[..., Any], layer: Layer, args: tuple, kwargs: dict) -> Any:
        __tracebackhide__ = True
        named = self.names.get(id(layer))
        if named is None:
            return self.call_layer(call, layer, args, kwargs)
        if not self._depth and not self._running:
            with _Bookkeeping(self), unobserved():
                self._label_arguments(layer, args, kwargs)
        outer, self.layer = self.layer, named
        self._depth += 1
        try:
            if self._depth > MAX_LAYER_DEPTH:
                with layer_calls_unobserved():
                    result = self.call_layer(call, layer, args, kwargs)
            else:
                result = self.call_layer(call, layer, args, kwargs)
        finally:
            self.layer = outer
            self._depth -= 1
        if not self.is_live:
            with _Bookkeeping(self), unobserved():
                self.layer_outputs.append(
                    (named, [self.values.of(tensor) for tensor in leaves(result, Tensor, OBJECT_LEVELS)])
                )
        return result

    def on_op(self, spec: OpSpec, args: tuple, kwargs: dict) -> Any:
        __tracebackhide__ = True
        if self.keep is Keep.NON_FINITE and (len(self.ops) > _MAX_HEALTHY_OPS or gpu.is_capturing()):
            self.spoil(_GivenUp())
        if self.broken and self.partners is not None:
            raise ReplayRefused(say("unknown.own_failure"))
        if self.broken and isinstance(spec, Collective):
            return self._communicate(None, spec, args, kwargs)
        if self.broken or not paddle.in_dynamic_mode():
            return spec.function(*args, **kwargs)
        if not self.is_live:
            if spec.name in ("c_identity", "c_split") and grad_enabled() and self.partners is None:
                raise ReplayRefused(say("refused.collective"))
            args, kwargs = substitute((args, kwargs), Tensor, self._shielded)
        if spec.name == "register_hook":
            self.saw_hooks = True
            return spec.function(*args, **kwargs)
        if spec.is_composite:
            return self._composite(spec, args, kwargs)
        with _Bookkeeping(self), unobserved():
            op, given = self._begin(spec, args, kwargs)
        if isinstance(spec, Collective):
            result = self._communicate(None if self.broken else op, spec, args, kwargs)
        elif self.change is not None and not self.broken:
            with unobserved():
                if not self.change.allows(op, given):
                    raise ReplayRefused(say("refused.indices"))
                result = self.change.run(op.place, spec, args, kwargs)
        else:
            with unobserved():
                result = spec.function(*args, **kwargs)
        if not self.broken:
            with _Bookkeeping(self), unobserved():
                self._finish(op, given, spec.written(args), result, outs_in(kwargs))
        return result

    def _communicate(self, op: Op | None, spec: Collective, args: tuple, kwargs: dict) -> Any:
        """A replay enters a collective only with all of its ranks, and they tell each other what they send."""
        __tracebackhide__ = True
        if op is not None:
            with _Bookkeeping(self), unobserved():
                op.sent = [self.values.of(tensor) for tensor in spec.sent(args)]
        if not self.is_live and len(spec.ranks) != 1:
            if self.partners is None or op is None or spec.is_between_two:
                raise ReplayRefused(say("refused.collective"))
            op.bad_senders = self.partners.meet(spec.ranks, spec.attribute, kinds_of(op.sent or ()))
        with unobserved():
            result = spec.function(*args, **kwargs)
            if hasattr(result, "wait") and not spec.is_between_two:  # its result is scanned next
                result.wait()
        return result

    def on_backward(self, run: Callable[[], Any], roots: list[Tensor], seeds: list[Tensor], retain_graph: bool) -> Any:
        __tracebackhide__ = True
        with self._pass(roots, seeds) as this:
            result = run()
        if self._running:
            with _Bookkeeping(self), unobserved():
                self.values.link_accumulated_gradients(this, self._leaf_hooks)
        return result

    def spoil(self, error: BaseException) -> None:
        """Stop tracing. The step itself goes on."""
        self.broken = self.broken or error

    def _shielded(self, tensor: Tensor) -> Tensor:
        if tensor.is_dist() and self.partners is None:  # any op on it may be a collective
            raise ReplayRefused(say("refused.collective"))
        if self._was_freed(tensor):  # a kernel would crash the process on it
            raise ReplayRefused(say("refused.freed"))
        is_weight = tensor.persistable and tensor.is_leaf and not tensor.stop_gradient
        if is_weight and id(tensor) not in self.stand_ins and not self.values.is_alias(tensor):
            self.stand_ins[id(tensor)] = self.values.alias(tensor)
        return self.stand_ins.get(id(tensor), tensor)

    def _was_freed(self, tensor: Tensor) -> bool:
        """Whether the program has taken a tensor's memory away since the step, as pipelines and offloading do."""
        if tensors.is_defined(tensor) or tensor.is_dist() or id(tensor) in self.stand_ins:
            return False
        if tensor.is_dense() and not tensors.is_float(tensor):  # a recurrent layer's state for dropout starts out empty
            return False
        return self.values.of(tensor).producer is None  # some ops return placeholders, for other ops to take

    def _label_arguments(self, layer: Layer, args: tuple, kwargs: dict) -> None:
        for path, tensor in named_arguments(layer, args, kwargs):
            value = self.values.of(tensor)
            value.label = value.label or path
            self.values.keep(value, tensor)

    def _begin(self, spec: OpSpec, args: tuple, kwargs: dict) -> tuple[Op, list[Tensor]]:
        random = RandomState() if spec.random else None
        execution_state = ExecutionState(current_amp(), grad_enabled(), random)
        site, api_call = user_call(self.boundary)
        op = Op(next(self._clock), spec, self._running_layer(), site or self.site, execution_state)
        op.api_call = api_call
        if site is None and self.entry is not None and self.entry.spec is spec:
            op.api_call, op.taped_at = self.entry.api_call, self.entry.time
        if spec.attribute == "_run_custom_op":
            op.name = args[0]
        op.in_model = self._depth > 0
        # Under recompute, forward runs again inside backward, and with gradients on.
        op.in_backward = bool(self._running) and not execution_state.gradients
        given = []

        def take(tensor: Tensor) -> Value:
            value = self.values.of(tensor, self._pylayers[-1] if self._pylayers else None, bool(self._running))
            if value not in op.inputs:
                op.inputs.append(value)
                op.needs_gradient.append(not tensor.stop_gradient and value.dtype.startswith(("f", "bf", "c")))
                value.consumers.append(op)
                given.append(tensor)
                self._hook(value, tensor)
            return value

        outs = [] if spec.is_composite else outs_in(kwargs)
        if outs:  # they are no inputs, and the op runs again without them
            kwargs = {name: value for name, value in kwargs.items() if name != "out"}
            for tensor in outs:
                self.values.keep(self.values.of(tensor), tensor)
        op.arguments = substitute((args, kwargs), Tensor, take)
        if self._running and not self._pylayers:  # a hook has gradients on too, but works on what backward made
            op.in_backward |= any(map(_is_from_backward, op.inputs))
        self.values.keep_inputs(op, given, [*spec.written(args), *outs])
        return op, given

    def _running_layer(self) -> LayerInfo | None:
        """Find the innermost named layer. Where calls are too deep to be observed, the stack shows it."""
        if self._depth > MAX_LAYER_DEPTH:
            for frame in stack_frames():
                if frame.f_code.co_name == "__call__" and id(frame.f_locals.get("self")) in self.names:
                    return self.names[id(frame.f_locals["self"])]
        return self.layer

    def _finish(
        self, op: Op, given: list[Tensor], written: list[Tensor], result: Any, outs: Sequence[Tensor] = ()
    ) -> None:
        results = written if op.spec.owner == GROUP else leaves(written[:1] if result is None else result, Tensor)
        self.values.add_outputs(op, given, [*written, *outs], results)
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
            if not self.is_live:
                return spec.function(*args, **kwargs)
        with _Bookkeeping(self), unobserved():
            op, given = self._begin(spec, args, kwargs)
        if self.broken:
            return spec.function(*args, **kwargs)
        is_grad = spec.attribute == intercept.GRAD
        block = self._pass(args[0], args[2]) if is_grad else self._within(op)
        with block as run:
            result = spec.function(*args, **kwargs)
        with _Bookkeeping(self), unobserved():
            if is_grad:
                op.own_pass = run
                given_gradients = [(x, dx) for x, dx in zip(args[1], result) if dx is not None]
                inner = [self.values.add_gradient(self.values.of(x), run, dx) for x, dx in given_gradients]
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
        with _Bookkeeping(self), unobserved():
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
        with _Bookkeeping(self), unobserved():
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
    def _pass(self, roots: list[Tensor], seeds: list[Tensor] | None) -> Iterator[Any]:
        run = Pass({})
        if not self.is_live:  # a forward that runs its own backward returns no loss
            self._roots += roots
        with _Bookkeeping(self), unobserved():
            pairs = [(root, seed) for root, seed in zip(roots, seeds or ()) if seed is not None]
            run.seeds = {self.values.of(root): self.values.of(seed) for root, seed in pairs}
        self.passes.append(run)
        self._running.append(run)
        try:
            yield run
        finally:
            self._running.pop()

    def _hook(self, value: Value, tensor: Tensor) -> None:
        if value.hooked or not value.defined or tensor.stop_gradient or self.keep is Keep.NON_FINITE:
            return
        value.hooked = True
        self._hooked.append(value)
        # The user's graph owns the hook and may outlive the trace, so the hook must not own the trace.
        hook = tensors.add_gradient_hook(
            tensor, functools.partial(_on_gradient, weakref.ref(self), len(self._hooked) - 1)
        )
        if tensor.is_leaf:
            self._leaf_hooks.append((tensor, hook))

    def _take_gradient(self, index: int, gradient: Tensor | None) -> None:
        if not self._running or index >= len(self._hooked) or self.broken:
            return
        value = self._hooked[index]
        self._latest_layer = value.producer.layer if value.producer else None
        if value.producer is not None and value.producer.spec.attribute == intercept.PYLAYER:
            self._due = value.producer
        with _Bookkeeping(self), unobserved():
            if gradient is not None and tensors.is_defined(gradient) | tensors.has_memory(gradient):
                self.values.add_gradient(value, self._running[-1], gradient)


def _is_from_backward(value: Value) -> bool:
    return bool(value.opaque or (value.producer and value.producer.in_backward))


def _on_gradient(reference: weakref.ref[Tracer], index: int, gradient: Tensor | None) -> None:
    tracer = reference()
    if tracer is not None and current.observer.on_op is not None:
        tracer._take_gradient(index, gradient)


def bound_arguments(layer: Layer, args: tuple, kwargs: dict) -> dict[str, Any]:
    """The arguments of a layer call, by their names in its `forward`."""
    forward = getattr(layer.forward, "dygraph_function", layer.forward)
    try:
        return dict(inspect.signature(forward).bind(*args, **kwargs).arguments)
    except (TypeError, ValueError):
        return {"args": args, **kwargs}


def named_arguments(layer: Layer, args: tuple, kwargs: dict, kind: Any = Tensor) -> Iterator[tuple[str, Any]]:
    """The tensors of a layer call, each with an expression such as `batch['dense'][1]`."""
    for name, argument in bound_arguments(layer, args, kwargs).items():
        yield from named_leaves(argument, kind, name, OBJECT_LEVELS)
