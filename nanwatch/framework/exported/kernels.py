"""Finds the function in `paddle._C_ops` for an op of a program, and calls it."""

from __future__ import annotations

from typing import Any, Sequence

import paddle
from paddle import _C_ops

from ...core import traits
from .program import Instruction
from .signatures import signatures


def kernel_of(instruction: Instruction) -> str | None:
    """Name the op that gives the same results in new tensors. Return None unless there is one that only computes."""
    name = instruction.name
    if name == "sync_batch_norm_" and instruction.attributes.get("is_test"):  # it then talks to no other rank
        return "batch_norm"
    for candidate in (name.rstrip("_"), name):
        if candidate in signatures() and hasattr(_C_ops, candidate) and traits.is_safe_to_load(candidate):
            return candidate
    return None


def call_kernel(name: str, arguments: Sequence[Any]) -> Any:
    """Run an op with the arguments that the header lists."""
    if name in ("argmax", "argmin"):  # their bindings take other arguments than the header's, and abort on those
        x, axis, keepdim, flatten, dtype = arguments
        if flatten:
            axis = None
        return getattr(paddle, name)(x, axis, keepdim, dtype)
    return getattr(_C_ops, name)(*arguments)
