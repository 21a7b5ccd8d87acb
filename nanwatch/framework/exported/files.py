"""Loads an exported model from its files, and runs it with Paddle's Executor.

Paddle may abort the process on a damaged file, so only a child process should use this module.
"""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Any, Sequence

import numpy as np
import paddle
from paddle.base import core, framework

from ...core.sites import Site
from ...errors import UnreadableFile, brief
from ...messages import say
from ..tensors import Tensor, name_of_dtype
from .call_stacks import site_in
from .interpreter import unsupported_op
from .program import CannotInterpret
from .reading import read_program


class ModelFile:
    """A program and its weights. Making one raises UnreadableFile, or CannotInterpret for an op that may not run."""

    def __init__(self, program_path: str, weights_path: str | None) -> None:
        if not hasattr(core, "deserialize_pir_program"):
            raise CannotInterpret(say("unknown.exported_old"))
        try:
            self._pir_program, sites = _load_program(program_path)
            self._outputs = _take_outputs(self._pir_program)
            self.program = read_program(self._pir_program, _inputs_of(self._pir_program), self._outputs, {}, sites)
        except Exception as error:
            raise UnreadableFile(f"{program_path}: Paddle cannot read this model ({brief(error)})") from None
        if not self._outputs:
            raise UnreadableFile(f"{program_path}: this is not an exported model, since it has no outputs")
        unsupported = unsupported_op(self.program)
        if unsupported is not None:
            raise CannotInterpret(say("unknown.exported_op", op=unsupported))
        self.weights = _load_weights(self._pir_program, weights_path)

    def execute(self, inputs: Sequence[np.ndarray]) -> list[Any]:
        """Return the outputs that the Executor gives, as NumPy arrays."""
        place = framework._current_expected_place_()
        scope = paddle.static.Scope()
        for name, weight in self.weights.items():
            target = scope.var(name).get_tensor()
            if weight._is_initialized():
                target.set(weight.numpy(), place)
        feed = {spec.name: array.copy() for spec, array in zip(self.program.inputs, inputs)}
        with framework._dygraph_guard(None), paddle.pir_utils.IrGuard():
            executor = paddle.static.Executor(place)
            return executor.run(self._pir_program, feed=feed, fetch_list=self._outputs, scope=scope)


def _load_program(path: str) -> tuple[Any, dict[Any, Site]]:
    """Load a file of either format as a PIR program. Also return the line that made each value, by the value's id."""
    if path.endswith(".json"):
        program = paddle.pir.Program()
        core.deserialize_pir_program(path, program)
        return program, {}
    description = core.ProgramDesc(Path(path).read_bytes())
    program, values_by_name = paddle.pir.translate_to_pir_with_param_map(description)
    sites = {}
    for name, site in _sites_by_variable(description).items():
        values = values_by_name.get(name, ())
        if len(values) == 1 and values[0].initialized():
            sites[values[0].id] = site
    return program, sites


def _sites_by_variable(description: Any) -> dict[str, Site]:
    """Find the line of each variable that only one op of a `.pdmodel` writes. The translation to PIR drops them."""
    sites = {}
    writes: Counter[str] = Counter()
    for block_index in range(description.num_blocks()):
        block = description.block(block_index)
        for op in map(block.op, range(block.op_size())):
            writes.update(op.output_arg_names())
            if op.has_attr("op_callstack"):
                site = site_in(op.attr("op_callstack"))
                if site is not None:
                    sites.update(dict.fromkeys(op.output_arg_names(), site))
    return {name: site for name, site in sites.items() if writes[name] == 1}


def _ops_named(program: Any, *names: str) -> list[Any]:
    """List the ops of these kinds, in the order of their positions among the inputs or outputs."""
    ops = [op for op in program.global_block().ops if op.name() in names]
    return sorted(ops, key=lambda op: op.attrs().get("col", 0))


def _inputs_of(program: Any) -> list[Any]:
    return [op.result(0) for op in _ops_named(program, "pd_op.data", "pd_op.feed")]


def _take_outputs(program: Any) -> list[Any]:
    """Remove the program's fetch ops, since the Executor adds its own, and return the values that they fetched."""
    outputs = []
    for op in _ops_named(program, "pd_op.fetch"):
        outputs.append(op.operand_source(0))
        program.global_block().remove_op(op)
    return outputs


def _load_weights(program: Any, path: str | None) -> dict[str, Tensor]:
    """Load the parameters. The file holds the persistable ones in the order of their names, but not the names."""
    values = {op.attrs()["parameter_name"]: op.result(0) for op in _ops_named(program, "builtin.parameter")}
    weights = {}
    for name, value in values.items():
        weights[name] = core.eager.Tensor(value.dtype, [], name, core.VarDesc.VarType.DENSE_TENSOR, True)
    saved = sorted(name for name, value in values.items() if value.persistable)
    if not saved:
        return weights
    if path is None:
        raise UnreadableFile("the model has parameters, but there is no .pdiparams file beside it")
    try:
        targets = [weights[name].get_tensor() for name in saved]
        core.load_combine_func(path, saved, targets, False, framework._current_expected_place_())
    except Exception as error:
        raise UnreadableFile(f"{path}: Paddle cannot read these weights ({brief(error)})") from None
    for name in saved:
        if not _fits(weights[name], values[name]):
            raise UnreadableFile(f"{path}: the shape or type of {name} does not fit the model")
    return weights


def _fits(weight: Tensor, value: Any) -> bool:
    if name_of_dtype(weight.dtype) != name_of_dtype(value.dtype):
        return False
    return -1 in value.shape or weight.size == np.prod(value.shape)
