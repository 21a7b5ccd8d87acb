"""One op with its arguments, as data that can be saved and run again anywhere."""

from __future__ import annotations

import dataclasses
import re
from dataclasses import dataclass, field
from typing import Any, Callable, NamedTuple

import numpy as np

from ..errors import UnreadableFile
from ..messages import say
from . import traits
from .arrays import Array

GROUP = "group"  # the owner of an op that is a method of a process group


@dataclass(frozen=True)
class Input:
    """Stands for `OpCall.inputs[index]` among the arguments."""

    index: int


@dataclass(frozen=True)
class DType:
    name: str


@dataclass(frozen=True)
class Here:
    """Stands for the device that the op runs on."""


@dataclass
class OpCall:
    name: str
    owner: str  # "_C_ops", "_legacy_C_ops", "Tensor", or "python" for what exists only in the user's process
    attribute: str
    args: Any
    kwargs: dict[str, Any]
    inputs: list[Array | None]  # None is an undefined tensor, which some ops take as a placeholder
    needs_gradient: list[bool]
    seeds: dict[int, Array] = field(default_factory=dict)  # the gradients that enter backward, by output
    compute_dtype: str | None = None  # the 16-bit type that mixed precision cast the inputs to
    function: Callable[..., Any] | None = None
    execution_state: Any = None  # the precision mode and random state of the original call; not saved
    order: int = 1  # backward gives the derivative of this order

    @property
    def writes_first_argument(self) -> bool:
        return writes_first_argument(self.attribute)

    def with_input(self, index: int, array: Array) -> OpCall:
        return dataclasses.replace(self, inputs=[*self.inputs[:index], array, *self.inputs[index + 1 :]])

    def probing(self, output: int, seed: Array) -> OpCall:
        """The call with a backward from one output, to all its inputs.

        The backward of `cross`, `cholesky_solve` and others crashes the process if only some of them need a gradient.
        """
        wanted = [array is not None and array.is_float for array in self.inputs]
        if self.name in traits.NORMS:  # but running statistics can have none
            wanted[1:] = self.needs_gradient[1:]
        return dataclasses.replace(self, needs_gradient=wanted, seeds={output: seed})


def writes_first_argument(attribute: str) -> bool:
    return attribute == "_setitem_dygraph" or (
        attribute.endswith("_") and attribute[-2:] != "__" and attribute != "assign_out_"
    )


class Outcome(NamedTuple):
    outputs: list[Array | None]
    gradients: list[Array | None]  # by input


@dataclass
class Target:
    """The result that was non-finite: an output, or the gradient of an input."""

    backward: bool
    index: int
    mask: np.ndarray | None = None  # the elements that did the harm, where only some did

    def of(self, outcome: Outcome) -> Array | None:
        results = outcome.gradients if self.backward else outcome.outputs
        return results[self.index] if 0 <= self.index < len(results) else None

    def bad_in(self, array: Array | None) -> np.ndarray:
        if array is None:
            return np.zeros(0, bool)
        bad = array.bad()
        return bad & self.mask if self.mask is not None and self.mask.shape == bad.shape else bad


class NotPortable(Exception):
    """The call holds something that only its own process has."""


_WORD = re.compile(r"[\w ,.>\-+]{0,200}", re.ASCII)  # layouts, modes and einsum equations; never a path
_MAX_INLINE = 1 << 20


def encode(node: Any) -> Any:
    """Arguments as JSON."""
    if isinstance(node, np.generic):
        node = node.item()
    if node is None or isinstance(node, (bool, int)) or (isinstance(node, str) and _WORD.fullmatch(node)):
        return node
    if isinstance(node, list):
        return [encode(item) for item in node]
    for kind, tag, content in _ENCODERS:
        if isinstance(node, kind):
            return {tag: content(node)}
    raise NotPortable(say("no_repro.argument", type=type(node).__name__))


def _encode_array(array: np.ndarray) -> Any:
    if array.size > _MAX_INLINE or array.dtype.kind not in "biuf":
        raise NotPortable(say("no_repro.array"))
    return [array.dtype.name, list(array.shape), encode(array.ravel().tolist())]


_ENCODERS: list[tuple[Any, str, Callable[[Any], Any]]] = [
    (float, "float", repr),
    (complex, "complex", repr),
    (Input, "input", lambda node: node.index),
    (DType, "dtype", lambda node: node.name),
    (Here, "here", lambda node: None),
    (tuple, "tuple", lambda node: encode(list(node))),
    (slice, "slice", lambda node: encode([node.start, node.stop, node.step])),
    (type(...), "ellipsis", lambda node: None),
    (np.ndarray, "array", _encode_array),
]


def decode(node: Any, inputs: int) -> Any:
    try:
        return _decode(node, inputs)
    except (TypeError, ValueError, KeyError, OverflowError, RecursionError):
        raise UnreadableFile("the op's arguments are damaged") from None


def _decode(node: Any, inputs: int) -> Any:
    if isinstance(node, list):
        return [_decode(item, inputs) for item in node]
    if not isinstance(node, dict):
        return _word(node) if isinstance(node, str) else node
    ((tag, content),) = node.items()
    decoders: dict[str, Callable[[], Any]] = {
        "float": lambda: float(content),
        "complex": lambda: complex(content),
        "input": lambda: Input([*range(inputs)].index(content)),
        "dtype": lambda: DType(_word(content)),
        "here": Here,
        "tuple": lambda: tuple(_decode(list(content), inputs)),
        "slice": lambda: slice(*_decode(list(content), inputs)),
        "ellipsis": lambda: ...,
        "array": lambda: _decode_array(*content),
    }
    return decoders[tag]()


def _decode_array(dtype: str, shape: list[int], values: Any) -> np.ndarray:
    if not re.fullmatch(r"bool|u?int\d+|float\d+", dtype):
        raise ValueError(dtype)
    return np.array(_decode(values, 0), dtype).reshape(shape)


def _word(text: str) -> str:
    if not _WORD.fullmatch(text):
        raise ValueError(text)
    return text
