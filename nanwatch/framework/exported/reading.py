"""Turns one of Paddle 3's PIR programs into a `Program`."""

from __future__ import annotations

import itertools
from typing import Any, Mapping, Sequence

from ...core.sites import Site
from ..tensors import name_of_dtype
from .call_stacks import site_in
from .program import Block, Input, Instruction, Program

_PARAMETER = "builtin.parameter"
_YIELD = "cf.yield"
_NOT_OPS = (_PARAMETER, _YIELD, "pd_op.data", "pd_op.feed", "pd_op.fetch", "builtin.shadow_output")


def read_program(
    pir_program: Any,
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    names_in_file: Mapping[str, str],
    sites: Mapping[Any, Site],
) -> Program:
    """Read a program with these input and output values.

    Args:
        names_in_file: The first name of each parameter that Paddle has renamed.
        sites: The line that made a value, by the value's id, where the op itself does not tell.
    """
    reader = _Reader(sites)
    block = reader.read_block(pir_program.global_block(), ())
    body = Block([reader.slot_of(value) for value in inputs], block.instructions, reader.slots_of(outputs))
    parameters = {slot: names_in_file.get(name, name) for slot, name in reader.parameters.items()}
    return Program([_describe_input(value) for value in inputs], parameters, body)


def _describe_input(value: Any) -> Input:
    name = value.get_defining_op().attrs()["name"]
    return Input(name, list(value.shape), name_of_dtype(value.dtype))


class _Reader:
    """Numbers the values and the ops of one program."""

    def __init__(self, sites: Mapping[Any, Site]) -> None:
        self.parameters: dict[int, str] = {}
        self._sites = sites
        self._slots: dict[Any, int] = {}  # by the id of the value
        self._indices = itertools.count()

    def slot_of(self, value: Any) -> int:
        return self._slots.setdefault(value.id, len(self._slots))

    def slots_of(self, values: Sequence[Any]) -> list[int | None]:
        slots: list[int | None] = []
        for value in values:
            if value.initialized():
                slots.append(self.slot_of(value))
            else:
                slots.append(None)
        return slots

    def read_block(self, block: Any, layer_path: tuple[str, ...]) -> Block:
        instructions = []
        results: list[int | None] = []
        for op in block.ops:
            name = op.name()
            if name == _PARAMETER:
                self.parameters[self.slot_of(op.result(0))] = op.attrs()["parameter_name"]
            elif name == _YIELD:
                results = self.slots_of(op.operands_source())
            elif name not in _NOT_OPS:
                instructions.append(self._read_op(op, layer_path))
        return Block([self.slot_of(value) for value in block.args()], instructions, results)

    def _read_op(self, op: Any, outer_path: tuple[str, ...]) -> Instruction:
        index = next(self._indices)
        attributes = op.attrs()
        layer_path = tuple(part for part in str(attributes.get("struct_name", "")).split("/") if part)
        if not layer_path:  # the file has none for the ops in a branch
            layer_path = outer_path
        site = site_in(attributes.get("op_callstack", ()))
        if site is None and op.num_results() and op.result(0).initialized():
            site = self._sites.get(op.result(0).id)
        name = op.name()
        if name.startswith("pd_op."):
            name = name.partition(".")[2]
        return Instruction(
            index,
            name,
            self.slots_of(op.operands_source()),
            self.slots_of(op.results()),
            attributes,
            _operand_names(op),
            [self.read_block(block, layer_path) for block in op.blocks()],
            layer_path,
            site,
        )


def _operand_names(op: Any) -> list[str]:
    try:
        return op.get_input_names()
    except Exception:  # the ops for lists and for control flow have none
        return []
