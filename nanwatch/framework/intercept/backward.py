"""Hands each backward pass, and each call of `paddle.grad`, to the thread's observer."""

from __future__ import annotations

import functools
from typing import Any, Callable

from paddle.base import core

from ..observers import current
from ..ops import OpSpec, observed
from ..patches import Patches
from ..tensors import Tensor

GRAD = "grad"  # `paddle.grad` runs a whole graph, and counts as one op


def intercept_backward(patches: Patches) -> None:
    """Make `Tensor.backward` and `paddle.autograd.backward` go to the observer's `on_backward`."""
    patches.wrap(core.eager, "run_backward", _around_backward)


def _around_backward(run_backward: Callable[..., Any], roots: Any, seeds: Any, retain_graph: Any, *rest: Any) -> Any:
    __tracebackhide__ = True
    handler = current.observer.on_backward
    run = functools.partial(run_backward, roots, seeds, retain_graph, *rest)
    if handler is None:
        return run()
    return handler(run, _as_list(roots), _as_list(seeds), bool(retain_graph))


def _as_list(tensors: Any) -> list[Tensor]:
    if tensors is None:
        return []
    if isinstance(tensors, (list, tuple)):
        return list(tensors)
    return [tensors]


def intercept_grad(patches: Patches) -> None:
    """Show `paddle.grad` to the observer as an op."""
    spec = OpSpec("grad", "python", GRAD, core.eager.run_partial_grad)
    patches.set(core.eager, "run_partial_grad", observed(spec))
