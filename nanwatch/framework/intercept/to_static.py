"""Shows each call of a function that `paddle.jit.to_static` has compiled to the thread's observer, as one op."""

from __future__ import annotations

from typing import Any

from paddle import _C_ops, _legacy_C_ops
from paddle.jit.dy2static.program_translator import StaticFunction

from ..observers import Observer, current, observing
from ..ops import OpSpec
from ..patches import Patches
from . import layer_calls

STATIC = "to_static"


def intercept_static_functions(patches: Patches) -> None:
    """Patch the call of a compiled function, and the op that runs its program."""

    def around_call(call: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if not function._program_trans.enable_to_static:  # it runs as plain Python, as PaddleScience has it by default
            return call(function, *args, **kwargs)
        # Paddle's compiler reads `Layer.__call__` as bytecode, and would split its graph at a wrapper written in C.
        layer_calls.use_python_function(patches)

        def run(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if current.is_replay:  # run it as ordinary Python, so that the replay sees the ops inside
                return function._call_dygraph_function(*args, **kwargs)
            with observing(Observer(on_program=current.observer.on_program)):
                return call(function, *args, **kwargs)

        handler = current.observer.on_op
        if handler is None:
            return run(*args, **kwargs)
        return handler(OpSpec("run_program", "python", STATIC, run), args, kwargs)

    patches.wrap(StaticFunction, "__call__", around_call)
    for module in (_C_ops, _legacy_C_ops):
        if hasattr(module, "run_program"):  # `_C_ops` has it from Paddle 3.1
            patches.wrap(module, "run_program", _around_program)


def _around_program(run: Any, inputs: Any, parameters: Any, *rest: Any) -> Any:
    handler = current.observer.on_program
    if handler is not None:
        handler(parameters or ())
    return run(inputs, parameters, *rest)
