"""`paddle.Model`: `model.fit(..., callbacks=[NanWatchCallback()])`."""

from __future__ import annotations

from typing import Any

import paddle

from ..framework import hapi
from ..framework.patches import Patches
from ..watch import Watch
from .base import ToolkitCallback


class NanWatchCallback(ToolkitCallback, paddle.callbacks.Callback):
    """Watches the network of a `paddle.Model`. It takes `attach`'s keywords."""

    def __init__(self, **keywords: Any) -> None:
        paddle.callbacks.Callback.__init__(self)
        ToolkitCallback.__init__(self, **keywords)
        self._mode: str | None = None  # the outermost of train, eval and predict

    def _begin(self, mode: str) -> None:
        if mode == "train" or not self.is_running:
            self._mode = mode
            self.position = {}
            self.start(self.model.network, hapi.running_loops(self.model))

    def _end(self, mode: str) -> None:
        if mode == self._mode:
            self.finish()

    def on_train_begin(self, logs: Any = None) -> None:
        self._begin("train")

    def on_eval_begin(self, logs: Any = None) -> None:
        self._begin("eval")

    def on_predict_begin(self, logs: Any = None) -> None:
        self._begin("predict")

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.position = {"epoch": epoch}

    def on_train_batch_begin(self, step: int, logs: Any = None) -> None:
        self.position["batch"] = step

    def on_eval_batch_begin(self, step: int, logs: Any = None) -> None:
        self.position.pop("batch", None)
        self.position["eval batch"] = step

    def on_train_end(self, logs: Any = None) -> None:
        self._end("train")

    def on_eval_end(self, logs: Any = None) -> None:
        self._end("eval")

    def on_predict_end(self, logs: Any = None) -> None:
        self._end("predict")


def follow(model: Any, watch: Watch, optimizer: Any) -> None:
    """Serve a watch that `attach` has begun on a `paddle.Model`."""
    callback = NanWatchCallback.serving(watch, optimizer)
    callback.start(model.network)
    patches = Patches()
    hapi.add_callback_to_every_run(patches, model, callback)
    watch.on_detach(lambda _: patches.undo())
