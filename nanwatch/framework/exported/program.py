"""Describes an exported program as plain data. Each value in it is known by a number, its slot."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any, Iterator, NamedTuple, Sequence

from ...core.sites import Site
from ...core.trees import leaves


class CannotInterpret(Exception):
    """A program cannot be run op by op. The argument is a sentence that says why."""


@dataclass(frozen=True, eq=False)
class Instruction:
    """One op of a program."""

    index: int  # counts all ops from 0, in the order of the file, except for parameters, inputs and outputs
    name: str  # without "pd_op."
    operands: Sequence[int | None]  # None is an optional input that is left out
    results: Sequence[int | None]
    attributes: dict[str, Any]
    operand_names: Sequence[str]
    blocks: Sequence[Block]
    layer_path: tuple[str, ...]  # class names with counters, outermost first
    site: Site | None

    def nested(self) -> Iterator[Instruction]:
        """Yield this op, and all the ops in its blocks."""
        yield self
        for block in self.blocks:
            for instruction in block.instructions:
                yield from instruction.nested()


class Block(NamedTuple):
    """A list of ops: the program's own, a branch, or the body of a loop."""

    arguments: Sequence[int]
    instructions: Sequence[Instruction]
    results: Sequence[int | None]


class Input(NamedTuple):
    """Says what a program takes at one position."""

    name: str
    shape: Sequence[int]  # -1 is any size
    dtype: str


@dataclass(frozen=True, eq=False)
class Program:
    """A whole exported function. The arguments of its body are its inputs."""

    inputs: Sequence[Input]
    parameters: dict[int, str]  # the name in the file, by slot
    body: Block

    @functools.cached_property
    def instructions(self) -> list[Instruction]:
        """All ops, in the order of their indices."""
        found: list[Instruction] = []
        for instruction in self.body.instructions:
            found.extend(instruction.nested())
        return found

    @functools.cached_property
    def has_infinite_constant(self) -> bool:
        """Whether an op is given Inf or -Inf as a number, as for a mask."""
        numbers = leaves([instruction.attributes for instruction in self.instructions], float)
        return any(math.isinf(number) for number in numbers)

    @functools.cached_property
    def _producers(self) -> dict[int | None, Instruction]:
        producers = {}
        for instruction in self.instructions:
            for slot in instruction.results:
                producers[slot] = instruction
        producers.pop(None, None)
        return producers

    def nearest_parameter(self, instruction: Instruction) -> str | None:
        """Name the parameter that the op reads, or else the nearest one before it, or else the next one after it."""
        queue = [instruction]
        seen = {instruction}
        for each in queue:  # the list grows as the search goes back
            for slot in each.operands:
                if slot in self.parameters:
                    return self.parameters[slot]
                producer = self._producers.get(slot)
                if producer is not None and producer not in seen:
                    seen.add(producer)
                    queue.append(producer)
        for later in self.instructions[instruction.index :]:
            for slot in later.operands:
                if slot in self.parameters:
                    return self.parameters[slot]
        return None


class Position(NamedTuple):
    """Says which op of which program is running."""

    program: Program
    instruction: Instruction
