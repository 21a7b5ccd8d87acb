"""Takes one backward pass out of the accumulated gradients again."""

from __future__ import annotations

from typing import Any, Iterable

import numpy as np
import paddle

from ..framework import ambient, tensors
from ..framework.lane import unobserved
from ..framework.patches import Patches
from ..scan.choose import scan_now


class Accumulation:
    """Gradients are copied only if they have not been cleared since the last backward, so most loops copy none."""

    def __init__(self) -> None:
        self._cleared: set[int] = set()
        self._kept: dict[int, Any] = {}
        self._patches = Patches()
        self._patches.wrap(tensors.Tensor, "clear_gradient", self._on_clear)

    def close(self) -> None:
        self._patches.undo()
        self._kept = {}

    def _on_clear(self, clear: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if tensor.persistable:
            self._cleared.add(id(tensor))
        return clear(tensor, *args, **kwargs)

    @property
    def has_earlier(self) -> bool:
        return bool(self._kept)

    def before_backward(self, parameters: Iterable[Any]) -> None:
        self._kept = {}
        with unobserved():
            for parameter in parameters:
                gradient = tensors.gradient_of(parameter)
                if gradient is not None and id(parameter) not in self._cleared:
                    rows = gradient.rows() if gradient.is_selected_rows() else None
                    self._kept[id(parameter)] = (rows, tensors.copy_of(tensors.dense_part(gradient)))
                self._cleared.discard(id(parameter))

    def forget(self) -> None:
        self._kept = {}

    def drop_last(self, parameters: Iterable[Any], keep_buffers: bool = False) -> None:
        """With no earlier gradients none is left at all, so that no optimizer moves the parameter."""
        with unobserved(), ambient.modes(None, True):
            readings = scan_now([values for _, values in self._kept.values()]) if self._kept else None
            if readings and not (any(readings.peaks) or readings.bad):  # they were zeroed by hand
                self._kept = {}
            for parameter in parameters:
                rows, values = self._kept.get(id(parameter), (None, None))
                if values is not None and rows is None:
                    tensors.overwrite(tensors.gradient_of(parameter), values)
                    continue
                clear(parameter, keep_buffers)
                if rows:
                    paddle.nn.functional.embedding(paddle.to_tensor(np.array(rows)), parameter, sparse=True).backward(
                        values
                    )


def clear(parameter: Any, keep_buffer: bool = False) -> None:
    tensors.clear_gradient(parameter, keep_buffer)
    main = getattr(parameter, "main_grad", None)
    if main is not None:
        with unobserved():
            main.zero_()


def clear_non_finite(parameters: Iterable[Any]) -> None:
    having = [parameter for parameter in parameters if tensors.gradient_of(parameter) is not None]
    if having and scan_now([tensors.gradient_of(parameter) for parameter in having]).bad:
        for parameter in having:
            clear(parameter)
