"""Loads a sample again, to check that its index leads to what was in the batch.

A data set may give a random other sample when one fails to load, or may have shuffled its list since. Either can happen
in a worker process, where nanwatch cannot see it.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
import re
import weakref
from typing import Any

import numpy as np

from ..core.interruptions import is_interruption
from ..core.trees import leaves
from ..framework import execution_state, loaders, tensors
from ..framework.data_sets import Located
from ..framework.tensors import Tensor

_TRIES = 3  # for a data set with random transforms
_CALLS_ITSELF = re.compile(r"\bself\s*(\[|\.__getitem__\()")
_PARTS = (Tensor, np.ndarray, np.number, int, float)


class _Replaced(BaseException):
    """The data set asked itself for another sample."""


def may_replace_samples(data_set: Any) -> bool:
    """Return whether the data set's `__getitem__` calls itself."""
    for cls in type(data_set).__mro__:
        with contextlib.suppress(KeyError, OSError, TypeError):  # it has no such method, or no source
            if _CALLS_ITSELF.search(inspect.getsource(vars(cls)["__getitem__"])):
                return True
    return False


def doubt_after_reload(located: Located, loaded: loaders.Batch, position: int) -> str | None:
    """Return None if the key gives the batch's sample again, and else "replaced", "differs" or "varies"."""
    row = _row_of(loaded, position)
    is_mixed = located.record.is_mixed
    is_non_finite = _has_non_finite(row)
    with execution_state.random_state_kept():
        for _ in range(_TRIES):
            try:
                parts = [_as_array(part) for part in leaves(_load(located.data_set, located.key), _PARTS)]
            except _Replaced:
                return "replaced"
            except Exception as error:
                if is_interruption(error):
                    raise
                return "differs"
            if _has_other_class(row, parts) and not is_mixed:
                return "differs"
            if is_non_finite and _has_non_finite(parts):
                return None
            if not is_non_finite and row and all(_is_among(part, parts) for part in row):
                return None
    if is_non_finite:
        return "differs"
    return "varies"


def _load(data_set: Any, key: Any) -> Any:
    """Load a sample from a shallow copy of the data set. Raise _Replaced if that asks itself for another."""

    def refuse(self: Any, key: Any) -> None:
        raise _Replaced

    cls = type(data_set)
    duplicate = copy.copy(data_set)
    duplicate.__class__ = type(cls.__name__, (cls,), {"__getitem__": refuse, "__slots__": ()})
    return cls.__getitem__(duplicate, key)


def _row_of(loaded: loaders.Batch, position: int) -> list[np.ndarray]:
    """List one sample's part of each tensor of the batch that is still alive."""
    row = []
    for reference in leaves(loaded.content, weakref.ref):
        tensor = reference()
        if tensor is not None and list(tensor.shape[:1]) == [len(loaded.indices or ())]:
            row.append(np.asarray(tensors.to_host(tensor).data[position]))
    return row


def _as_array(part: Any) -> np.ndarray:
    if isinstance(part, Tensor):
        return tensors.to_host(part).data
    return np.asarray(part)


def _has_non_finite(parts: list[np.ndarray]) -> bool:
    return any(part.dtype.kind == "f" and not np.isfinite(part).all() for part in parts)


def _is_among(part: np.ndarray, others: list[np.ndarray]) -> bool:
    numeric = [other for other in others if other.dtype.kind in "biuf" and other.size == part.size]
    return any(np.array_equal(part.ravel(), other.astype(part.dtype).ravel()) for other in numeric)


def _has_other_class(row: list[np.ndarray], parts: list[np.ndarray]) -> bool:
    """Return whether both have exactly one single whole number, which is the class, and these differ."""
    in_batch = [part.item() for part in row if part.size == 1 and part.dtype.kind in "iu"]
    loaded_again = [part.item() for part in parts if part.size == 1 and part.dtype.kind in "iu"]
    return len(in_batch) == len(loaded_again) == 1 and in_batch != loaded_again
