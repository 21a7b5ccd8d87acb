"""Describes one op with its arguments, as data that can be saved and run again anywhere."""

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
    """Stands for one of Paddle's data types among the arguments."""

    name: str


@dataclass(frozen=True)
class Here:
    """Stands for the device that the op runs on."""


@dataclass
class OpCall:
    """One call of an op, with its input tensors on the host."""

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
        """Return the same call with one input replaced."""
        inputs = [*self.inputs[:index], array, *self.inputs[index + 1 :]]
        return dataclasses.replace(self, inputs=inputs)

    def probing(self, output: int, seed: Array) -> OpCall:
        """Return the same call with a backward from one output to all its inputs.

        The backward of `cross`, `cholesky_solve` and others crashes the process if only some of them need a gradient.
        """
        needs_gradient = [array is not None and array.is_float for array in self.inputs]
        if self.name in traits.NORMS:  # running statistics cannot have a gradient
            needs_gradient[1:] = self.needs_gradient[1:]
        return dataclasses.replace(self, needs_gradient=needs_gradient, seeds={output: seed})


def writes_first_argument(attribute: str) -> bool:
    """Return whether the op with this attribute name changes its first argument in place."""
    if attribute == "_setitem_dygraph":
        return True
    if attribute == "assign_out_":  # it writes its second
        return False
    return attribute.endswith("_") and not attribute.endswith("__")


class RerunResult(NamedTuple):
    """What a call gave when it ran."""

    outputs: list[Array | None]
    gradients: list[Array | None]  # by input


@dataclass
class Target:
    """The result that was non-finite: an output, or the gradient of an input."""

    backward: bool
    index: int
    mask: np.ndarray | None = None  # the elements that did the harm, where only some did

    def of(self, outcome: RerunResult) -> Array | None:
        """Return this result from an outcome, or None if the outcome lacks it."""
        if self.backward:
            results = outcome.gradients
        else:
            results = outcome.outputs
        if 0 <= self.index < len(results):
            return results[self.index]
        return None

    def bad_in(self, array: Array | None) -> np.ndarray:
        """Return the mask of the array's non-finite elements, among those that did the harm."""
        if array is None:
            return np.zeros(0, bool)
        bad = array.bad()
        if self.mask is not None and self.mask.shape == bad.shape:
            return bad & self.mask
        return bad


class NotPortable(Exception):
    """The call holds something that only its own process has."""


# The strings that a saved call may hold: layouts, modes and einsum equations, but never a path.
_SAFE_STRING = re.compile(r"[\w ,.>\-+]{0,200}", re.ASCII)
_ARRAY_DTYPE = re.compile(r"bool|u?int\d+|float\d+")
_MAX_ARRAY_ELEMENTS = 1 << 20


def encode(node: Any) -> Any:
    """Return arguments as JSON values, or raise NotPortable.

    A value that JSON cannot hold becomes a dict with one entry, whose key is a tag for its type.
    """
    if isinstance(node, np.generic):
        node = node.item()
    if node is None or isinstance(node, (bool, int)):
        return node
    if isinstance(node, str) and _SAFE_STRING.fullmatch(node):
        return node
    if isinstance(node, list):
        return [encode(element) for element in node]
    if isinstance(node, float):
        return {"float": repr(node)}
    if isinstance(node, complex):
        return {"complex": repr(node)}
    if isinstance(node, Input):
        return {"input": node.index}
    if isinstance(node, DType):
        return {"dtype": node.name}
    if isinstance(node, Here):
        return {"here": None}
    if isinstance(node, tuple):
        return {"tuple": encode(list(node))}
    if isinstance(node, slice):
        return {"slice": encode([node.start, node.stop, node.step])}
    if node is Ellipsis:
        return {"ellipsis": None}
    if isinstance(node, np.ndarray):
        return {"array": _encode_array(node)}
    raise NotPortable(say("no_repro.argument", type=type(node).__name__))


def _encode_array(array: np.ndarray) -> list[Any]:
    if array.size > _MAX_ARRAY_ELEMENTS or array.dtype.kind not in "biuf":
        raise NotPortable(say("no_repro.array"))
    return [array.dtype.name, list(array.shape), encode(array.ravel().tolist())]


def decode(node: Any, inputs: int) -> Any:
    """Return the arguments that `encode` was given, or raise UnreadableFile. `inputs` is how many the call has."""
    try:
        return _decode(node, inputs)
    except (TypeError, ValueError, KeyError, OverflowError, RecursionError):
        raise UnreadableFile("the op's arguments are damaged") from None


def _decode(node: Any, inputs: int) -> Any:
    if isinstance(node, list):
        return [_decode(element, inputs) for element in node]
    if isinstance(node, dict):
        ((tag, content),) = node.items()
        return _decode_tagged(tag, content, inputs)
    if isinstance(node, str):
        return _checked_string(node)
    return node


def _decode_tagged(tag: str, content: Any, inputs: int) -> Any:
    if tag == "float":
        return float(content)
    if tag == "complex":
        return complex(content)
    if tag == "input":
        if content not in range(inputs):
            raise ValueError(content)
        return Input(int(content))
    if tag == "dtype":
        return DType(_checked_string(content))
    if tag == "here":
        return Here()
    if tag == "tuple":
        return tuple(_decode(list(content), inputs))
    if tag == "slice":
        return slice(*_decode(list(content), inputs))
    if tag == "ellipsis":
        return Ellipsis
    if tag == "array":
        return _decode_array(*content)
    raise ValueError(tag)


def _decode_array(dtype: str, shape: list[int], values: Any) -> np.ndarray:
    if not _ARRAY_DTYPE.fullmatch(dtype):
        raise ValueError(dtype)
    return np.array(_decode(values, inputs=0), dtype).reshape(shape)


def _checked_string(text: str) -> str:
    if not _SAFE_STRING.fullmatch(text):
        raise ValueError(text)
    return text
