"""Scans on XPUs, NPUs and plug-in devices, with Paddle's own ops and one transfer for each read."""

from __future__ import annotations

import numpy as np
import paddle

from ..core.arrays import BF16, F16, F64, Counts
from ..framework.execution_state import modes, on_device
from ..framework.observers import unobserved
from ..framework.tensors import Tensor, detach, device_of
from .scanner import Results, Scanner

# The columns of a tensor's row of results.
_COUNTS = slice(3)  # of NaN, Inf and -Inf
_PEAK = 3
_SCALAR = 4  # the sum, which for a tensor of one element is its value
_COLUMNS = 5


class PortableScanner(Scanner):
    """Scans on any device. Each tensor costs a dozen small ops."""

    reads_memory = False

    def _reset(self) -> None:
        super()._reset()
        self._rows: dict[int, Tensor] = {}  # by index; they stay on the device until they are read
        self._flag_from = 0

    def _scan_dense(self, tensor: Tensor, kind: int) -> None:
        with unobserved(), modes(amp=None, gradients=False), on_device(device_of(tensor)):
            self._rows[len(self._kinds)] = _measure(detach(tensor), kind)

    def _request(self, flag_from: int) -> None:
        self._flag_from = flag_from

    def flag(self) -> Tensor | None:
        counts = [row[_COUNTS].astype("float32") for index, row in self._rows.items() if index >= self._flag_from]
        if self._others or not counts:  # the flag would miss the tensors that are on other devices
            return None
        total = paddle.concat(counts).sum(keepdim=True)
        return (total > 0).astype("int64")

    def _collect(self) -> Results:
        table = np.zeros((len(self._kinds), _COLUMNS))
        if self._rows:
            table[list(self._rows)] = self._stack_rows().numpy()
        is_bad = table[:, _COUNTS].any(axis=1)
        bad = {}
        for index in np.flatnonzero(is_bad).tolist():
            nan, posinf, neginf = table[index, _COUNTS]
            bad[index] = Counts(int(nan), int(posinf), int(neginf))
        return table[:, _PEAK].tolist(), table[:, _SCALAR].tolist(), bad

    def _stack_rows(self) -> Tensor:
        """Join the rows on the device. Many devices have no float64, so it is used only if the model uses it."""
        rows = list(self._rows.values())
        with unobserved(), modes(amp=None, gradients=False):
            if F64 in self._kinds:
                rows = [row.astype("float64") for row in rows]
            return paddle.stack(rows)


def _measure(values: Tensor, kind: int) -> Tensor:
    """Compute the row of results for one tensor."""
    if values.is_complex():
        values = paddle.as_real(values)
    if kind in (F16, BF16):
        values = values.astype("float32")
    is_nan = paddle.isnan(values)
    is_inf = paddle.isinf(values)
    zeros = paddle.zeros_like(values)
    finite = paddle.where(paddle.logical_or(is_nan, is_inf), zeros, values)
    is_posinf = paddle.logical_and(is_inf, values > zeros)
    is_neginf = paddle.logical_and(is_inf, values < zeros)
    counts = [mask.astype(values.dtype).sum() for mask in (is_nan, is_posinf, is_neginf)]
    return paddle.stack([*counts, finite.abs().max(), values.sum()])
