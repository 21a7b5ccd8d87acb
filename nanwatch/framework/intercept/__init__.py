"""Routes layer calls, ops and backward calls to the thread's observer for as long as anyone needs them."""

from __future__ import annotations

import contextlib
import functools
import threading
from types import MethodType
from typing import Any, Callable, Iterator

from paddle import _C_ops, _legacy_C_ops
from paddle.base import core

from ... import native
from ...errors import NonFiniteError
from ...messages import say
from .. import execution_state, gpu
from ..collectives import intercept_collectives
from ..layers import Layer
from ..observers import Observer, ReplayRefused, current, observing, return_to
from ..ops import OpSpec, intercept_ops, observed
from ..patches import Patches
from ..tensors import Tensor, gradient_of

# Entry points that run Python code, or a whole graph, and count as one op to whoever records them.
PYLAYER, PYLAYER_BACKWARD, GRAD, STATIC = "apply", "backward", "grad", "to_static"
SET_DATA = "set_data_"  # the op that stands for `tensor.data = value`


class _LayerCall:
    """Stands for `Layer.__call__`. A call that nobody observes gets Paddle's own method, and so no extra frame."""

    def __init__(self, call: Callable[..., Any], in_python: Callable[..., Any]) -> None:
        self.original = call
        self.in_python = in_python

    def __get__(self, layer: Layer | None, owner: type | None = None) -> Callable[..., Any]:
        if layer is None:
            return self.in_python
        if current.observer.on_layer is None:
            return MethodType(self.original, layer)
        return MethodType(self.in_python, layer)


