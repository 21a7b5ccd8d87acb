"""Routes layer calls, ops and backward calls to the thread's lane for as long as anyone needs them."""

from __future__ import annotations

import contextlib
import functools
import threading
from typing import Any, Callable, Iterator

import paddle
from paddle.base import core

from ..errors import NonFiniteError, brief, warn
from . import distributed, streams
from .lane import ReplayRefused, lane, unobserved
from .ops import OpSpec, intercept_ops, observed
from .patches import Patches

# Entry points that run Python code, or a whole graph, and count as one op to whoever records them.
PYLAYER, PYLAYER_BACKWARD, GRAD, STATIC = "apply", "backward", "grad", "to_static"


def _layers(patches: Patches) -> None:
    call = paddle.nn.Layer.__call__

    @functools.wraps(call)
    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        handler = lane.on_layer
        if handler is None:
            return call(self, *args, **kwargs)
        try:
            return handler(call, self, args, kwargs)
        except NonFiniteError as stop:  # the frames below here are nanwatch's own, and would only hide the user's
            raise stop.with_traceback(None) from None

    patches.set(paddle.nn.Layer, "__call__", __call__)


def _backward_call(run: Callable[[], Any], roots: Any, seeds: Any, retain_graph: Any) -> Any:
    __tracebackhide__ = True
    handler = lane.on_backward
    if handler is None:
        return run()
    return handler(run, _as_list(roots), _as_list(seeds), bool(retain_graph))


def _as_list(tensors: Any) -> list[Any]:
    return [] if tensors is None else list(tensors) if isinstance(tensors, (list, tuple)) else [tensors]


def _backward(patches: Patches) -> None:
    def around(run: Any, roots: Any, seeds: Any, retain_graph: Any, *rest: Any) -> Any:
        __tracebackhide__ = True
        return _backward_call(lambda: run(roots, seeds, retain_graph, *rest), roots, seeds, retain_graph)

    patches.wrap(core.eager, "run_backward", around)


def _public_backward(patches: Patches) -> None:
    def around(run: Any, *args: Any, **kwargs: Any) -> Any:
        roots = args[0] if args else kwargs["tensors"]
        seeds = args[1] if len(args) > 1 else kwargs.get("grad_tensor", kwargs.get("grad_tensors"))
        retain_graph = args[2] if len(args) > 2 else kwargs.get("retain_graph")
        return _backward_call(lambda: run(*args, **kwargs), roots, seeds, retain_graph)

    patches.wrap(paddle.Tensor, "backward", around)
    patches.wrap(paddle.autograd, "backward", around)


def _grad(patches: Patches) -> None:
    patches.set(core.eager, "run_partial_grad", observed(OpSpec("grad", "python", GRAD, core.eager.run_partial_grad)))


def _pylayers(patches: Patches) -> None:
    from paddle.autograd.py_layer import PyLayer, PyLayerBackward

    bind = vars(core.eager.PyLayer)["apply"].__get__

    def apply(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        function = bind(None, cls)
        if lane.on_op is None:
            return function(*args, **kwargs)
        return lane.on_op(OpSpec(cls.__name__, "python", PYLAYER, function), args, kwargs)

    patches.set(PyLayer, "apply", classmethod(apply))
    backward = OpSpec("PyLayer", "python", PYLAYER_BACKWARD, PyLayerBackward.backward)
    patches.set(PyLayerBackward, "backward", observed(backward))


def _static_functions(patches: Patches) -> None:
    from paddle.jit.dy2static.program_translator import StaticFunction

    def around(call: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True

        def run(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if lane.replaying:  # as ordinary Python, so that the replay sees the ops inside
                return function._call_dygraph_function(*args, **kwargs)
            with unobserved():
                return call(function, *args, **kwargs)

        if lane.on_op is None:
            return run(*args, **kwargs)
        return lane.on_op(OpSpec("run_program", "python", STATIC, run), args, kwargs)

    patches.wrap(StaticFunction, "__call__", around)


def refuse_in_replay(what: str) -> Callable[..., Any]:
    def around(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if lane.replaying:
            raise ReplayRefused(f"the step {what}, which a replay must not do")
        return function(*args, **kwargs)

    return around


def _collectives(patches: Patches) -> None:
    for owner, name in distributed.collective_methods():
        patches.wrap(owner, name, refuse_in_replay("talks to other ranks"))


def install(patches: Patches, seam: Callable[[Patches], None], loss: str) -> bool:
    """Private API moves between versions. Say what is lost without this piece of it, and go on."""
    try:
        seam(patches)
    except (AttributeError, ImportError, KeyError, TypeError) as error:
        warn(f"Paddle {paddle.__version__} differs from the versions it knows ({brief(error)}), so {loss}.")
        return False
    return True


_patches = Patches()
_users = 0
_lock = threading.RLock()


def acquire() -> None:
    global _users
    with _lock:
        _users += 1
        if _users > 1:
            return
        install(_patches, _layers, "layers are not watched")
        if not install(_patches, _backward, "it watches only Tensor.backward and paddle.autograd.backward"):
            _public_backward(_patches)
        install(_patches, intercept_ops, "reports name the layer and not the op")
        install(_patches, _grad, "it cannot see into paddle.grad")
        install(_patches, _pylayers, "it cannot see into a PyLayer")
        install(_patches, _static_functions, "it cannot see into to_static")
        install(_patches, streams.remember_current, "each launch looks its stream up again")
        install(_patches, _collectives, "a replay is not kept from collectives")


def release() -> None:
    global _users
    with _lock:
        _users -= 1
        if not _users:
            _patches.undo()


@contextlib.contextmanager
def intercepting() -> Iterator[None]:
    acquire()
    try:
        yield
    finally:
        release()
