"""The scan for XPUs, NPUs and plug-in devices: Paddle's own ops, with one transfer per scanner."""

from __future__ import annotations

import numpy as np
import paddle

from ..core.arrays import F32, F64, Counts
from ..framework.execution_state import modes, on_device
from ..framework.observers import unobserved
from ..framework.tensors import Tensor, detach, device_of
from .scanner import Scanner


class PortableScanner(Scanner):
    """Each tensor costs a dozen small ops."""

    reads_memory = False

    def _start_afresh(self) -> None:
        super()._start_afresh()
        self._rows: dict[int, Tensor] = {}

    def _scan_dense(self, tensor: Tensor, kind: int) -> None:
        with unobserved(), modes(None, False), on_device(device_of(tensor)):
            self._rows[len(self._kinds)] = _measure(detach(tensor), kind)

    def _request(self, guard_from: int) -> None:
        self._guard_from = guard_from

    def flag(self) -> Tensor | None:
        rows = [row[:3].astype("float32") for slot, row in self._rows.items() if slot >= self._guard_from]
        return None if self._others or not rows else (paddle.concat(rows).sum(keepdim=True) > 0).astype("int64")

    def _collect(self) -> tuple[list[float], list[float], dict[int, Counts]]:
        rows = self._rows
        table = np.zeros((len(self._kinds), 5))
        if rows:
            with unobserved(), modes(None, False):
                wide = F64 in self._kinds  # many devices have no float64, so it is used only where the model does
                stacked = paddle.stack([row.astype("float64") if wide else row for row in rows.values()])
            table[list(rows)] = stacked.numpy()
        flagged = np.flatnonzero(table[:, :3].any(axis=1)).tolist()
        bad = {slot: Counts(*map(int, table[slot, :3])) for slot in flagged}
        return table[:, 3].tolist(), table[:, 4].tolist(), bad


def _measure(values: Tensor, kind: int) -> Tensor:
    if values.is_complex():
        values = paddle.as_real(values)
    if kind < F32:
        values = values.astype("float32")
    nan, inf = paddle.isnan(values), paddle.isinf(values)
    zeros = paddle.zeros_like(values)
    finite = paddle.where(paddle.logical_or(nan, inf), zeros, values)
    masks = (nan, paddle.logical_and(inf, values > zeros), paddle.logical_and(inf, values < zeros))
    return paddle.stack([*(mask.astype(values.dtype).sum() for mask in masks), finite.abs().max(), values.sum()])
