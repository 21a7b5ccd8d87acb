"""Changes that a replay can make to a step, to learn whether they would have kept it finite."""

from __future__ import annotations

from typing import Any, Callable, Collection, Hashable, Sequence

import numpy as np
import paddle
import paddle.nn.functional as F

from ..core import traits
from ..core.arrays import FLOAT_TYPES, HALF_TYPES
from ..core.trees import leaves, substitute
from ..framework import execution_state, tensors
from ..framework.ops import OpSpec
from ..framework.tensors import Tensor
from ..scan.choose import scan_now
from .graph import Op, Value
from .indices import Precedent, index_positions, is_integer


class Change:
    """This one changes nothing. A `place` is an op's name and where the program calls it."""

    was_made = False

    def given(self, tensor: Tensor) -> Tensor:
        """For a tensor that enters the step from outside."""
        return tensor

    def allows(self, op: Op, given: Sequence[Tensor]) -> bool:
        """Whether it is safe to run the op on what the change has made of its inputs."""
        return True

    def run(self, place: Hashable, spec: OpSpec, args: tuple, kwargs: dict) -> Any:
        return spec.function(*args, **kwargs)


class WithoutSamples(Change):
    """Where the step cannot run with fewer, another sample stands in for each. `ops` are the step's own."""

    def __init__(
        self, positions: Sequence[int], size: int, batch: Collection[int], keeps_size: bool, ops: Sequence[Op]
    ) -> None:
        others = [row for row in range(size) if row not in positions]
        self._rows = (
            [others[row % len(others)] if row in positions else row for row in range(size)] if keeps_size else others
        )
        self._size, self._batch = size, batch
        self._changed: set[int] = set()
        self._given_changed_integers: set[Op] = set()
        self._precedents: dict[Hashable, list[Precedent]] = {}
        for op in filter(index_positions, ops):
            self._precedents.setdefault(op.place, []).append(Precedent(op))

    def allows(self, op: Op, given: Sequence[Tensor]) -> bool:
        changed = [position for position, value in enumerate(op.inputs) if self._holds_changed_integers(value)]
        if changed:
            self._given_changed_integers.add(op)
        if not index_positions(op):
            return True
        shapes = [value.shape for value in op.inputs]
        made_up = {position: tensors.to_host(given[position]).data for position in changed}
        return any(each.covers(shapes, made_up) for each in self._precedents.get(op.place, ()))

    def _holds_changed_integers(self, value: Value) -> bool:
        is_changed = id(value.original) in self._changed or value.producer in self._given_changed_integers
        return is_changed and is_integer(value)

    def given(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._batch or list(tensor.shape[:1]) != [self._size]:
            return tensor
        self.was_made = True
        self._changed.add(id(tensor))
        array = tensors.to_host(tensor)
        array.data = array.data[self._rows]
        return tensors.from_host(array, tensors.device_of(tensor), not tensor.stop_gradient)


class Nudge(Change):
    """Moves one op's input off the edge of its domain."""

    def __init__(self, place: Hashable, index: int, move: Callable[[Tensor], Tensor]) -> None:
        self._place, self._index, self._move = place, index, move

    def run(self, place: Hashable, spec: OpSpec, args: tuple, kwargs: dict) -> Any:
        if place != self._place:
            return spec.function(*args, **kwargs)
        self.was_made = True
        target = list({id(each): each for each in leaves((args, kwargs), Tensor)}.values())[self._index]
        moved = self._move(target)
        args, kwargs = substitute((args, kwargs), Tensor, lambda each: moved if each is target else each)
        result = spec.function(*args, **kwargs)
        return paddle.assign(result, target) if spec.is_in_place else result


class FiniteMasks(Change):
    """Gives the ops at some places a large finite number for each -Inf."""

    def __init__(self, places: Collection[Hashable], number: float) -> None:
        self._places, self._number = places, number

    def run(self, place: Hashable, spec: OpSpec, args: tuple, kwargs: dict) -> Any:
        if place in self._places and not spec.writes:
            args, kwargs = substitute((args, kwargs), Tensor, self._bounded)
        return spec.function(*args, **kwargs)

    def _bounded(self, tensor: Tensor) -> Tensor:
        if not any(counts.neginf for counts in scan_now([tensor]).bad.values()):
            return tensor
        self.was_made = True
        return paddle.where(tensor < self._number, paddle.full_like(tensor, self._number), tensor)


class _Twins(Change):
    """Keeps a second form of some results. The program gets the usual one, and later ops may use the twin instead."""

    def __init__(self, places: Collection[Hashable]) -> None:
        self._places = places
        self._twins: dict[int, tuple[Tensor, Any]] = {}

    def _twin_of(self, tensor: object) -> Any:
        return self._twins.get(id(tensor), (None, None))[1]


class WiderType(_Twins):
    """Runs the ops at some places in a wider type, and those after them for as long as the narrow one overflows."""

    def __init__(self, places: Collection[Hashable], dtype: str) -> None:
        super().__init__(places)
        self.dtype = "float32" if dtype in HALF_TYPES else "float64"
        self._overflowed: set[int] = set()

    def run(self, place: Hashable, spec: OpSpec, args: tuple, kwargs: dict) -> Any:
        given = [each for each in leaves((args, kwargs), Tensor) if tensors.is_defined(each) and tensors.is_float(each)]
        is_wanted = place in self._places or any(id(each) in self._overflowed for each in given)
        if not is_wanted or not given or spec.writes:
            return spec.function(*args, **kwargs)
        self.was_made = True
        narrow = spec.function(*args, **kwargs)  # for the types of its results
        widened = {id(each): self._widened(each) for each in given}
        args, kwargs = substitute((args, kwargs), Tensor, lambda each: widened.get(id(each), each))
        args, kwargs = substitute((args, kwargs), tensors.DTYPE_CLASSES, self._wider_name)
        with execution_state.modes(None, execution_state.grad_enabled()):
            wide = spec.function(*args, **kwargs)
            types = iter([each.dtype for each in leaves(narrow, Tensor)])
            return substitute(wide, Tensor, lambda each: self._narrowed(each, next(types)))

    def _widened(self, tensor: Tensor) -> Tensor:
        twin = self._twin_of(tensor)
        return tensor.astype(self.dtype) if twin is None else twin

    def _wider_name(self, dtype: Any) -> Any:
        return tensors.dtype_named(self.dtype) if tensors.name_of_dtype(dtype) in FLOAT_TYPES else dtype

    def _narrowed(self, wide: Tensor, dtype: Any) -> Tensor:
        if not tensors.is_defined(wide) or wide.dtype == dtype:
            return wide
        narrow = wide.astype(dtype)
        self._twins[id(narrow)] = (narrow, wide)
        if list(scan_now([narrow, wide]).bad) == [0]:
            self._overflowed.add(id(narrow))
        return narrow


class _Logarithm:
    """The logarithm of a positive tensor, of one minus it where that is known, and the stable function so far."""

    def __init__(self, value: Tensor, form: str, of_rest: Tensor | None = None) -> None:
        self.value, self.form, self.of_rest = value, form, of_rest


class StableForm(_Twins):
    """Carries the logarithm of a sigmoid, softmax or exp along, to where the program takes a log or a ratio."""

    def __init__(self, places: Collection[Hashable]) -> None:
        super().__init__(places)
        self.forms: list[str] = []  # those that were put in, as the ids of their names

    def run(self, place: Hashable, spec: OpSpec, args: tuple, kwargs: dict) -> Any:
        result = spec.function(*args, **kwargs)
        given = leaves((args, kwargs), Tensor)
        twins = [twin for twin in map(self._twin_of, given) if twin is not None]
        if spec.writes or not isinstance(result, Tensor) or not (twins or place in self._places):
            return result
        stable = self._finished(spec, given, twins, result) if twins else None
        if stable is not None:
            self.was_made = True
            return stable
        twin = self._carried(spec, args, kwargs, twins, result) if twins else _begun(spec.name, given[0], args, kwargs)
        if twin is not None:
            self._twins[id(result)] = (result, twin)
        return result

    def _finished(self, spec: OpSpec, given: list[Tensor], twins: list[_Logarithm], result: Tensor) -> Tensor | None:
        first, last = twins[0], twins[-1]
        if spec.name == "log" and first.form != "exp":
            self.forms.append(first.form)
            return first.value
        if spec.name == "log1p" and first.form == "exp":
            self.forms.append("softplus")
            return F.softplus(first.value)
        if spec.name == "divide" and len(twins) == 2 and first.form == "exp" and last.form in _RATIOS:
            self.forms.append(_RATIOS[last.form])
            return paddle.exp(first.value - last.value)
        is_inverse = spec.name in ("divide", "reciprocal") and last.form == "softplus"
        if is_inverse and _agree(result, paddle.exp(-last.value)):
            self.forms.append("sigmoid")
            return paddle.exp(-last.value)
        return None

    def _carried(self, spec: OpSpec, args: tuple, kwargs: dict, twins: list[_Logarithm], result: Tensor) -> Any:
        twin = twins[0]
        if spec.name in traits.PICKERS | {"reshape", "squeeze", "unsqueeze", "flatten", "transpose"}:
            args, kwargs = substitute((args, kwargs), Tensor, lambda each: getattr(self._twin_of(each), "value", each))
            return _Logarithm(spec.function(*args, **kwargs), twin.form)
        if spec.name == "sum" and twin.form == "exp":
            axis = _axis(args, kwargs, None)
            return _Logarithm(
                paddle.logsumexp(twin.value, None if axis == [] else axis).reshape(result.shape), "logsumexp"
            )
        if spec.name in ("add", "subtract", "scale") and len(twins) == 1 and result.shape == twin.value.shape:
            if twin.of_rest is not None and _agree(result, paddle.exp(twin.of_rest)):
                return _Logarithm(twin.of_rest, "log_sigmoid_of_minus", twin.value)
            if twin.form == "exp" and _agree(result, 1 + paddle.exp(twin.value)):
                return _Logarithm(F.softplus(twin.value), "softplus")
        return None


_RATIOS = {"logsumexp": "softmax", "softplus": "sigmoid"}


def _begun(name: str, given: Tensor, args: tuple, kwargs: dict) -> _Logarithm | None:
    if name == "sigmoid":
        return _Logarithm(F.log_sigmoid(given), "log_sigmoid", F.log_sigmoid(-given))
    if name == "softmax":
        return _Logarithm(F.log_softmax(given, _axis(args, kwargs, -1)), "log_softmax")
    return _Logarithm(given, "exp") if name == "exp" else None


def _axis(args: tuple, kwargs: dict, default: Any) -> Any:
    return args[1] if len(args) > 1 else kwargs.get("axis", kwargs.get("dim", default))


def _agree(result: Tensor, expected: Tensor) -> bool:
    """Whether an op computed what a stable form stands for."""
    ours, theirs = tensors.to_host(result).data, tensors.to_host(expected).data
    return ours.shape == theirs.shape and np.allclose(ours, theirs, 1e-4, 1e-6)
