"""The scan for XPUs, NPUs and plug-in devices: Paddle's own ops, with one transfer per sheet."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np
import paddle

from ..framework.ambient import modes, on_device
from ..framework.lane import unobserved
from ..framework.tensors import detach, device_of
from .readings import F32, F64
from .sheet import Sheet


class PortableSheet(Sheet):
    reads_memory = False

    def __init__(self, place: str, make_sheet: Callable[[Any], Sheet]) -> None:
        super().__init__(place, make_sheet)
        self._rows: dict[int, Any] = {}

    def _scan_one(self, tensor: Any, size: int, kind: int) -> int:
        with unobserved(), modes(None, False), on_device(device_of(tensor)):
            self._rows[len(self._kinds)] = _measure(detach(tensor), kind)
        return kind

    def _collect(self) -> tuple[list, list, dict]:
        rows, self._rows = self._rows, {}
        table = np.zeros((len(self._kinds), 5))
        if rows:
            with unobserved(), modes(None, False):
                wide = F64 in self._kinds  # many devices have no float64, so it is used only where the model does
                stacked = paddle.stack([row.astype("float64") if wide else row for row in rows.values()])
            table[list(rows)] = stacked.numpy()
        flagged = np.flatnonzero(table[:, :3].any(axis=1)).tolist()
        bad = {slot: tuple(int(n) for n in table[slot, :3]) for slot in flagged}
        return table[:, 3].tolist(), table[:, 4].tolist(), bad


def _measure(values: Any, kind: int) -> Any:
    if values.is_complex():
        values = paddle.as_real(values)
    if kind < F32:
        values = values.astype("float32")
    nan, inf = paddle.isnan(values), paddle.isinf(values)
    zeros = paddle.zeros_like(values)
    finite = paddle.where(paddle.logical_or(nan, inf), zeros, values)
    masks = (nan, paddle.logical_and(inf, values > zeros), paddle.logical_and(inf, values < zeros))
    return paddle.stack([*(mask.astype(values.dtype).sum() for mask in masks), finite.abs().max(), values.sum()])
