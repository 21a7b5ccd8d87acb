"""Defines the changes that a replay can make to a step, to learn whether they would have kept it finite."""

from __future__ import annotations

from typing import Any, Callable, Collection, Hashable, NamedTuple, Sequence

import numpy as np
import paddle
import paddle.nn.functional as F

from ..core import traits
from ..core.arrays import FLOAT_TYPES, HALF_TYPES, Array
from ..core.trees import leaves, substitute
from ..framework import execution_state, tensors
from ..framework.ops import OpSpec
from ..framework.tensors import Tensor
from ..scan.choose import scan_now
from .graph import Op, Value
from .indices import Precedent, index_positions, is_integer


class StepChange:
    """Describes how a replay differs from the real step. This base class changes nothing.

    A `place` is an `Op.place`: an op's name, and where the program calls it.
    """

    was_made = False  # whether the replay came to anything that it changes

    def change_input(self, tensor: Tensor) -> Tensor:
        """Return what the replay uses for a tensor that enters the step from outside."""
        return tensor

    def allows(self, op: Op, inputs: Sequence[Tensor]) -> bool:
        """Return whether it is safe to run the op on its inputs as they are after the change."""
        return True

    def run(self, place: Hashable, spec: OpSpec, args: tuple, kwargs: dict) -> Any:
        """Run one op of the replay, and return its result."""
        return spec.function(*args, **kwargs)


