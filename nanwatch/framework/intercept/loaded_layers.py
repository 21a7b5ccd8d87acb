"""Shows each call of a `paddle.jit.load` model to the thread's observer, as one op. A replay interprets its program."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np
import paddle

from ..exported import loaded
from ..exported.interpreter import Interpreter
from ..layers import Layer
from ..observers import Observer, current, observing
from ..ops import OpSpec
from ..patches import Patches
from ..tensors import Tensor

EXPORTED = "exported"


class LoadedCall(NamedTuple):
    """The `function` of such an op. Calling it runs Paddle's Executor."""

    run_program: Any
    layer: Layer
    holder: Any  # Paddle's object for one method of the layer
    rest: tuple

    def __call__(self, *inputs: Any) -> Any:
        __tracebackhide__ = True
        with contextlib.ExitStack() as stack:
            if current.is_replay:
                stack.enter_context(_frozen(self.layer.parameters()))
            stack.enter_context(observing(Observer(on_program=current.observer.on_program)))
            return self.run_program(self.layer, inputs, self.holder, *self.rest)

    def interpret(self, *inputs: Any) -> Any:
        """Run the program op by op, and return what the Executor would. Raise CannotInterpret if that fails."""
        interpreter = Interpreter(loaded.program_in(self.holder), loaded.weights_of(self.layer), rehearses=True)
        outputs = interpreter.run([_as_tensor(each) for each in inputs])
        if len(outputs) == 1:
            return outputs[0]
        return outputs


def _as_tensor(argument: Any) -> Tensor:
    if isinstance(argument, np.ndarray):
        return paddle.to_tensor(argument)
    return argument


@contextlib.contextmanager
def _frozen(weights: Sequence[Tensor]) -> Iterator[None]:
    """Keep a block's backward from reaching the weights. A replay cannot give the Executor stand-ins for them."""
    trained = [weight for weight in weights if not weight.stop_gradient]
    try:
        for weight in trained:
            weight.stop_gradient = True
        yield
    finally:
        for weight in trained:
            weight.stop_gradient = False


def intercept_loaded_layers(patches: Patches) -> None:
    """Patch the function through which each method of a loaded layer runs its program."""
    for module in loaded.modules_of_loaded_layers():
        patches.wrap(module, "_run_dygraph", _around_run)


def _around_run(run_program: Any, layer: Layer, inputs: Sequence[Any], holder: Any, *rest: Any) -> Any:
    __tracebackhide__ = True
    call = LoadedCall(run_program, layer, holder, rest)
    handler = current.observer.on_op
    if handler is None:
        return call(*inputs)
    return handler(OpSpec("run_program", "python", EXPORTED, call), tuple(inputs), {})
