"""Lets `nanwatch run` hear of the layers and weights that no watch covers."""

from __future__ import annotations

from typing import Any, Sequence

from ..framework.layers import Layer
from ..framework.tensors import Tensor


class Discovery:
    """Hears of what is not watched. This base class ignores it all."""

    def before_call(self, layer: Layer) -> None:
        """Look at any layer that is about to be called from outside a model, whether it is watched or not."""

    def on_call(self, layer: Layer) -> None:
        """Look at a layer that is about to be called. A watch that begins here covers this call."""

    def on_weights(self, weights: Sequence[Tensor]) -> None:
        """Look at weights that are in use with no layer call, as in a compiled program or a direct `forward`."""

    def on_load(self, layer: Layer) -> None:
        """Note that a state dict has been loaded into a layer."""

    def on_save(self, content: Any, layer: Layer | None) -> None:
        """Look at content that is about to be saved. `layer` is given if it is a layer that is being exported."""
