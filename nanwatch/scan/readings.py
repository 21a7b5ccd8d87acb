"""What a scan reports."""

from __future__ import annotations

from typing import NamedTuple, Tuple

# The element types that are scanned, numbered as in kernel.cu. A complex number counts as two reals.
F16, BF16, F32, F64 = range(4)
NOT_MEASURED = -1  # the kind of a slot whose peak is known only if it is bad
KIND_NAMES = ("float16", "bfloat16", "float32", "float64")
WIDTHS = (2, 2, 4, 8)

Counts = Tuple[int, int, int]  # NaN, +Inf, -Inf


class Readings(NamedTuple):
    """One entry per slot. Lists, since a NumPy call that runs once a step finds its code cold and costs 10 us."""

    peaks: list  # the largest finite magnitude
    scalars: list  # the value itself, for a tensor of one element
    kinds: list
    bad: dict  # slot -> Counts, for the slots that hold a non-finite value
