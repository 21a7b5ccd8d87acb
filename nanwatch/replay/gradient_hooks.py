"""Reports the gradients of traced values, through Paddle's tensor hooks."""

from __future__ import annotations

import functools
import weakref
from typing import Callable

from ..framework import tensors
from ..framework.observers import current
from ..framework.tensors import Tensor
from .graph import Value


class GradientHooks:
    """Owns the gradient hooks of one trace. It calls `on_gradient` with each hooked value and its gradient."""

    def __init__(self, on_gradient: Callable[[Value, Tensor | None], None]) -> None:
        self._on_gradient = on_gradient
        self._values: list[Value] = []
        self._leaf_hooks: list[tuple[Tensor, int]] = []  # each leaf tensor, with the id of its hook

    def add(self, value: Value, tensor: Tensor) -> None:
        """Put a hook on a tensor, unless its value has one already or needs no gradient."""
        if value.hooked or not value.defined or tensor.stop_gradient:
            return
        value.mark_as_hooked()
        index = len(self._values)
        self._values.append(value)
        # The user's graph owns the hook and may outlive the trace, so the hook must not own any part of the trace.
        hook = functools.partial(_run_hook, weakref.ref(self), index)
        hook_id = tensors.add_gradient_hook(tensor, hook)
        if tensor.is_leaf:
            self._leaf_hooks.append((tensor, hook_id))

    def leaf_tensors(self) -> list[Tensor]:
        """Return the leaf tensors that have a hook."""
        return [tensor for tensor, _ in self._leaf_hooks]

    def close(self) -> None:
        """Remove the hooks of the leaf tensors. The others do nothing from now on, and go with their graph."""
        for tensor, hook_id in self._leaf_hooks:
            if tensor.is_leaf and not tensor.stop_gradient:  # otherwise its node may be gone, and Paddle would crash
                tensors.remove_gradient_hook(tensor, hook_id)
        self._leaf_hooks = []
        self._values = []

    def _report(self, index: int, gradient: Tensor | None) -> None:
        if index < len(self._values):  # the list is empty after `close`
            self._on_gradient(self._values[index], gradient)


def _run_hook(reference: weakref.ref[GradientHooks], index: int, gradient: Tensor | None) -> None:
    hooks = reference()
    if hooks is not None and current.observer.on_op is not None:
        hooks._report(index, gradient)
