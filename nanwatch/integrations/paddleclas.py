"""PaddleClas, which has no callback API: `NanWatchCallback().install(engine)` before `engine.train()`.

Its Engine is `ppcls` in a checkout and absent from the wheel, so this module goes by attributes and imports neither.
"""

from __future__ import annotations

from typing import Any

from ..framework.patches import Patches
from ..sites import stack_frames
from ..watch import Watch
from .base import ToolkitCallback


def is_engine(candidate: Any) -> bool:
    return all(hasattr(candidate, name) for name in ("config", "model", "train", "eval", "mode"))


def position_of(engine: Any) -> dict[str, int]:
    """The epoch is a local variable of the Engine's loop. Its step counter rises after each batch."""
    epochs = (frame.f_locals.get("epoch_id") for frame in stack_frames())
    epoch, done = (
        next((epoch for epoch in epochs if isinstance(epoch, int)), None),
        getattr(engine, "global_step", None),
    )
    return {name: number for name, number in (("epoch", epoch), ("global step", done)) if number is not None}


class NanWatchCallback(ToolkitCallback):
    def install(self, engine: Any) -> NanWatchCallback:
        """Watch `engine.model` during each `engine.train()` and `engine.eval()`."""
        if not is_engine(engine):
            raise TypeError(f"install needs a PaddleClas Engine, not {type(engine).__name__}")
        self._engine, patches = engine, Patches()
        for name in ("train", "eval"):
            patches.wrap(engine, name, self.around_run(lambda: engine.model))
        return self

    def _where(self) -> dict[str, int]:
        return position_of(self._engine)


def follow(engine: Any, watch: Watch, optimizer: Any) -> None:
    callback = NanWatchCallback.serving(watch, optimizer)
    callback._engine = engine
    callback.start(engine.model)
