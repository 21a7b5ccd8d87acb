"""PaddleTS: `NHiTSModel(..., callbacks=[NanWatchCallback()])`."""

from __future__ import annotations

from typing import Any

from paddlets.models.common.callbacks import Callback

from ..framework.patches import Patches
from ..watch import Watch
from .base import ToolkitCallback

_EVENTS = ("on_train_begin", "on_epoch_begin", "on_epoch_end", "on_batch_begin", "on_batch_end", "on_train_end")


class NanWatchCallback(ToolkitCallback, Callback):
    """Watches the network of a PaddleTS model during each fit. It takes `attach`'s keywords."""

    def __deepcopy__(self, memo: dict) -> NanWatchCallback:
        """Refuse to be copied. A model copies its callbacks, and the user's own object would then never run."""
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple:
        """Pickle as a callback that does nothing, so that a saved model loads without nanwatch."""
        return Callback, ()

    def on_train_begin(self, logs: Any = None) -> None:
        model = self._trainer  # each fit builds a new network
        self.start(model._network, [(model, ("_train_epoch", "_predict_epoch")), (model._callback_container, _EVENTS)])

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.position = {"epoch": epoch}

    def on_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.position["batch"] = batch

    def on_train_end(self, logs: Any = None) -> None:
        self.finish()


def follow(model: Any, watch: Watch, optimizer: Any) -> None:
    """Serve a watch that `attach` has begun on a PaddleTS model."""
    callback = NanWatchCallback.serving(watch, optimizer)

    def with_callback(init_callbacks: Any, instance: Any) -> Any:
        history, container = init_callbacks(instance)
        if instance is model:
            callback.set_trainer(model)
            container.append(callback)
        return history, container

    if getattr(model, "_network", None) is not None:
        callback.start(model._network)
    patches = Patches()
    patches.wrap(type(model), "_init_callbacks", with_callback)
    watch.on_detach(lambda _: patches.undo())
