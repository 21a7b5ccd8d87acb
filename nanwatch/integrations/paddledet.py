"""PaddleDetection: `trainer.register_callbacks([NanWatchCallback(trainer)])`."""

from __future__ import annotations

from typing import Any

from ppdet.engine.callbacks import Callback

from ..core.sites import stack_frames
from ..framework.patches import Patches
from ..settings import config_of
from .base import ToolkitCallback
from .loops import Detection, is_detection_trainer


class NanWatchCallback(ToolkitCallback, Callback):
    """Like PaddleDetection's own callbacks it takes the Trainer. Without one it covers `train` alone."""

    def __init__(self, model: Any = None, **keywords: Any) -> None:
        if model is not None and not is_detection_trainer(model):
            raise TypeError(f"NanWatchCallback takes a ppdet.engine.Trainer, not {type(model).__name__}")
        ToolkitCallback.__init__(self, **keywords)
        self.model, self.loop, self.config = model, Detection(), config_of(model)
        patches = Patches()
        for name in ("train", "evaluate", "predict") if model is not None else ():
            patches.wrap(model, name, self.around_run(lambda: model.model))

    def on_train_begin(self, status: dict) -> None:
        if self.model is None:
            trainer: Any = next(filter(is_detection_trainer, (frame.f_locals.get("self") for frame in stack_frames())))
            self.config = config_of(trainer)
            self.start(trainer.model)

    def on_train_end(self, status: dict) -> None:
        if self.model is None:
            self.finish()
