"""Measures the gradients that a script's own backward gives to the weights, to learn if an audit has seen all of it."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from typing import Iterator, Mapping, Sequence

from ..framework import tensors
from ..framework.layers import Layer
from ..framework.observers import unobserved
from ..framework.tensors import Tensor
from ..report.notices import suppress_internal_errors
from ..scan.choose import scan_now

# A real gradient may be this many times the audited one, and this share of the model's largest besides. That allows
# for rounding, which is all that a gradient holds if it should be 0, as that of a bias before a norm.
_TOLERANCE = 1.25
_SHARE_OF_LARGEST = 1e-3


class RealGradients:
    """Holds the largest gradient of each of one model's weights, from one backward."""

    def __init__(self, model: Layer) -> None:
        self.model = model
        self._peaks: defaultdict[str, float] = defaultdict(float)

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        """Measure a backward that runs in the block. `weight.grad` would not do, since it may hold earlier ones too."""
        with contextlib.ExitStack() as hooks:
            with suppress_internal_errors("audit"):
                for name, weight in self.model.named_parameters():
                    if not weight.stop_gradient:
                        hook = tensors.add_gradient_hook(weight, functools.partial(self._note, name))
                        hooks.callback(tensors.remove_gradient_hook, weight, hook)
            yield

    def _note(self, name: str, gradient: Tensor | None) -> None:
        with suppress_internal_errors("audit"), unobserved():
            if gradient is not None and tensors.is_defined(gradient):
                self._peaks[name] = max(self._peaks[name], *scan_now([gradient]).peaks)

    def exceed(self, audited: Sequence[Mapping[str, float]]) -> bool:
        """Return whether a weight has got more than the audited calls can have given it together."""
        noise = _SHARE_OF_LARGEST * max(self._peaks.values(), default=0.0)
        for name, peak in self._peaks.items():
            explained = sum(peaks.get(name, 0.0) for peaks in audited)
            if peak > _TOLERANCE * explained + noise:
                return True
        return False
