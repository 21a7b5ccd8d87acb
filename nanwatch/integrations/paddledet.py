"""PaddleDetection: `trainer.register_callbacks([NanWatchCallback(trainer)])`."""

from __future__ import annotations

from typing import Any

from ppdet.engine.callbacks import Callback

from ..core.sites import stack_frames
from ..framework.patches import Patches
from ..settings import config_of
from .base import ToolkitCallback
from .loops import Detection, is_detection_trainer, running_object


class NanWatchCallback(ToolkitCallback, Callback):
    """Watches the model of a Trainer, which it takes as PaddleDetection's own callbacks do.

    Without the Trainer it covers `train` alone.
    """

    def __init__(self, model: Any = None, **keywords: Any) -> None:
        if model is not None and not is_detection_trainer(model):
            raise TypeError(f"NanWatchCallback takes a ppdet.engine.Trainer, not {type(model).__name__}")
        ToolkitCallback.__init__(self, **keywords)
        self.model = model
        self.loop = Detection()
        self.config = config_of(model)
        if model is not None:
            patches = Patches()
            for name in ("train", "evaluate", "predict"):
                patches.wrap(model, name, self.around_run(lambda: model.model))

    def on_train_begin(self, status: dict) -> None:
        if self.model is None:
            trainer = running_object(stack_frames(), is_detection_trainer)
            self.config = config_of(trainer)
            self.start(trainer.model)

    def on_train_end(self, status: dict) -> None:
        if self.model is None:
            self.finish()
