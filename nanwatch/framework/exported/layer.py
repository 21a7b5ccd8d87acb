"""Makes an ordinary layer of a model file, and checks that it computes what the Executor does."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np
import paddle

from ...core.paddle_errors import plain_cause
from ...core.trees import leaves
from ...messages import say
from ..layers import Layer, parameters_of
from ..tensors import Tensor
from .files import ModelFile
from .interpreter import Interpreter
from .program import CannotInterpret

_TOLERANCE = 2e-3  # as a share of the largest value
_HALF_TOLERANCE = 0.05


class ExportedModel(Layer):
    """Runs a model file op by op. It takes the inputs by their names in the file."""

    def __init__(self, file: ModelFile) -> None:
        super().__init__()
        self.program = file.program
        for name, weight in file.weights.items():
            if weight._is_initialized():
                parameters_of(self)[name] = weight  # `add_parameter` refuses the dots in these names
        self._file = file
        self.eval()

    def forward(self, **inputs: Tensor) -> Any:
        interpreter = Interpreter(self.program, self.weights(), rehearses=False)
        outputs = interpreter.run([inputs[spec.name] for spec in self.program.inputs])
        if len(outputs) == 1:
            return outputs[0]
        return outputs

    def weights(self) -> dict[str, Tensor]:
        """Return the tensor of each parameter, by its name in the file."""
        return {**self._file.weights, **parameters_of(self)}


def checked_outputs(file: ModelFile, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Run the model op by op, and return its outputs. Raise CannotInterpret unless the Executor gives the same."""
    paddle.seed(0)
    with paddle.no_grad():
        results = Interpreter(file.program, file.weights, rehearses=False).run(list(map(paddle.to_tensor, inputs)))
    outputs = [tensor.numpy() for tensor in leaves(results, Tensor)]
    paddle.seed(0)
    try:
        expected = leaves(file.execute(inputs), np.ndarray)
    except Exception as error:
        raise CannotInterpret(say("unknown.exported_no_executor", error=plain_cause(error))) from None
    if len(outputs) != len(expected) or not all(map(are_close, outputs, expected)):
        raise CannotInterpret(say("unknown.exported_differs"))
    return outputs


def are_close(output: np.ndarray, expected: np.ndarray) -> bool:
    """Return whether two outputs have the same NaN and Inf, and are otherwise as close as two runs can be."""
    if output.shape != expected.shape:
        return False
    if expected.dtype.kind not in "fc":
        return np.array_equal(output, expected)
    tolerance = _TOLERANCE
    if expected.dtype == np.float16:
        tolerance = _HALF_TOLERANCE
    peak = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    with np.errstate(all="ignore"):
        return np.allclose(output, expected, rtol=0, atol=tolerance * float(peak), equal_nan=True)
