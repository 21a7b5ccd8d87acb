"""Reads the private state of optimizers and gradient scalers.

Nothing here asks for a real optimizer's `__dict__`. From Python 3.11 that slows every later use of its attributes, and
Paddle's loop uses about fifteen for each weight.
"""

from __future__ import annotations

import contextlib
from types import MethodType
from typing import Any, Dict, Iterator, NamedTuple

import numpy as np
import paddle
from paddle.optimizer import Optimizer
from paddle.optimizer.lr import LRScheduler

from .tensors import Tensor

# The optimizers whose update can be undone: it writes only the weights, the accumulators and the master weights. They
# go by name, since an older Paddle may lack one.
_UNDOABLE_NAMES = ("SGD", "Momentum", "Adam", "AdamW", "Adadelta", "Adagrad", "Adamax", "Lamb", "RMSProp")
_UNDOABLE_CLASSES = tuple(cls for name, cls in vars(paddle.optimizer).items() if name in _UNDOABLE_NAMES)

# The attributes in which fleet's wrappers keep the optimizer that they wrap.
_INNER_ATTRIBUTES = ("_inner_opt", "_optim", "_optimizer")
_MAX_WRAPPERS = 8

# Tensors of an optimizer's state, by their kind and then by a key that begins with Paddle's name for their parameter.
OptimizerState = Dict[str, Dict[str, Tensor]]

_MASTER_WEIGHT = "master weight"
_BETA_POWER_MARK = "_pow"  # in the name of an accumulator such as Adam's "beta1_pow_acc"


def unwrap(optimizer: Any) -> Any:
    """Return the Paddle optimizer inside fleet's wrappers, or None if this is not an optimizer."""
    if type(optimizer) in _UNDOABLE_CLASSES:  # none of these is a wrapper
        return optimizer
    for _ in range(_MAX_WRAPPERS):
        if isinstance(optimizer, Optimizer) and _has_own_state(optimizer):
            return optimizer
        optimizer = _wrapped_by(optimizer)
    return None


def _has_own_state(optimizer: Optimizer) -> bool:
    """Return whether it has accumulators itself. A wrapper's `__getattr__` would give those of the optimizer inside."""
    try:
        object.__getattribute__(optimizer, "_accumulators")
    except AttributeError:
        return False
    return True


def _wrapped_by(wrapper: Any) -> Any:
    """Return what a wrapper wraps, or None if it is not a wrapper."""
    members = getattr(wrapper, "__dict__", {})
    for name in _INNER_ATTRIBUTES:
        if name in members:
            return members[name]
    return None


def innermost(optimizer: Optimizer) -> Optimizer:
    """Return the optimizer that applies the gradients. LookAhead calls another, and its own "rate" is its alpha."""
    inner = getattr(optimizer, "inner_optimizer", None)
    if isinstance(inner, Optimizer):
        return innermost(inner)
    return optimizer


def _accumulators_of(optimizer: Optimizer) -> OptimizerState:
    """Return the accumulators. The dicts are copies, since another thread may add to them."""
    found = {}
    for each in dict.fromkeys([optimizer, innermost(optimizer)]):
        for kind, by_owner in each._accumulators.copy().items():
            if kind in found:
                kind = f"inner {kind}"
            found[kind] = by_owner.copy()
    return found


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """List the parameters that an optimizer updates. The list may be the optimizer's own, so do not change it."""
    entries = optimizer._parameter_list
    if not entries:
        return []
    if isinstance(entries[0], dict):
        parameters = []
        for group in optimizer._param_groups:
            parameters.extend(group["params"])
        return parameters
    if type(entries) is list:
        return entries
    return list(entries)


