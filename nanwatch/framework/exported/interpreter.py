"""Runs a `Program` op by op in dynamic-graph mode.

No op writes to a tensor here. One that works in place gives a new tensor, which then takes the slot of the old one.
"""

from __future__ import annotations

import math
import threading
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import numpy as np
import paddle
from paddle import _C_ops
from paddle.base import framework

from ...core.interruptions import is_interruption
from ...core.paddle_errors import plain_cause
from ...messages import say
from .. import tensors
from ..tensors import Tensor
from .kernels import call_kernel, kernel_of
from .program import Block, CannotInterpret, Instruction, Position, Program
from .rehearsal import rehearse
from .signatures import Argument, signatures

_CONSTANTS = ("full", "full_int_array")
_NUMBER_TYPES = {"bool": bool, "int": int, "int64_t": int, "float": float, "double": float}
_LARGEST_EXACT_INTEGER = 2**31 - 1


class _Running(threading.local):
    """What the present thread is interpreting."""

    position: Position | None = None


_running = _Running()


def running_position() -> Position | None:
    """Return the op of an exported program that this thread is running, if any."""
    return _running.position


def unsupported_op(program: Program) -> str | None:
    """Name the first op that is unknown, or that reaches files, programs or other processes."""
    for instruction in program.instructions:
        if instruction.name not in _OWN_OPS and kernel_of(instruction) is None:
            return instruction.name
    return None


class _Constant(NamedTuple):
    """Stands for the result of an op that has not run. A program passes most of an op's numbers as such tensors."""

    instruction: Instruction


