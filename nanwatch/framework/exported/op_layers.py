"""Gives each op of a model file a layer of its own, for tools that tell ops apart by their layers."""

from __future__ import annotations

from typing import Any, Mapping

from ..layers import Layer, sublayers_of
from ..tensors import Tensor
from .files import ModelFile
from .interpreter import Interpreter
from .kernels import call_kernel
from .layer import ExportedModel
from .program import Instruction, Program


class _OpLayer(Layer):
    """Runs one op."""

    def forward(self, kernel: str, *arguments: Any) -> Any:
        return call_kernel(kernel, arguments)


class _LayerInterpreter(Interpreter):
    """Calls each op through its layer."""

    def __init__(self, program: Program, weights: Mapping[str, Tensor], layers: Mapping[str, Layer]) -> None:
        super().__init__(program, weights, rehearses=False)
        self._layers = layers

    def call(self, instruction: Instruction, kernel: str, arguments: list[Any]) -> Any:
        return self._layers[_name_of(instruction)](kernel, *arguments)


class ModelOfOpLayers(ExportedModel):
    """An exported model whose sublayers have names such as "Linear_1.matmul_12". It takes its inputs in order."""

    def __init__(self, file: ModelFile) -> None:
        super().__init__(file)
        for instruction in self.program.instructions:
            sublayers_of(self)[_name_of(instruction)] = _OpLayer()
        self.eval()

    def forward(self, *inputs: Tensor) -> Any:  # type: ignore[override]
        return _LayerInterpreter(self.program, self.weights(), sublayers_of(self)).run(inputs)

    def instruction_of(self, layer_name: str | None) -> Instruction | None:
        """Return the op that a sublayer runs."""
        for instruction in self.program.instructions:
            if _name_of(instruction) == layer_name:
                return instruction
        return None


def _name_of(instruction: Instruction) -> str:
    return ".".join([*instruction.layer_path, f"{instruction.name.rstrip('_')}_{instruction.index}"])