def moments_of(optimizer: Optimizer) -> OptimizerState:
    """Return the optimizer's moments. If it has none yet, return the state that it has loaded and not yet used."""
    moments = {}
    for kind, by_owner in _accumulators_of(optimizer).items():
        # Adam's powers of beta cannot go wrong, and they live on the CPU, which would split the scan over two devices.
        if by_owner and _BETA_POWER_MARK not in kind:
            moments[kind] = by_owner
    if moments:
        return moments
    return _loaded_state_of(optimizer)


def _loaded_state_of(optimizer: Optimizer) -> OptimizerState:
    """Return what `set_state_dict` has left for the first update to turn into accumulators."""
    loaded = {}
    for name, value in optimizer._accumulators_holder.items():
        if isinstance(value, np.ndarray):
            loaded[name] = paddle.to_tensor(value)
        elif isinstance(value, Tensor):
            loaded[name] = value
    return {"state": loaded}


def master_weights_of(optimizer: Optimizer) -> OptimizerState:
    """Return the float32 copies that the optimizer keeps of half-precision weights."""
    masters = _master_weights_by_owner(innermost(optimizer)).copy()
    return {_MASTER_WEIGHT: {owner: value for owner, value in masters.items() if isinstance(value, Tensor)}}


def all_state_of(optimizer: Optimizer) -> OptimizerState:
    """Return every accumulator and master weight that the optimizer has made."""
    return {**master_weights_of(optimizer), **_accumulators_of(optimizer)}


def new_accumulator(optimizer: Optimizer, kind: str, parameter: Tensor, tensor: Tensor) -> OptimizerState:
    """Describe what `_add_accumulator` has returned, as `all_state_of` will."""
    if optimizer._name is not None:
        kind = f"{optimizer._name}_{kind}"
    return {kind: {parameter.name: tensor}}


def new_master_weight(parameter: Tensor, tensor: Tensor) -> OptimizerState:
    return {_MASTER_WEIGHT: {parameter.name: tensor}}


def keeps_own_state(optimizer: Optimizer) -> bool:
    """Return whether it is of a kind that keeps its state outside the accumulators."""
    return any(cls.__name__ == "LBFGS" for cls in type(optimizer).__mro__)


def _master_weights_by_owner(optimizer: Optimizer) -> dict[str, Any]:
    return getattr(optimizer, "_master_weights", {})  # a subclass need not call `Optimizer.__init__`, which makes it


def has_scaler(optimizer: Optimizer) -> bool:
    """Return whether a GradScaler has told the optimizer if the gradients overflowed."""
    return optimizer._get_auxiliary_var("found_inf") is not None


def scaler_found_overflow(optimizer: Optimizer) -> bool:
    """Return whether a GradScaler found an overflow. It calls `step` even then, and the optimizer does nothing."""
    found = optimizer._get_auxiliary_var("found_inf")
    if isinstance(found, Tensor):
        return bool(found.numpy().any())
    return bool(found)


def learning_rate(optimizer: Optimizer) -> float | None:
    """Return the present learning rate, or None if it is a tensor."""
    rate = innermost(optimizer)._learning_rate
    rate = getattr(rate, "last_lr", rate)  # it may be a scheduler
    if isinstance(rate, Tensor):
        return None
    return float(rate)


def rate_multiple_of(weight: Tensor) -> float:
    """Return the multiple of the optimizer's rate that a weight has from its `ParamAttr` or its parameter group."""
    attributes = getattr(weight, "optimize_attr", None)
    if not isinstance(attributes, dict):
        return 1.0
    multiple = _plain_number(attributes.get("learning_rate"))
    if multiple is None:
        return 1.0
    return multiple


class _ScaledSchedule(LRScheduler):
    """Stands in for a scheduler during one update, and gives a multiple of its rate."""

    def __init__(self, schedule: LRScheduler, factor: float) -> None:
        self._schedule = schedule
        self._factor = factor

    def __call__(self) -> float:
        return self._schedule() * self._factor

    def __getattr__(self, name: str) -> Any:
        return getattr(self._schedule, name)

    def state_dict(self) -> dict[str, Any]:
        return self._schedule.state_dict()

    def step(self, *args: Any, **kwargs: Any) -> None:
        self._schedule.step(*args, **kwargs)


