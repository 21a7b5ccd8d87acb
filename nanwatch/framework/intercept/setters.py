"""Shows the observer, as ops, the ways to give a tensor new values that run no op of Paddle's."""

from __future__ import annotations

import inspect
from typing import Any, Callable

from ..observers import current
from ..ops import OpSpec, observed
from ..patches import Patches
from ..tensors import Tensor, gradient_of

SET_DATA = "set_data_"  # the op that stands for `tensor.data = value`


def intercept_setters(patches: Patches) -> None:
    """Patch the setters of `grad` and `data`, and the methods behind `Tensor.apply` and `Tensor.apply_`."""
    _intercept_grad_setter(patches)
    _intercept_data_setter(patches)
    if hasattr(Tensor, "_apply_"):  # Paddle 2.6 has no `apply`
        _intercept_apply(patches)


def _intercept_grad_setter(patches: Patches) -> None:
    """Show `weight.grad = value`, which copies in C++, by making the same copy with an op first."""
    descriptor = inspect.getattr_static(Tensor, "grad")
    observed_copy = Tensor.copy_

    def assign(tensor: Tensor, value: Any) -> None:
        if current.observer.on_op is not None and isinstance(value, Tensor) and value.is_dense():
            gradient = gradient_of(tensor)
            if gradient is None or gradient.shape != value.shape or gradient.dtype != value.dtype:
                descriptor.__set__(tensor, value)  # makes a gradient to copy into
                gradient = gradient_of(tensor)
            if gradient is not None and gradient.is_dense():
                observed_copy(gradient, value, True)
        descriptor.__set__(tensor, value)

    patches.set(Tensor, "grad", property(descriptor.__get__, assign, doc=descriptor.__doc__))


def _intercept_data_setter(patches: Patches) -> None:
    """Show `tensor.data = value`, which gives the tensor the other's memory in C++."""
    descriptor = inspect.getattr_static(Tensor, "data")
    assign = observed(OpSpec("assign", "Tensor", SET_DATA, descriptor.__set__, writes=(0,)))
    patches.set(Tensor, "data", property(descriptor.__get__, assign, doc=descriptor.__doc__))


def _intercept_apply(patches: Patches) -> None:
    """Split `tensor.apply(function)` and `apply_` into the call of the function, and one op that takes its result.

    Paddle calls the function from C++. `apply_` then does what the setter of `data` does.
    """
    paddles_apply = Tensor._apply
    paddles_apply_in_place = Tensor._apply_

    def set_data(tensor: Tensor, value: Tensor) -> Tensor:
        return paddles_apply_in_place(tensor, lambda _: value)

    def make_alias(value: Tensor) -> Tensor:
        return paddles_apply(value, lambda same: same)

    set_data_op = observed(OpSpec("assign", "Tensor", SET_DATA, set_data, writes=(0,)))
    alias_op = observed(OpSpec("assign", "Tensor", "_apply", make_alias))

    def apply_in_place(tensor: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        return set_data_op(tensor, function(tensor))

    def apply(tensor: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        return alias_op(function(tensor))

    patches.set(Tensor, "_apply_", apply_in_place)
    patches.set(Tensor, "_apply", apply)