class Interpreter:
    """Makes one run of a program.

    Args:
        weights: The tensor of each parameter, by its name in the file.
        rehearses: Whether unusual ops are first tried in a child process. A worker process has no need of that.
    """

    def __init__(self, program: Program, weights: Mapping[str, Tensor], rehearses: bool) -> None:
        self._program = program
        self._rehearses = rehearses
        self._values: dict[int | None, Any] = {slot: weights[name] for slot, name in program.parameters.items()}

    def run(self, inputs: Sequence[Tensor]) -> list[Any]:
        """Return the outputs of the program. Raise CannotInterpret if an op cannot be run."""
        body = self._program.body
        self._assign(body.arguments, inputs)
        last_readers = _last_readers(body)
        for instruction in body.instructions:
            self._run_instruction(instruction)
            for inner in instruction.nested():
                for slot in (*inner.operands, *inner.results):
                    if last_readers.get(slot, instruction) is instruction:
                        self._values.pop(slot, None)
        return self._read_all(body.results)

    def call(self, instruction: Instruction, kernel: str, arguments: list[Any]) -> Any:
        """Run the kernel of one op. A subclass may do something around that."""
        return call_kernel(kernel, arguments)

    def _run_block(self, block: Block, arguments: Sequence[Any] = ()) -> list[Any]:
        self._assign(block.arguments, arguments)
        for instruction in block.instructions:
            self._run_instruction(instruction)
        return self._read_all(block.results)

    def _run_instruction(self, instruction: Instruction) -> None:
        if instruction.name in _CONSTANTS:
            self._assign(instruction.results, [_Constant(instruction)])
        else:
            self._assign(instruction.results, self._results_of(instruction))

    def _results_of(self, instruction: Instruction) -> Sequence[Any]:
        method = _OWN_OPS.get(instruction.name, Interpreter._kernel)
        outer = _running.position
        _running.position = Position(self._program, instruction)
        try:
            return method(self, instruction)
        except (CannotInterpret, MemoryError):
            raise
        except Exception as error:
            if is_interruption(error):
                raise
            raise CannotInterpret(
                say("unknown.exported_op_failed", op=instruction.name, error=plain_cause(error))
            ) from error
        finally:
            _running.position = outer

    # Slots

    def _assign(self, slots: Sequence[int | None], values: Sequence[Any]) -> None:
        """Fill the slots. An op may give fewer results than the program lists, since the last serve only backward."""
        for slot, value in zip(slots, values):
            if slot is not None:
                self._values[slot] = value

    def _read(self, slot: int | None) -> Any:
        if slot is None:
            return None
        value = self._values[slot]
        if isinstance(value, _Constant):
            value = self._results_of(value.instruction)[0]
            self._values[slot] = value
        return value

    def _read_all(self, slots: Sequence[int | None]) -> list[Any]:
        return [self._read(slot) for slot in slots]

    # Ops that have a kernel

    def _kernel(self, instruction: Instruction) -> Sequence[Any]:
        name = kernel_of(instruction)
        if name is None:
            raise CannotInterpret(say("unknown.exported_op", op=instruction.name))
        operands = dict(zip(instruction.operand_names, instruction.operands))
        arguments = []
        for argument in signatures()[name]:
            if argument.name in operands:
                arguments.append(self._operand(argument, operands[argument.name]))
            else:
                arguments.append(_attribute(argument, instruction.attributes))
        if name.endswith("_"):
            arguments[0] = arguments[0].clone()
        if self._rehearses:
            rehearse(name, arguments)

        results = self.call(instruction, name, arguments)
        if len(instruction.results) == 1 or isinstance(results, Tensor):
            results = [results]
        if instruction.name.endswith("_") and name not in ("batch_norm", "rnn"):
            self._assign(instruction.operands[:1], results)
        return results

    def _operand(self, argument: Argument, slot: int | None) -> Any:
        """Return a value of the program in the form that the argument needs."""
        if "Tensor" in argument.kind:
            return self._read(slot)
        if argument.kind == "IntArray" or argument.kind.startswith("vector"):
            return self._integers(slot)
        return self._number(slot)

    def _integers(self, slot: int | None) -> list[int]:
        value = self._values[slot]
        if isinstance(value, _Constant) and value.instruction.name == "full_int_array":
            return list(value.instruction.attributes["value"])
        parts = self._read(slot)
        if isinstance(parts, Tensor):
            parts = [parts]
        return [int(number) for part in parts for number in part.numpy().flat]

    def _number(self, slot: int | None) -> Any:
        value = self._values[slot]
        if isinstance(value, _Constant) and value.instruction.name == "full":
            number = value.instruction.attributes["value"]
            dtype = tensors.name_of_dtype(value.instruction.attributes["dtype"])
            if dtype in ("float32", "float64"):
                with np.errstate(over="ignore"):
                    return np.array(number, dtype).item()
            if dtype in ("int32", "int64") and abs(number) <= _LARGEST_EXACT_INTEGER:
                return int(number)
        tensor = self._read(slot)
        number = tensor.item()
        if isinstance(number, float) and not math.isfinite(number):
            return tensor  # so that a trace shows where it came from
        return number

    def _assign_value(self, instruction: Instruction) -> Sequence[Any]:
        attributes = instruction.attributes
        dtype = attributes["dtype"]
        place = framework._current_expected_place_()
        if math.prod(attributes["shape"]) != len(attributes["values"]):
            raise ValueError("the values do not fit the shape")
        target = _C_ops.full(attributes["shape"], 0, dtype, place)
        results = [_C_ops.assign_value_(target, attributes["shape"], dtype, attributes["values"], place)]
        self._assign(instruction.operands, results)
        return results

    def _assign_out(self, instruction: Instruction) -> Sequence[Any]:
        source, target = instruction.operands
        results = [self._read(source)]
        self._assign([target], results)
        return results

    def _identity(self, instruction: Instruction) -> Sequence[Any]:
        return self._read_all(instruction.operands[:1])

    # Control flow

    def _if(self, instruction: Instruction) -> Sequence[Any]:
        if_true, if_false = instruction.blocks
        if self._read(instruction.operands[0]).item():
            return self._run_block(if_true)
        return self._run_block(if_false)

    def _while(self, instruction: Instruction) -> Sequence[Any]:
        condition, *state = self._read_all(instruction.operands)
        while condition.item():
            condition, *state = self._run_block(instruction.blocks[0], state)
        return state

    def _select_input(self, instruction: Instruction) -> Sequence[Any]:
        choice, *candidates = instruction.operands
        return [self._read(candidates[int(self._number(choice))])]

    # Lists of tensors

    def _combine(self, instruction: Instruction) -> Sequence[Any]:
        return [self._read_all(instruction.operands)]

    def _split(self, instruction: Instruction) -> Sequence[Any]:
        return self._read(instruction.operands[0])

    def _slice(self, instruction: Instruction) -> Sequence[Any]:
        return [self._read(instruction.operands[0])[instruction.attributes["index"]]]

    def _create_array(self, instruction: Instruction) -> Sequence[Any]:
        return [[]]

    def _array_length(self, instruction: Instruction) -> Sequence[Any]:
        return [paddle.full([1], len(self._read(instruction.operands[0])), "int64")]

    def _array_read(self, instruction: Instruction) -> Sequence[Any]:
        array, index = instruction.operands
        return [self._read(array)[self._integers(index)[0]]]

    def _array_write(self, instruction: Instruction) -> Sequence[Any]:
        array, tensor = self._read_all(instruction.operands[:2])
        index = self._integers(instruction.operands[2])[0]
        if index == len(array):
            array.append(tensor)
        else:
            array[index] = tensor
        return [array]

    def _array_pop(self, instruction: Instruction) -> Sequence[Any]:
        array = self._read(instruction.operands[0])
        return [array, array.pop(instruction.attributes["index"])]

    def _array_to_tensor(self, instruction: Instruction) -> Sequence[Any]:
        array = self._read(instruction.operands[0])
        axis = instruction.attributes["axis"]
        if instruction.attributes["use_stack"]:
            return [paddle.stack(array, axis)]
        return [paddle.concat(array, axis)]


