"""Does the work of `nanwatch audit`, in the worker process."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Iterator, Sequence

import numpy as np
import paddle

from .. import api
from ..auditing.data import Overflow
from ..errors import UnreadableFile, brief
from ..framework.exported.files import ModelFile
from ..framework.exported.layer import checked_outputs
from ..framework.exported.op_layers import ModelOfOpLayers
from ..framework.exported.program import CannotInterpret, Input
from ..storage.exported import read_arrays
from .audit_report import ModelAudit, OpPlace


def audit_file(program_path: str, weights_path: str | None, input_path: str, dtype: str) -> Iterator[ModelAudit]:
    """Yield the audit of an exported model, once its run op by op has given the Executor's result."""
    arrays = read_arrays(Path(input_path))
    try:
        file = ModelFile(program_path, weights_path)
        inputs = _inputs_for(file.program.inputs, arrays, input_path)
        checked_outputs(file, inputs)
        model = ModelOfOpLayers(file)
        audit = api.audit(model, *map(paddle.to_tensor, inputs), dtype=dtype)
    except UnreadableFile:
        raise
    except (CannotInterpret, ValueError) as error:
        raise UnreadableFile(f"{program_path} cannot be audited: {error}{_hint_for(error)}") from None

    located = [_locate(overflow, model) for overflow in audit.overflows]
    audit = dataclasses.replace(audit, overflows=[overflow for overflow, _ in located])
    yield ModelAudit(audit, [place for _, place in located])


def _hint_for(error: Exception) -> str:
    """Quote Paddle if an op has failed. Inputs of the right names and shapes can still be wrong for a model."""
    if not isinstance(error, CannotInterpret) or error.__cause__ is None:
        return ""
    return f". Check that the inputs fit the model and each other. The error was {brief(error.__cause__)}"


def _locate(overflow: Overflow, model: ModelOfOpLayers) -> tuple[Overflow, OpPlace]:
    """Give an overflow the layer and the line that the file has for its op."""
    instruction = model.instruction_of(overflow.layer)
    if instruction is None:
        return overflow, OpPlace()
    overflow = dataclasses.replace(overflow, layer=".".join(instruction.layer_path))
    site = instruction.site
    if site is not None:
        overflow = dataclasses.replace(overflow, file=site.file, line=site.line, source=site.source)
    return overflow, OpPlace(instruction.index, model.program.nearest_parameter(instruction))


def _inputs_for(specs: Sequence[Input], arrays: np.ndarray | dict[str, np.ndarray], path: str) -> list[np.ndarray]:
    """Put the arrays in the model's order. If they do not fit, raise an error that says what the model takes."""
    if not isinstance(arrays, dict) and len(specs) == 1:
        arrays = {specs[0].name: arrays}
    if not isinstance(arrays, dict):
        raise _misfit(path, "it has one array, so use a .npz file with the inputs by name", specs)
    if set(arrays) != {spec.name for spec in specs}:
        raise _misfit(path, f"its arrays are named {', '.join(arrays)}", specs)
    for spec in specs:
        array = arrays[spec.name]
        if not _fits(array, spec):
            raise _misfit(path, f"it has {_describe(Input(spec.name, array.shape, str(array.dtype)))}", specs)
    return [np.asarray(arrays[spec.name], order="C") for spec in specs]


def _fits(array: np.ndarray, spec: Input) -> bool:
    if str(array.dtype) != spec.dtype or array.ndim != len(spec.shape):
        return False
    return all(wanted in (-1, size) for wanted, size in zip(spec.shape, array.shape))


def _misfit(path: str, problem: str, specs: Sequence[Input]) -> UnreadableFile:
    takes = "; ".join(map(_describe, specs))
    return UnreadableFile(f"{path} does not fit the model: {problem}. The model takes {takes} (-1 is any size).")


def _describe(spec: Input) -> str:
    return f"{spec.name}: {spec.dtype} {list(spec.shape)}"
