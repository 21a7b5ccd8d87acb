"""Tries an op in a child process before its first call in this one.

Paddle aborts the process at some calls that do not fit an op's binding, and the bindings change between versions.
"""

from __future__ import annotations

import contextlib
import time
from typing import Any, Sequence

import paddle

from ...core.arrays import Array
from ...core.calls import DType, Here
from ...core.child import ChildFailed, call_in_child
from ...core.trees import substitute
from ...messages import say
from .. import tensors
from ..observers import unobserved
from .kernels import call_kernel
from .program import CannotInterpret
from .tested_ops import TESTED_OPS, TESTED_VERSION

_PATIENCE_SECONDS = 120

_failures: dict[str, str | None] = {}  # how each rehearsed op ended its child process, or None if it did not
_times: list[tuple[float, float]] = []  # when each rehearsal began and ended


def rehearse(name: str, arguments: Sequence[Any]) -> None:
    """Raise CannotInterpret if a call of this op could end the process."""
    if name in TESTED_OPS and paddle.__version__.startswith(TESTED_VERSION):
        return
    if name not in _failures:
        began = time.monotonic()
        _failures[name] = _failure_in_child(name, arguments)
        _times.append((began, time.monotonic()))
    if _failures[name] is not None:
        raise CannotInterpret(say("unknown.exported_op_failed", op=name, error=_failures[name]))


def seconds_spent_since(start: float) -> float:
    """Return how long the rehearsals since a time of `time.monotonic` took. Time limits leave that out."""
    return sum(ended - began for began, ended in _times if began >= start)


def _failure_in_child(name: str, arguments: Sequence[Any]) -> str | None:
    with unobserved():
        kinds = (tensors.Tensor, *tensors.DTYPE_CLASSES, *tensors.PLACE_CLASSES)
        portable = substitute(list(arguments), kinds, _to_portable)
    try:
        call_in_child(_try_op, name, portable, paddle.get_device(), patience=_PATIENCE_SECONDS)
    except ChildFailed as failure:
        return str(failure)
    return None


def _to_portable(argument: Any) -> Any:
    if isinstance(argument, tensors.Tensor):
        return tensors.to_host(argument)
    if isinstance(argument, tensors.DTYPE_CLASSES):
        return DType(tensors.name_of_dtype(argument))
    return Here()


def _try_op(name: str, portable: list[Any], device: str) -> None:
    """Run an op, in the child. An exception does no harm, so it is left to the real call."""

    def restore(argument: Any) -> Any:
        if isinstance(argument, Array):
            return tensors.from_host(argument, device)
        if isinstance(argument, DType):
            return tensors.dtype_named(argument.name)
        return tensors.place_named(device)

    paddle.set_device(device)
    arguments = substitute(portable, (Array, DType, Here), restore)
    with contextlib.suppress(Exception):
        call_kernel(name, arguments)
