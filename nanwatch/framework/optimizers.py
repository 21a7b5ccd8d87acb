"""The private state of optimizers and gradient scalers."""

from __future__ import annotations

from typing import Any

import paddle

from .tensors import Tensor

Optimizer = paddle.optimizer.Optimizer


def unwrap(optimizer: Any) -> Any:
    """The Paddle optimizer inside fleet's wrappers, or None if this is no optimizer."""
    for _ in range(8):
        if isinstance(optimizer, Optimizer) and "_accumulators" in vars(optimizer):
            return optimizer
        members = getattr(optimizer, "__dict__", {})
        optimizer = next((members[name] for name in ("_inner_opt", "_optim", "_optimizer") if name in members), None)
    return None


def parameters_of(optimizer: Any) -> list[Any]:
    entries = optimizer._parameter_list or []
    if entries and isinstance(entries[0], dict):
        return [parameter for group in optimizer._param_groups for parameter in group["params"]]
    return list(entries)


def state_of(optimizer: Any) -> dict[tuple[str, str], Any]:
    """Moments and master weights, by (what they are, Paddle's name of their parameter)."""
    # Adam's powers of beta cannot go wrong, and they live on the CPU, which would split the scan over two devices.
    moments = {kind: each for kind, each in optimizer._accumulators.items() if "_pow" not in kind}
    state = {(kind, name): tensor for kind, each in moments.items() for name, tensor in each.items()}
    if not state:  # loaded, and not yet used
        state = {("state", name): tensor for name, tensor in optimizer._accumulators_holder.items()}
    state.update(
        {("master weight", name): tensor for name, tensor in getattr(optimizer, "_master_weights", {}).items()}
    )
    return {key: tensor for key, tensor in state.items() if isinstance(tensor, Tensor)}


def learning_rate(optimizer: Any) -> float | None:
    rate = optimizer._learning_rate
    rate = getattr(rate, "last_lr", rate)
    return None if isinstance(rate, Tensor) else float(rate)


def epsilon(optimizer: Any) -> float | None:
    value = getattr(optimizer, "_epsilon", None)
    return float(value) if isinstance(value, (int, float)) else None


def active_scale(scaler: Any) -> Any:
    """The scale as a tensor, or None if the scaler is off. A scaler may turn itself off inside `scale`."""
    return scaler._scale if scaler._enable else None


def overflows_per_decrease(scaler: Any) -> int:
    return scaler._decr_every_n_nan_or_inf