def _layers(patches: Patches) -> None:
    call = Layer.__call__

    @functools.wraps(call)
    def __call__(self: Layer, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        observer = current.observer
        if observer.on_layer is None:
            return call(self, *args, **kwargs)
        try:
            return observer.on_layer(call, self, args, kwargs)
        except NonFiniteError as stop:  # the frames below here are nanwatch's own, and would only hide the user's
            raise stop.with_traceback(None) from None
        except BaseException:
            return_to(observer)
            raise

    patches.set(Layer, "__call__", native.layer_call_twin(_LayerCall(call, __call__)))


def _around_backward(run: Callable[..., Any], roots: Any, seeds: Any, retain_graph: Any, *rest: Any) -> Any:
    __tracebackhide__ = True
    handler, call = current.observer.on_backward, functools.partial(run, roots, seeds, retain_graph, *rest)
    if handler is None:
        return call()
    return handler(call, _as_list(roots), _as_list(seeds), bool(retain_graph))


def _as_list(tensors: Any) -> list[Tensor]:
    if tensors is None:
        return []
    return list(tensors) if isinstance(tensors, (list, tuple)) else [tensors]


def _backward(patches: Patches) -> None:
    patches.wrap(core.eager, "run_backward", _around_backward)


def _grad(patches: Patches) -> None:
    patches.set(core.eager, "run_partial_grad", observed(OpSpec("grad", "python", GRAD, core.eager.run_partial_grad)))


def _gradient_setter(patches: Patches) -> None:
    """`weight.grad = value` copies in C++. An observer is shown the same copy as an op."""
    descriptor, copy = vars(Tensor)["grad"], Tensor.copy_

    def assign(tensor: Tensor, value: Any) -> None:
        if current.observer.on_op is not None and isinstance(value, Tensor) and value.is_dense():
            gradient = gradient_of(tensor)
            if gradient is None or (gradient.shape, gradient.dtype) != (value.shape, value.dtype):
                descriptor.__set__(tensor, value)
                gradient = gradient_of(tensor)
            if gradient is not None and gradient.is_dense():
                copy(gradient, value, True)
        descriptor.__set__(tensor, value)

    patches.set(Tensor, "grad", property(descriptor.__get__, assign, doc=descriptor.__doc__))


def _data_setter(patches: Patches) -> None:
    """`tensor.data = value` gives the tensor the other's memory, in C++. An observer is shown that as an op."""
    descriptor = vars(Tensor)["data"]
    assign = observed(OpSpec("assign", "Tensor", SET_DATA, descriptor.__set__, writes=(0,)))
    patches.set(Tensor, "data", property(descriptor.__get__, assign, doc=descriptor.__doc__))


def _applied_functions(patches: Patches) -> None:
    """`tensor.apply_(function)` calls the function from C++, and then does what the setter of `data` does."""
    if not hasattr(Tensor, "_apply_"):
        return
    apply_in_place = Tensor._apply_
    apply = Tensor._apply

    def take_over(tensor: Tensor, value: Tensor) -> Tensor:
        return apply_in_place(tensor, lambda _: value)

    def hand_on(value: Tensor) -> Tensor:
        return apply(value, lambda same: same)

    assign = observed(OpSpec("assign", "Tensor", SET_DATA, take_over, writes=(0,)))
    alias = observed(OpSpec("assign", "Tensor", "_apply", hand_on))
    patches.set(Tensor, "_apply_", lambda tensor, function: assign(tensor, function(tensor)))
    patches.set(Tensor, "_apply", lambda tensor, function: alias(function(tensor)))


def _pylayers(patches: Patches) -> None:
    from paddle.autograd.py_layer import PyLayer, PyLayerBackward

    bind = vars(core.eager.PyLayer)["apply"].__get__

    def apply(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        function, handler = bind(None, cls), current.observer.on_op
        if handler is None:
            return function(*args, **kwargs)
        return handler(OpSpec(cls.__name__, "python", PYLAYER, function), args, kwargs)

    patches.set(PyLayer, "apply", classmethod(apply))
    backward = OpSpec("PyLayer", "python", PYLAYER_BACKWARD, PyLayerBackward.backward)
    patches.set(PyLayerBackward, "backward", observed(backward))


def _static_functions(patches: Patches) -> None:
    from paddle.jit.dy2static.program_translator import StaticFunction

    def around(call: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if not function._program_trans.enable_to_static:  # it runs as plain Python, as PaddleScience has it by default
            return call(function, *args, **kwargs)
        in_python = getattr(vars(Layer)["__call__"], "in_python", None)
        # Paddle's compiler reads `Layer.__call__` as bytecode, and would split its graph at C.
        if in_python is not None:
            patches.set(Layer, "__call__", in_python)

        def run(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if current.is_replay:  # as ordinary Python, so that the replay sees the ops inside
                return function._call_dygraph_function(*args, **kwargs)
            with observing(Observer(on_program=current.observer.on_program)):
                return call(function, *args, **kwargs)

        handler = current.observer.on_op
        if handler is None:
            return run(*args, **kwargs)
        return handler(OpSpec("run_program", "python", STATIC, run), args, kwargs)

    def around_program(run: Any, inputs: Any, parameters: Any, *rest: Any) -> Any:
        handler = current.observer.on_program
        if handler is not None:
            handler(parameters or ())
        return run(inputs, parameters, *rest)

    patches.wrap(StaticFunction, "__call__", around)
    for owner in (_C_ops, _legacy_C_ops):
        if hasattr(owner, "run_program"):
            patches.wrap(owner, "run_program", around_program)


def refuse_in_replay(reason: str) -> None:
    """`reason` is the id of a sentence."""
    if current.is_replay:
        raise ReplayRefused(say(reason))


_patches = Patches()
_users = 0
_lock = threading.RLock()


def acquire() -> None:
    global _users
    with _lock:
        _users += 1
        if _users > 1:
            return
        _layers(_patches)
        _backward(_patches)
        intercept_ops(_patches)
        _grad(_patches)
        _gradient_setter(_patches)
        _data_setter(_patches)
        _applied_functions(_patches)
        _pylayers(_patches)
        _static_functions(_patches)
        gpu.announce_stream_changes(_patches)
        execution_state.announce_amp_changes(_patches)
        intercept_collectives(_patches)


def release() -> None:
    global _users
    with _lock:
        _users -= 1
        if not _users:
            gpu.announce_change()  # from here on one would go unseen
            _patches.undo()


@contextlib.contextmanager
def intercepting() -> Iterator[None]:
    acquire()
    try:
        yield
    finally:
        release()