class WithoutSamples(StepChange):
    """Leaves some samples out of the batch.

    Args:
        positions: The rows to leave out.
        size: The number of rows in the batch.
        batch: The ids of the batch's tensors.
        keeps_size: Whether another sample takes the place of each, for a step that cannot run with fewer.
        ops: The ops of the unchanged step.
    """

    def __init__(
        self, positions: Sequence[int], size: int, batch: Collection[int], keeps_size: bool, ops: Sequence[Op]
    ) -> None:
        self._rows = _rows_without(positions, size, keeps_size)
        self._size = size
        self._batch = batch
        self._changed_ids: set[int] = set()
        self._ops_with_changed_integers: set[Op] = set()
        self._precedents: dict[Hashable, list[Precedent]] = {}
        for op in ops:
            if index_positions(op):
                self._precedents.setdefault(op.place, []).append(Precedent(op))

    def change_input(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._batch or list(tensor.shape[:1]) != [self._size]:
            return tensor
        self.was_made = True
        self._changed_ids.add(id(tensor))
        whole = tensors.to_host(tensor)
        selected = Array(whole.data[self._rows], whole.dtype)
        return tensors.from_host(selected, tensors.device_of(tensor), needs_gradient=not tensor.stop_gradient)

    def allows(self, op: Op, inputs: Sequence[Tensor]) -> bool:
        changed = [position for position, value in enumerate(op.inputs) if self._holds_changed_integers(value)]
        if changed:
            self._ops_with_changed_integers.add(op)
        if not index_positions(op):
            return True
        shapes = [value.shape for value in op.inputs]
        new_integers = {position: tensors.to_host(inputs[position]).data for position in changed}
        precedents = self._precedents.get(op.place, ())
        return any(precedent.covers(shapes, new_integers) for precedent in precedents)

    def _holds_changed_integers(self, value: Value) -> bool:
        """Return whether a value is a changed integer tensor of the batch, or integers computed from one."""
        is_changed = id(value.original) in self._changed_ids or value.producer in self._ops_with_changed_integers
        return is_changed and is_integer(value)


def _rows_without(positions: Sequence[int], size: int, keeps_size: bool) -> list[int]:
    """List the rows of the original batch that make up the changed one."""
    other_rows = [row for row in range(size) if row not in positions]
    if not keeps_size:
        return other_rows
    rows = []
    for row in range(size):
        if row in positions:
            rows.append(other_rows[row % len(other_rows)])
        else:
            rows.append(row)
    return rows


class Nudge(StepChange):
    """Moves input `index` of one op away from the edge of the op's domain."""

    def __init__(self, place: Hashable, index: int, move: Callable[[Tensor], Tensor]) -> None:
        self._place = place
        self._index = index
        self._move = move

    def run(self, place: Hashable, spec: OpSpec, args: tuple, kwargs: dict) -> Any:
        if place != self._place:
            return spec.function(*args, **kwargs)
        self.was_made = True
        # A tensor that is passed twice counts as one input.
        inputs_by_id = {id(tensor): tensor for tensor in leaves((args, kwargs), Tensor)}
        target = list(inputs_by_id.values())[self._index]
        args, kwargs = _with_tensors_replaced(args, kwargs, {id(target): self._move(target)})
        result = spec.function(*args, **kwargs)
        if spec.is_in_place:
            return paddle.assign(result, target)
        return result


class Bounded(StepChange):
    """Clips the result of one op to a range."""

    def __init__(self, place: Hashable, low: float, high: float | None) -> None:
        self._place = place
        self._low = low
        self._high = high

    def run(self, place: Hashable, spec: OpSpec, args: tuple, kwargs: dict) -> Any:
        result = spec.function(*args, **kwargs)
        if place != self._place or spec.writes:
            return result
        self.was_made = True
        return result.clip(self._low, self._high)


def _with_tensors_replaced(args: tuple, kwargs: dict, replacements: dict[int, Tensor]) -> tuple[tuple, dict]:
    """Return the arguments of an op, with a replacement for each tensor whose id is a key of `replacements`."""
    return substitute((args, kwargs), Tensor, lambda tensor: replacements.get(id(tensor), tensor))


class FiniteMasks(StepChange):
    """Gives the ops at some places a very negative finite number in place of each -Inf."""

    def __init__(self, places: Collection[Hashable], number: float) -> None:
        self._places = places
        self._number = number

    def run(self, place: Hashable, spec: OpSpec, args: tuple, kwargs: dict) -> Any:
        if place in self._places and not spec.writes:
            args, kwargs = substitute((args, kwargs), Tensor, self._bounded)
        return spec.function(*args, **kwargs)

    def _bounded(self, tensor: Tensor) -> Tensor:
        readings = scan_now([tensor])
        if not any(counts.neginf for counts in readings.bad.values()):
            return tensor
        self.was_made = True
        return paddle.where(tensor < self._number, paddle.full_like(tensor, self._number), tensor)


class _SecondForms:
    """Keeps a second form of some results. The program gets the usual one, and a later op may use the second."""

    def __init__(self) -> None:
        # Each result is kept too, so that no other tensor gets its id.
        self._by_id: dict[int, tuple[Tensor, Any]] = {}

    def remember(self, result: Tensor, second_form: Any) -> None:
        self._by_id[id(result)] = (result, second_form)

    def of(self, tensor: Tensor) -> Any:
        """Return the second form of a tensor, or None if it has none."""
        if id(tensor) not in self._by_id:
            return None
        _, second_form = self._by_id[id(tensor)]
        return second_form


class WiderType(StepChange):
    """Runs the ops at some places in a type that is wider than `dtype`.

    The ops after them run in it too, for as long as their input overflows the narrow type.
    """

    def __init__(self, places: Collection[Hashable], dtype: str) -> None:
        self.dtype = "float32" if dtype in HALF_TYPES else "float64"  # the wider type
        self._places = places
        self._wide_forms = _SecondForms()
        self._overflowed_ids: set[int] = set()  # of the results that are finite only in their wide form

    def run(self, place: Hashable, spec: OpSpec, args: tuple, kwargs: dict) -> Any:
        inputs = leaves((args, kwargs), Tensor)
        floats = [tensor for tensor in inputs if tensors.is_defined(tensor) and tensors.is_float(tensor)]
        is_wanted = place in self._places or any(id(tensor) in self._overflowed_ids for tensor in floats)
        if not is_wanted or not floats or spec.writes:
            return spec.function(*args, **kwargs)
        self.was_made = True

        narrow_result = spec.function(*args, **kwargs)  # run only to learn the types of the results
        narrow_dtypes = [tensor.dtype for tensor in leaves(narrow_result, Tensor)]
        remaining_dtypes = iter(narrow_dtypes)

        widened = {id(tensor): self._widened(tensor) for tensor in floats}
        args, kwargs = _with_tensors_replaced(args, kwargs, widened)
        args, kwargs = substitute((args, kwargs), tensors.DTYPE_CLASSES, self._wider_dtype)
        with execution_state.modes(None, execution_state.grad_enabled()):  # mixed precision would cast them back
            wide_result = spec.function(*args, **kwargs)
            return substitute(wide_result, Tensor, lambda wide: self._narrowed(wide, next(remaining_dtypes)))

    def _widened(self, tensor: Tensor) -> Tensor:
        wide = self._wide_forms.of(tensor)
        if wide is not None:
            return wide
        return tensor.astype(self.dtype)

    def _wider_dtype(self, dtype: Any) -> Any:
        """Return what replaces a dtype among an op's arguments."""
        if tensors.name_of_dtype(dtype) in FLOAT_TYPES:
            return tensors.dtype_named(self.dtype)
        return dtype

    def _narrowed(self, wide: Tensor, dtype: Any) -> Tensor:
        """Cast a result back to the type that the program expects, and remember its wide form."""
        if not tensors.is_defined(wide) or wide.dtype == dtype:
            return wide
        narrow = wide.astype(dtype)
        self._wide_forms.remember(narrow, wide)
        bad = scan_now([narrow, wide]).bad
        only_narrow_is_bad = 0 in bad and 1 not in bad
        if only_narrow_is_bad:
            self._overflowed_ids.add(id(narrow))
        return narrow


# The ops that only select or rearrange elements. They can be applied to a logarithm as well.
_REARRANGING_OPS = traits.PICKERS | {"reshape", "squeeze", "unsqueeze", "flatten", "transpose"}
# The function that `exp(x) / y` stands for, by the form of `log(y)`.
_RATIO_FORMS = {"logsumexp": "softmax", "softplus": "sigmoid"}
_RELATIVE_TOLERANCE = 1e-4
_ABSOLUTE_TOLERANCE = 1e-6


class _Logarithm(NamedTuple):
    """Holds the logarithm of a positive tensor `p`, computed in a numerically stable way."""

    value: Tensor
    form: str  # the stable function that computed it, or "exp" if it is simply the input of `exp`
    of_complement: Tensor | None = None  # `log(1 - p)`, where that is known


class StableForm(StepChange):
    """Replaces a formula such as `log(sigmoid(x))` with its numerically stable form.

    It computes the logarithm of each sigmoid, softmax or exp at some places. It carries that through the following ops,
    up to where the program takes a log or a ratio.
    """

    def __init__(self, places: Collection[Hashable]) -> None:
        self.forms: list[str] = []  # the stable forms that were used, as they are named in message ids
        self._places = places
        self._logarithms = _SecondForms()

    def run(self, place: Hashable, spec: OpSpec, args: tuple, kwargs: dict) -> Any:
        result = spec.function(*args, **kwargs)
        if spec.writes or not isinstance(result, Tensor):
            return result
        inputs = leaves((args, kwargs), Tensor)
        logarithms = self._logarithms_of(inputs)

        logarithm = None
        if logarithms:
            stable_result = self._stable_result(spec.name, logarithms, result)
            if stable_result is not None:
                self.was_made = True
                return stable_result
            logarithm = self._next_logarithm(spec, args, kwargs, logarithms, result)
        elif place in self._places:
            logarithm = _first_logarithm(spec.name, inputs[0], args, kwargs)
        if logarithm is not None:
            self._logarithms.remember(result, logarithm)
        return result

    def _logarithms_of(self, inputs: list[Tensor]) -> list[_Logarithm]:
        """List the logarithms of those inputs that have one."""
        found = [self._logarithms.of(tensor) for tensor in inputs]
        return [logarithm for logarithm in found if logarithm is not None]

    def _stable_result(self, name: str, logarithms: list[_Logarithm], result: Tensor) -> Tensor | None:
        """Compute an op's result in a stable way, if the op ends a known formula."""
        first = logarithms[0]
        last = logarithms[-1]
        if name == "log" and first.form != "exp":  # log(sigmoid(x)), log(softmax(x)), ...
            self.forms.append(first.form)
            return first.value
        if name == "log1p" and first.form == "exp":  # log1p(exp(x))
            self.forms.append("softplus")
            return F.softplus(first.value)
        if name == "divide" and len(logarithms) == 2 and first.form == "exp" and last.form in _RATIO_FORMS:
            self.forms.append(_RATIO_FORMS[last.form])
            return paddle.exp(first.value - last.value)
        if name in ("divide", "reciprocal") and last.form == "softplus":  # perhaps 1 / (1 + exp(x))
            inverse = paddle.exp(-last.value)
            if _are_close(result, inverse):
                self.forms.append("sigmoid")
                return inverse
        return None

    def _next_logarithm(
        self, spec: OpSpec, args: tuple, kwargs: dict, logarithms: list[_Logarithm], result: Tensor
    ) -> _Logarithm | None:
        """Compute the logarithm of an op's result from those of its inputs, if the op continues a known formula."""
        logarithm = logarithms[0]
        if spec.name in _REARRANGING_OPS:
            args, kwargs = substitute((args, kwargs), Tensor, self._logarithm_or_itself)
            return _Logarithm(spec.function(*args, **kwargs), logarithm.form)
        if spec.name == "sum" and logarithm.form == "exp":
            axis = _axis_argument(args, kwargs, default=None)
            if axis == []:  # how the op says "all axes"
                axis = None
            total = paddle.logsumexp(logarithm.value, axis)
            return _Logarithm(total.reshape(result.shape), "logsumexp")
        is_shift = spec.name in ("add", "subtract", "scale") and len(logarithms) == 1
        if is_shift and result.shape == logarithm.value.shape:
            complement = logarithm.of_complement
            if complement is not None and _are_close(result, paddle.exp(complement)):  # 1 - sigmoid(x)
                return _Logarithm(complement, "log_sigmoid_of_minus", logarithm.value)
            if logarithm.form == "exp" and _are_close(result, 1 + paddle.exp(logarithm.value)):  # 1 + exp(x)
                return _Logarithm(F.softplus(logarithm.value), "softplus")
        return None

    def _logarithm_or_itself(self, tensor: Tensor) -> Any:
        logarithm = self._logarithms.of(tensor)
        if logarithm is None:
            return tensor
        return logarithm.value


def _first_logarithm(name: str, x: Tensor, args: tuple, kwargs: dict) -> _Logarithm | None:
    """Compute the logarithm of a sigmoid, softmax or exp from its input `x`."""
    if name == "sigmoid":
        return _Logarithm(F.log_sigmoid(x), "log_sigmoid", F.log_sigmoid(-x))
    if name == "softmax":
        axis = _axis_argument(args, kwargs, default=-1)
        return _Logarithm(F.log_softmax(x, axis), "log_softmax")
    if name == "exp":
        return _Logarithm(x, "exp")
    return None


def _axis_argument(args: tuple, kwargs: dict, default: Any) -> Any:
    """Return the axis of an op that takes it as its second argument."""
    if len(args) > 1:
        return args[1]
    if "axis" in kwargs:
        return kwargs["axis"]
    return kwargs.get("dim", default)


def _are_close(result: Tensor, expected: Tensor) -> bool:
    """Return whether an op computed what a stable form stands for."""
    result_data = tensors.to_host(result).data
    expected_data = tensors.to_host(expected).data
    if result_data.shape != expected_data.shape:
        return False
    return np.allclose(result_data, expected_data, rtol=_RELATIVE_TOLERANCE, atol=_ABSOLUTE_TOLERANCE)