_OWN_OPS: dict[str, Callable[[Interpreter, Instruction], Sequence[Any]]] = {
    "assign_value": Interpreter._assign_value,
    "assign_value_": Interpreter._assign_value,
    "assign_out_": Interpreter._assign_out,
    "assert": Interpreter._identity,
    "memcpy": Interpreter._identity,
    "print": Interpreter._identity,
    "share_data": Interpreter._identity,
    "share_data_": Interpreter._identity,
    "if": Interpreter._if,
    "while": Interpreter._while,
    "select_input": Interpreter._select_input,
    "builtin.combine": Interpreter._combine,
    "builtin.split": Interpreter._split,
    "builtin.slice": Interpreter._slice,
    "create_array": Interpreter._create_array,
    "array_length": Interpreter._array_length,
    "array_read": Interpreter._array_read,
    "slice_array_dense": Interpreter._array_read,
    "array_write_": Interpreter._array_write,
    "array_pop": Interpreter._array_pop,
    "array_to_tensor": Interpreter._array_to_tensor,
}


def _attribute(argument: Argument, attributes: Mapping[str, Any]) -> Any:
    """Return an attribute of an op in the form that the argument needs."""
    if argument.kind == "Place":  # the file may name a device of another machine
        return framework._current_expected_place_()
    value = attributes[argument.name]
    if argument.kind in _NUMBER_TYPES:
        return _NUMBER_TYPES[argument.kind](value)
    return value


def _last_readers(body: Block) -> dict[int | None, Instruction | None]:
    """Map each slot to the last op of the program's own block that needs it. An output has None."""
    readers: dict[int | None, Instruction | None] = {}
    for instruction in body.instructions:
        for inner in instruction.nested():
            readers.update(dict.fromkeys(inner.operands, instruction))
            for block in inner.blocks:
                readers.update(dict.fromkeys(block.results, instruction))
    readers.update(dict.fromkeys(body.results))
    return readers
