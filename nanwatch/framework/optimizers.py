"""The private state of optimizers and gradient scalers.

Nothing here asks for a real optimizer's `__dict__`. From Python 3.11 that slows every later use of its attributes, and
Paddle's loop has some fifteen for each weight.
"""

from __future__ import annotations

from types import MethodType
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle.optimizer import Optimizer

from .tensors import Tensor


def unwrap(optimizer: Any) -> Any:
    """The Paddle optimizer inside fleet's wrappers, or None if this is no optimizer."""
    if type(optimizer) in _KNOWN:  # none of these is a wrapper
        return optimizer
    for _ in range(8):
        if isinstance(optimizer, Optimizer) and _has_own_state(optimizer):
            return optimizer
        members = getattr(optimizer, "__dict__", {})
        optimizer = next((members[name] for name in ("_inner_opt", "_optim", "_optimizer") if name in members), None)
    return None


def _has_own_state(optimizer: Optimizer) -> bool:
    """A wrapper's `__getattr__` would give that of the optimizer inside."""
    try:
        object.__getattribute__(optimizer, "_accumulators")
    except AttributeError:
        return False
    return True


def _is_plainly_one_of(optimizer: Optimizer, classes: tuple[type, ...]) -> bool:
    """It is no subclass, and has not been given a `step` of its own."""
    return type(optimizer) in classes and optimizer.step == MethodType(type(optimizer).step, optimizer)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    entries = optimizer._parameter_list or []
    if entries and isinstance(entries[0], dict):
        return [parameter for group in optimizer._param_groups for parameter in group["params"]]
    return entries if type(entries) is list else list(entries)


class StateTensor(NamedTuple):
    """One tensor of an optimizer's state."""

    kind: str
    owner: str  # begins with Paddle's name for its parameter
    tensor: Tensor


def moments_of(optimizer: Optimizer) -> list[StateTensor]:
    """List the optimizer's moments, those too that have been loaded and not yet used."""
    found = []
    for kind, by_owner in optimizer._accumulators.items():
        # Adam's powers of beta cannot go wrong, and they live on the CPU, which would split the scan over two devices.
        if "_pow" not in kind:
            found += [StateTensor(kind, owner, tensor) for owner, tensor in by_owner.items()]
    for name, value in () if found else optimizer._accumulators_holder.items():
        if isinstance(value, (Tensor, np.ndarray)):
            found.append(
                StateTensor("state", name, paddle.to_tensor(value) if isinstance(value, np.ndarray) else value)
            )
    return found


def master_weights_of(optimizer: Optimizer) -> list[StateTensor]:
    """List the float32 copies that the optimizer keeps of half-precision weights."""
    masters = getattr(optimizer, "_master_weights", {})
    return [StateTensor("master weight", owner, each) for owner, each in masters.items() if isinstance(each, Tensor)]


def has_scaler(optimizer: Optimizer) -> bool:
    return optimizer._get_auxiliary_var("found_inf") is not None


def scaler_found_overflow(optimizer: Optimizer) -> bool:
    """A GradScaler calls `step` even then, and the optimizer does nothing."""
    found = optimizer._get_auxiliary_var("found_inf")
    return bool(found.numpy().any() if isinstance(found, Tensor) else found)


def learning_rate(optimizer: Optimizer) -> float | None:
    rate = optimizer._learning_rate
    rate = getattr(rate, "last_lr", rate)
    return None if isinstance(rate, Tensor) else float(rate)


def epsilon(optimizer: Optimizer) -> float | None:
    value = getattr(optimizer, "_epsilon", None)
    return float(value) if isinstance(value, (int, float)) else None


def scale_of(scaler: Any) -> Any:
    """The scale as a tensor, or None if the scaler is off. A scaler may turn itself off inside `scale`."""
    return scaler._scale if scaler._enable else None


def overflows_per_decrease(scaler: Any) -> int:
    return scaler._decr_every_n_nan_or_inf


_kinds = paddle.optimizer
_KNOWN = (
    _kinds.SGD,
    _kinds.Momentum,
    _kinds.Adam,
    _kinds.AdamW,
    _kinds.Adadelta,
    _kinds.Adagrad,
    _kinds.Adamax,
    _kinds.Lamb,
    _kinds.RMSProp,
)


class Written(NamedTuple):
    """All that an update changes beside the weights."""

    moments: list[Tensor]  # and master weights
    powers: list[Tensor]  # of beta: single numbers, which Adam keeps on the CPU


def written_by_update(optimizer: Optimizer, parameters: int) -> Written | None:
    """For an update of so many parameters. None if that is not known, or not yet there."""
    if not _is_plainly_one_of(optimizer, _KNOWN) or getattr(optimizer, "_use_multi_tensor", False):
        return None
    groups = optimizer._accumulators
    if type(optimizer) is not _kinds.SGD and min(map(len, groups.values()), default=0) < parameters:
        return None
    written = Written(list(getattr(optimizer, "_master_weights", {}).values()), [])
    for kind, by_owner in groups.items():
        (written.powers if "_pow" in kind else written.moments).extend(by_owner.values())
    return written
