"""Records every op of a step, forward and backward. A replay, `level="op"` and `compare` all use it."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import sys
from types import FrameType, TracebackType
from typing import Any, Callable, Iterator, Mapping, Sequence

import paddle

from ..capture.inventory import LayerInfo
from ..capture.tape import OBJECT_LEVELS, Entry, TapedTensor
from ..core import traits
from ..core.api_calls import ApiCall
from ..core.calls import GROUP
from ..core.interruptions import is_interruption
from ..core.sites import Site, Stack, is_user_frame, stack_frames, user_call, user_stack
from ..core.trees import leaves, named_leaves, substitute
from ..framework import gpu, intercept, tensors
from ..framework.collectives import Collective
from ..framework.execution_state import ExecutionState, RandomState, current_amp, grad_enabled
from ..framework.exported.interpreter import running_position
from ..framework.exported.layer import ExportedModel
from ..framework.exported.loaded import input_names_of, is_loaded
from ..framework.exported.program import CannotInterpret
from ..framework.layers import Layer
from ..framework.observers import MAX_LAYER_DEPTH, Observer, ReplayRefused, layer_calls_unobserved, unobserved
from ..framework.ops import OpSpec, outs_in
from ..framework.tensors import Tensor
from ..messages import say
from .changes import StepChange
from .gradient_hooks import GradientHooks
from .graph import Op, Pass, Value, kinds_of
from .partners import Partners
from .scalar_names import ScalarNames
from .shield import Shield
from .values import Keep, Values

_MAX_HEALTHY_OPS = 20_000  # the trace of a step that may be healthy stops after this many ops
_COLLECTIVE_IN_BACKWARD = ("c_identity", "c_split")  # ops that communicate only in their backward
_DIFFERENTIABLE_DTYPES = ("f", "bf", "c")  # how the names of the float, bfloat and complex types begin


class _GivenUp(Exception):
    """A step that may be healthy is too long to trace, or is being captured into a CUDA graph."""


class _Bookkeeping:
    """Wraps a block of the tracer's own work. An error in the block stops the trace, and never the user's step.

    This is not a generator, because one that a signal handler's exception interrupts would end at some later time.
    """

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> bool:
        if error is None:
            return False
        self._tracer.give_up(error)
        return not is_interruption(error)


def _plain_call(call: Callable[..., Any], layer: Layer, args: tuple, kwargs: dict) -> Any:
    __tracebackhide__ = True
    return call(layer, *args, **kwargs)


class Tracer:
    """Builds the graph of the ops that its `observer` is shown.

    Args:
        names: Maps the id of each named layer to its LayerInfo.
        is_live: Whether this is the user's real step. If it is not, the model is shielded: ops get stand-ins for its
            parameters, and what they write to older tensors is undone when the trace is closed.
        keep: Which values keep their contents.
        site: The line to name for an op that no user code called.
        partners: The ranks that replay the step at the same time.
        change: What a trial does to the step.
    """

    def __init__(
        self,
        names: Mapping[int, LayerInfo],
        *,
        is_live: bool = False,
        keep: Keep = Keep.NEEDED,
        site: Site | None = None,
        partners: Partners | None = None,
        change: StepChange | None = None,
    ) -> None:
        self._names = names
        self.is_live = is_live
        self.keep = keep
        self.partners = partners
        self.change = change
        self.observer = Observer(on_op=self.on_op, on_layer=self.on_layer, on_backward=self.on_backward)

        # The trace
        self._clock = itertools.count()
        self.values = Values(self._clock, is_live, keep)
        self.ops: list[Op] = []
        self.passes: list[Pass] = []
        self.layer_outputs: list[tuple[LayerInfo, list[Value]]] = []  # recorded only if the trace is not live
        self.scalar_names = ScalarNames(self.values)
        self._entry_outputs: dict[int, list[Value | None]] = {}  # of each replayed entry, by its time
        self.saw_hooks = False  # whether the step registered a gradient hook
        self.saw_compiled = False  # whether the step called a compiled function
        self.saw_exported = False  # whether it called a model that `paddle.jit.load` has made
        self.not_interpreted: str | None = None  # why a replay could not run such a model op by op
        self.broken: BaseException | None = None  # the error that stopped the trace
        self.is_closed = False

        self._shield = Shield(self.values, has_partners=partners is not None)
        self._hooks = GradientHooks(self._on_gradient)
        self._call_layer: Callable[..., Any] = _plain_call
        self._exported_layers: dict[str, LayerInfo] = {}  # the layers inside exported programs, by name
        self._roots: list[Tensor] = []  # keeps alive the tensors that backward began at

        # Where the step is now
        self._layer: LayerInfo | None = None
        self._layer_depth = 0
        self._boundary: FrameType | None = None  # the search for an op's line stops at this frame
        self._default_site = site  # the line of an op that has no user code between it and the boundary
        self._outer_stack: Stack = ()  # the frames that the real step had beyond the boundary
        self._entry: Entry | None = None  # the tape entry that is being replayed
        self._running_passes: list[Pass] = []  # innermost last
        self._running_pylayers: list[Op] = []  # innermost last
        self._next_pylayer: Op | None = None  # the PyLayer whose backward runs next
        self._hooked_layer: LayerInfo | None = None  # its result got the latest gradient, so its user hooks run next

    # What the owner of the trace asks for

    @property
    def stand_ins(self) -> Mapping[int, Tensor]:
        """What ops are given in place of a tensor of the real step, by that tensor's id."""
        return self._shield.stand_ins

    def add_stand_in(self, tensor: Tensor, stand_in: Tensor) -> None:
        """Give later ops `stand_in` wherever the program passes them `tensor`."""
        self._shield.add_stand_in(tensor, stand_in)

    def ignore_callers_of(self, frame: FrameType) -> None:
        """Look for an op's line only in the calls that this frame makes. Its callers are not part of the step."""
        self._boundary = frame

    def begin_entry(self, entry: Entry, layer: LayerInfo | None) -> None:
        """Take note that the next ops replay a tape entry, which ran inside `layer`."""
        self._entry = entry
        self._default_site = entry.site
        self._outer_stack = entry.stack
        self._layer = layer

    def finish_entry(self, entry: Entry, outputs: Sequence[Tensor]) -> None:
        """Take note of the tensors that the replay of an entry gave."""
        self._entry_outputs[entry.time] = [self.values.last_value_of(tensor) for tensor in outputs]

    def value_for(self, taped: TapedTensor) -> Value | None:
        """Find the value that stands in this trace for a tensor of the real step."""
        if self.is_live:
            return self.values.last_value_of(taped())
        outputs = self._entry_outputs.get(taped.entry.time, ())
        if taped.index < len(outputs):
            return outputs[taped.index]
        return None

    def end_entries(self) -> None:
        """Take note that forward has been replayed. Later ops do not belong to the last entry's line or layer."""
        self._default_site = None
        self._outer_stack = ()
        self._layer = None

    def call_layers_with(self, call_layer: Callable[..., Any]) -> None:
        """Send each layer call through `call_layer`, until backward begins."""
        self._call_layer = call_layer

    def observer_for_backward(self) -> Observer:
        """Return the observer for a live backward pass.

        It calls layers directly. A layer that `recompute` calls again in backward was already scanned in forward.
        """
        self._call_layer = _plain_call
        return self.observer

    def values_of_parameter(self, parameter: Tensor) -> list[Value]:
        return [value for value in self.values.leaves if value.original is parameter]

    def give_up(self, error: BaseException) -> None:
        """Stop tracing, and remember the first reason. The step itself goes on."""
        if self.broken is None:
            self.broken = error

    def close(self) -> None:
        """Remove the gradient hooks, undo what a replay wrote, and free the trace's tensors."""
        self._hooks.close()
        self.values.close()
        self._shield.close()
        self.is_closed = True
        self.ops = []
        self._roots = []
        self._boundary = None

    # Layer calls

    def on_layer(self, call: Callable[..., Any], layer: Layer, args: tuple, kwargs: dict) -> Any:
        """Run a layer call, so that the ops inside it are known to belong to the layer."""
        __tracebackhide__ = True
        info = self._names.get(id(layer))
        if info is None:
            return self._with_keys_noted(self._call_layer(call, layer, args, kwargs))
        if self._layer_depth == 0 and not self._running_passes:
            with _Bookkeeping(self), unobserved():
                self._label_arguments(layer, args, kwargs, is_inner=layer is not info.inventory.model())

        outer_layer = self._layer
        self._layer = info
        self._layer_depth += 1
        try:
            if self._layer_depth > MAX_LAYER_DEPTH:
                with layer_calls_unobserved():
                    result = self._call_layer(call, layer, args, kwargs)
            else:
                result = self._call_layer(call, layer, args, kwargs)
        finally:
            self._layer = outer_layer
            self._layer_depth -= 1

        if not self.is_live:
            with _Bookkeeping(self), unobserved():
                outputs = [self.values.of(tensor) for tensor in leaves(result, Tensor, OBJECT_LEVELS)]
                self.layer_outputs.append((info, outputs))
        return self._with_keys_noted(result)

    def _with_keys_noted(self, result: Any) -> Any:
        """Return a layer's result. If it is a dict, note its keys, since they may name the terms of the loss."""
        if isinstance(result, (dict, tuple)) and not self.broken:
            with _Bookkeeping(self), unobserved():
                self.scalar_names.note_keys(result)
        return result

    def _label_arguments(self, layer: Layer, args: tuple, kwargs: dict, is_inner: bool) -> None:
        """Name and keep the tensors that a model is called with."""
        for path, tensor in named_arguments(layer, args, kwargs):
            value = self.values.of(tensor)
            value.mark_as_argument(path, is_inner)
            self.values.keep(value, tensor)

    def _running_layer(self) -> LayerInfo | None:
        """Find the innermost named layer. Where calls are too deep to be observed, the stack shows it."""
        if self._layer_depth > MAX_LAYER_DEPTH:
            for frame in stack_frames():
                if frame.f_code.co_name != "__call__":
                    continue
                info = self._names.get(id(frame.f_locals.get("self")))
                if info is not None:
                    return info
        return self._layer

    # Ops

    def on_op(self, spec: OpSpec, args: tuple, kwargs: dict) -> Any:
        """Run an op, and add it to the trace."""
        __tracebackhide__ = True
        if self.keep is Keep.NON_FINITE and (len(self.ops) > _MAX_HEALTHY_OPS or gpu.is_capturing()):
            self.give_up(_GivenUp())
        if self.broken:
            return self._run_untraced(spec, args, kwargs)
        if not paddle.in_dynamic_mode():
            return spec.function(*args, **kwargs)
        if not self.is_live:
            if spec.name in _COLLECTIVE_IN_BACKWARD and grad_enabled() and self.partners is None:
                raise ReplayRefused(say("refused.collective"))
            args, kwargs = substitute((args, kwargs), Tensor, self._shield.argument_for)
        if spec.name == "register_hook":
            self.saw_hooks = True
            return spec.function(*args, **kwargs)
        if spec.is_composite:
            return self._run_composite(spec, args, kwargs)

        with _Bookkeeping(self), unobserved():
            op, inputs = self._begin_op(spec, args, kwargs)
        # If that block failed, the trace is now broken and `op` is not set.
        if isinstance(spec, Collective) and self.broken:
            result = self._run_collective(None, spec, args, kwargs)
        elif isinstance(spec, Collective):
            result = self._run_collective(op, spec, args, kwargs)
        elif self.change is not None and not self.broken:
            with unobserved():
                if not self.change.allows(op, inputs):
                    raise ReplayRefused(say("refused.indices"))
                result = self.change.run(op.place, spec, args, kwargs)
        else:
            with unobserved():
                result = spec.function(*args, **kwargs)
        if not self.broken:
            with _Bookkeeping(self), unobserved():
                self._finish_op(op, inputs, spec.written(args), result, outs_in(kwargs))
        return result

    def _run_untraced(self, spec: OpSpec, args: tuple, kwargs: dict) -> Any:
        """Run an op after the trace has broken, unless other ranks could be left waiting for this one."""
        __tracebackhide__ = True
        if self.partners is not None:
            raise ReplayRefused(say("unknown.own_failure"))
        if isinstance(spec, Collective):
            return self._run_collective(None, spec, args, kwargs)
        return spec.function(*args, **kwargs)

    def _run_collective(self, op: Op | None, spec: Collective, args: tuple, kwargs: dict) -> Any:
        """Run a collective. `op` is None if the trace is broken.

        A replay enters a collective only together with all of its ranks, and they tell each other what they send.
        """
        __tracebackhide__ = True
        if op is not None:
            with _Bookkeeping(self), unobserved():
                op.record_sent([self.values.of(tensor) for tensor in spec.sent(args)])
        if not self.is_live and len(spec.ranks) != 1:
            if self.partners is None or op is None or spec.is_between_two:
                raise ReplayRefused(say("refused.collective"))
            kinds_sent = 0
            if op.sent is not None:
                kinds_sent = kinds_of(op.sent)
            op.record_bad_senders(self.partners.synchronize(spec.ranks, spec.attribute, kinds_sent))
        with unobserved():
            result = spec.function(*args, **kwargs)
            if hasattr(result, "wait") and not spec.is_between_two:  # its result is scanned next
                result.wait()
        return result

    def _begin_op(self, spec: OpSpec, args: tuple, kwargs: dict) -> tuple[Op, list[Tensor]]:
        """Describe an op that is about to run. Return it, and the tensor of each of its inputs."""
        op = self._new_op(spec, args)

        outs: list[Tensor] = []
        if not spec.is_composite:
            outs = outs_in(kwargs)
        if outs:  # tensors given as `out=` are not inputs, and the op is run again without them
            kwargs = {name: argument for name, argument in kwargs.items() if name != "out"}
            for tensor in outs:
                self.values.keep(self.values.of(tensor), tensor)

        inputs = self._add_inputs(op, args, kwargs)
        # Only a replay's frames are read: Python keeps what `f_locals` gave alive until the frame ends.
        may_use_terms = op.name in traits.LOSS_ARITHMETIC and all(value.is_scalar for value in op.inputs)
        if may_use_terms and not self.is_live and self.change is None:
            self.scalar_names.note_variables(self._replayed_frames())
        # A gradient hook may run with gradients on, as `recompute` does. But it works on what backward made.
        may_be_in_hook = self._running_passes and not self._running_pylayers
        if may_be_in_hook and any(_is_from_backward(value) for value in op.inputs):
            op.mark_as_in_backward()
        self.values.keep_inputs(op, inputs, [*spec.written(args), *outs])
        return op, inputs

    def _replayed_frames(self) -> list[FrameType]:
        """List the user's frames that the replay itself has entered, innermost first."""
        frames = itertools.takewhile(lambda frame: frame is not self._boundary, stack_frames())
        return [frame for frame in frames if is_user_frame(frame)]

    def _new_op(self, spec: OpSpec, args: tuple) -> Op:
        """Make an Op that says where the step is now. It has no inputs yet."""
        random_state = None
        if spec.random:
            random_state = RandomState()
        execution_state = ExecutionState(current_amp(), grad_enabled(), random_state)

        site, api_call = user_call(self._boundary)
        taped_at = None
        if site is None:
            site = self._default_site
            if self._entry is not None and self._entry.spec is spec:
                api_call = self._entry.api_call
                taped_at = self._entry.time

        layer = self._running_layer()
        position = running_position()
        if position is not None:  # the user's line is the same for all ops of an exported program
            layer = self._exported_layer(layer, position.instruction.layer_path)
            site = position.instruction.site
            api_call = ApiCall(offset=position.instruction.index, codes=())

        name = spec.name
        if spec.attribute == "_run_custom_op":
            name = args[0]
        return Op(
            next(self._clock),
            spec,
            name,
            execution_state,
            layer=layer,
            site=site,
            stack=user_stack(self._boundary) + self._outer_stack,
            api_call=api_call,
            taped_at=taped_at,
            in_model=self._layer_depth > 0,
            # Under `recompute`, forward runs again inside backward. It does so with gradients on.
            in_backward=bool(self._running_passes) and not execution_state.gradients,
            position=position,
        )

    def _exported_layer(self, model: LayerInfo | None, path: tuple[str, ...]) -> LayerInfo | None:
        """Describe a layer inside an exported model. Only its name is left, so the model stands for the object."""
        if model is None or not path:
            return model
        name = ".".join(part for part in (model.name, *path) if part)
        if name not in self._exported_layers:
            self._exported_layers[name] = LayerInfo(name, model.ref(), model.inventory)
        return self._exported_layers[name]

    def _add_inputs(self, op: Op, args: tuple, kwargs: dict) -> list[Tensor]:
        """Give an op its arguments, and each distinct value in them as an input. Return the inputs' tensors."""
        inputs = []
        pylayer = None
        if self._running_pylayers:
            pylayer = self._running_pylayers[-1]

        def add_input(tensor: Tensor) -> Value:
            value = self.values.of(tensor, pylayer, in_backward=bool(self._running_passes))
            if value not in op.inputs:
                needs_gradient = not tensor.stop_gradient and value.dtype.startswith(_DIFFERENTIABLE_DTYPES)
                op.add_input(value, needs_gradient)
                inputs.append(tensor)
                self._watch_gradient(value, tensor)
            return value

        op.record_arguments(substitute((args, kwargs), Tensor, add_input))
        return inputs

    def _finish_op(
        self, op: Op, inputs: list[Tensor], written: list[Tensor], result: Any, outs: Sequence[Tensor] = ()
    ) -> None:
        """Give an op that has run its outputs, and add it to the trace."""
        if op.spec.owner == GROUP:  # a collective returns a task, and writes its results in place
            results = written
        elif result is None:  # some in-place ops return nothing
            results = written[:1]
        else:
            results = leaves(result, Tensor)
        self.values.add_outputs(op, inputs, [*written, *outs], results)
        for value, tensor in zip(op.outputs, results):
            self._watch_gradient(value, tensor)
        self.ops.append(op)
        if op.in_backward and not self._running_pylayers:
            self._running_passes[-1].add_hook_op(op, self._hooked_layer)

    # Ops that run other ops

    def _run_composite(self, spec: OpSpec, args: tuple, kwargs: dict) -> Any:
        """Run a PyLayer, its backward, a compiled function or `paddle.grad`. The ops inside it are traced too."""
        __tracebackhide__ = True
        if spec.attribute == intercept.PYLAYER_BACKWARD:
            return self._run_pylayer_backward(spec, args)
        if spec.attribute == intercept.STATIC:
            self.saw_compiled = True
            if not self.is_live:
                return spec.function(*args, **kwargs)
        doubt = None
        if spec.attribute == intercept.EXPORTED:
            self.saw_exported = True
            if not self.is_live:
                try:
                    return spec.function.interpret(*args)
                except CannotInterpret as error:  # it runs as one op then, so that the rest of the step can be traced
                    doubt = error.args[0]
                    self.not_interpreted = doubt
        with _Bookkeeping(self), unobserved():
            op, inputs = self._begin_op(spec, args, kwargs)
            if doubt is not None:
                op.mark_as_doubtful(doubt)
        if self.broken:
            return spec.function(*args, **kwargs)
        if spec.attribute == intercept.GRAD:
            return self._run_grad(op, inputs, args, kwargs)

        if spec.attribute == intercept.EXPORTED:
            return self._run_exported(op, inputs, args)

        with self._inside_pylayer(op):
            result = spec.function(*args, **kwargs)
        with _Bookkeeping(self), unobserved():
            inner_results = [self.values.of(tensor, op) for tensor in leaves(result, Tensor)]
            self._finish_op(op, inputs, [], result)
            op.record_inner_results(inner_results, own_pass=None)
        return result

    def _run_exported(self, op: Op, inputs: list[Tensor], args: tuple) -> Any:
        """Run an exported program with Paddle's Executor. Nothing inside it can be seen, so it is never blamed."""
        __tracebackhide__ = True
        result = op.spec.function(*args)
        with _Bookkeeping(self), unobserved():
            self._finish_op(op, inputs, [], result)
            if op.doubt is None:
                op.mark_as_doubtful(say("unknown.unseen"))
        return result

    def _run_grad(self, op: Op, inputs: list[Tensor], args: tuple, kwargs: dict) -> Any:
        """Run `paddle.grad`, which is an op and a backward pass at once."""
        __tracebackhide__ = True
        roots, variables, seeds = args[:3]
        with self._inside_pass(roots, seeds) as run:
            result = op.spec.function(*args, **kwargs)
        with _Bookkeeping(self), unobserved():
            gradients = []
            for variable, gradient in zip(variables, result):
                if gradient is not None:
                    gradients.append(self.values.add_gradient(self.values.of(variable), run, gradient))
            self._finish_op(op, inputs, [], result)
            op.record_inner_results(gradients, own_pass=run)
        return result

    def _run_pylayer_backward(self, spec: OpSpec, args: tuple) -> Any:
        """Run a hand-written backward. Its ops get the layer of the PyLayer's forward, and by default its line."""
        __tracebackhide__ = True
        op = self._next_pylayer
        self._next_pylayer = None
        if op is None or not self._running_passes:
            return spec.function(*args)
        run = self._running_passes[-1]
        with _Bookkeeping(self), unobserved():
            upstream = leaves(args[1:], Tensor)  # the first argument is the context
            for output, gradient in zip(op.outputs, upstream):
                if run in output.gradients:
                    self.values.bind(gradient, output.gradients[run])

        outer_layer = self._layer
        outer_site = self._default_site
        outer_stack = self._outer_stack
        outer_boundary = self._boundary
        try:
            self._layer = op.layer
            self._default_site = op.site
            self._outer_stack = op.stack
            self._boundary = sys._getframe()
            with self._inside_pylayer(op):
                result = spec.function(*args)
        finally:
            self._layer = outer_layer
            self._default_site = outer_site
            self._outer_stack = outer_stack
            self._boundary = outer_boundary

        with _Bookkeeping(self), unobserved():
            returned = leaves(result, (Tensor, type(None)))
            for value, gradient in zip(leaves(op.arguments, Value), returned):
                if gradient is not None:
                    op.record_returned_gradient(value, run, self.values.of(gradient, op, in_backward=True))
        return result

    @contextlib.contextmanager
    def _inside_pylayer(self, op: Op) -> Iterator[None]:
        self._running_pylayers.append(op)
        try:
            yield
        finally:
            self._running_pylayers.pop()

    # Backward passes

    def on_backward(self, run: Callable[[], Any], roots: list[Tensor], seeds: list[Tensor], retain_graph: bool) -> Any:
        """Run a backward pass, and add it to the trace."""
        __tracebackhide__ = True
        with self._inside_pass(roots, seeds) as this_pass:
            result = run()
        if self._running_passes:  # it was nested in another pass, as under `recompute`
            with _Bookkeeping(self), unobserved():
                self.values.keep_accumulated_gradients(this_pass, self._hooks.leaf_tensors())
        return result

    @contextlib.contextmanager
    def _inside_pass(self, roots: list[Tensor], seeds: list[Tensor] | None) -> Iterator[Pass]:
        """Start a new Pass. The gradients that arrive in the block belong to it."""
        if not self.is_live:  # a forward that runs its own backward returns no loss, so nothing else holds it
            self._roots += roots
        seed_values = {}
        with _Bookkeeping(self), unobserved():
            seed_values = self._values_of_seeds(roots, seeds)
        run = Pass(seed_values)
        self.passes.append(run)
        self._running_passes.append(run)
        try:
            yield run
        finally:
            self._running_passes.pop()

    def _values_of_seeds(self, roots: list[Tensor], seeds: list[Tensor] | None) -> dict[Value, Value]:
        """Map the value of each root that has a seed to the value of that seed."""
        if not seeds:
            return {}
        return {self.values.of(root): self.values.of(seed) for root, seed in zip(roots, seeds) if seed is not None}

    def _watch_gradient(self, value: Value, tensor: Tensor) -> None:
        if self.keep is not Keep.NON_FINITE:
            self._hooks.add(value, tensor)

    def _on_gradient(self, value: Value, gradient: Tensor | None) -> None:
        """Record the gradient that backward has just computed for a value."""
        if not self._running_passes or self.broken:
            return
        producer = value.producer
        if producer is None:
            self._hooked_layer = None
        else:
            self._hooked_layer = producer.layer
            if producer.spec.attribute == intercept.PYLAYER:
                self._next_pylayer = producer
        with _Bookkeeping(self), unobserved():
            if gradient is not None and tensors.is_defined(gradient):
                self.values.add_gradient(value, self._running_passes[-1], gradient)


def _is_from_backward(value: Value) -> bool:
    """Return whether backward may have made a value. A gradient that a hook is given appears as an opaque leaf."""
    if value.opaque:
        return True
    return value.producer is not None and value.producer.in_backward


def bound_arguments(layer: Layer, args: tuple, kwargs: dict) -> dict[str, Any]:
    """Return the arguments of a layer call, by their names in the layer's `forward`."""
    if is_loaded(layer):
        names = input_names_of(layer)
        if len(set(names)) == len(args):
            return dict(zip(names, args))
    forward = getattr(layer.forward, "dygraph_function", layer.forward)  # `to_static` wraps the user's function
    try:
        bound = inspect.signature(forward).bind(*args, **kwargs)
    except (TypeError, ValueError):
        return {"args": args, **kwargs}
    if isinstance(layer, ExportedModel):
        return kwargs
    return dict(bound.arguments)


def named_arguments(layer: Layer, args: tuple, kwargs: dict, kind: Any = Tensor) -> Iterator[tuple[str, Any]]:
    """Yield the tensors of a layer call, each with an expression such as `batch['dense'][1]`."""
    for name, argument in bound_arguments(layer, args, kwargs).items():
        yield from named_leaves(argument, kind, name, OBJECT_LEVELS)