@contextlib.contextmanager
def scaled_rate(optimizer: Optimizer, factor: float) -> Iterator[None]:
    """Multiply the learning rate for the length of the block. The schedule, and what a checkpoint holds, stay as is."""
    optimizer = innermost(optimizer)
    rate = optimizer._learning_rate
    if isinstance(rate, LRScheduler):
        optimizer._learning_rate = _ScaledSchedule(rate, factor)
        try:
            yield
        finally:
            optimizer._learning_rate = rate
    else:
        optimizer.set_lr(rate * factor)
        try:
            yield
        finally:
            optimizer.set_lr(rate)


def epsilon(optimizer: Optimizer) -> float | None:
    """Return the optimizer's epsilon, or None if it has none that is a plain number."""
    return _plain_number(getattr(innermost(optimizer), "_epsilon", None))


class Settings(NamedTuple):
    """The settings of an optimizer that can make training unstable. Each is None if it is not a plain number."""

    learning_rate: float | None
    momentum: float | None
    weight_decay: float | None  # only one of which each update subtracts the product with the rate and the weight


def settings_of(optimizer: Optimizer) -> Settings:
    inner = innermost(optimizer)
    momentum = None
    decay = None
    if isinstance(inner, paddle.optimizer.Momentum):
        momentum = inner._momentum
        decay = inner._regularization_coeff
    elif isinstance(inner, paddle.optimizer.AdamW):
        decay = inner._weight_decay
    elif isinstance(inner, paddle.optimizer.SGD) and isinstance(inner.regularization, paddle.regularizer.L2Decay):
        decay = inner.regularization._coeff
    return Settings(learning_rate(inner), _plain_number(momentum), _plain_number(decay))


def _plain_number(value: Any) -> float | None:
    if isinstance(value, (int, float)):
        return float(value)
    return None


def scale_of(scaler: Any) -> Any:
    """Return the loss scale as a tensor, or None if the scaler is off. A scaler may turn itself off inside `scale`."""
    if not scaler._enable:
        return None
    return scaler._scale


def set_scale(scaler: Any, scale: float) -> None:
    scaler._scale = paddle.full_like(scaler._scale, scale)


def overflows_per_decrease(scaler: Any) -> int:
    """Return how many overflows it takes before the scaler lowers its scale."""
    return scaler._decr_every_n_nan_or_inf


class WrittenState(NamedTuple):
    """All that an update changes besides the weights."""

    moments: list[Tensor]  # and master weights
    powers: list[Tensor]  # of beta: single numbers, which Adam keeps on the CPU


def written_by_update(optimizer: Optimizer, parameters: int) -> WrittenState | None:
    """Return what an update of so many parameters writes. None if that is not known, or does not exist yet."""
    if not _has_known_update(optimizer):
        return None
    accumulators = optimizer._accumulators
    if type(optimizer) is not paddle.optimizer.SGD:  # which has no accumulators
        parameters_with_state = min(map(len, accumulators.values()), default=0)
        if parameters_with_state < parameters:
            return None
    moments = list(_master_weights_by_owner(optimizer).values())
    powers = []
    for kind, by_owner in accumulators.items():
        if _BETA_POWER_MARK in kind:
            powers.extend(by_owner.values())
        else:
            moments.extend(by_owner.values())
    return WrittenState(moments, powers)


def _has_known_update(optimizer: Optimizer) -> bool:
    """Return whether it is of a known class, and no subclass, and updates the weights in that class's usual way."""
    cls = type(optimizer)
    if cls not in _UNDOABLE_CLASSES:
        return False
    if optimizer.step != MethodType(cls.step, optimizer):  # it has been given a `step` of its own
        return False
    return not getattr(optimizer, "_use_multi_tensor", False)
