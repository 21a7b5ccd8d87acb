"""PaddleClas, which has no callback API: `NanWatchCallback().install(engine)` before `engine.train()`.

Its Engine is `ppcls` in a checkout and absent from the wheel, so this module goes by attributes and imports neither.
"""

from __future__ import annotations

from typing import Any

from ..framework.patches import Patches
from ..settings import config_of
from .base import ToolkitCallback
from .loops import Classification, is_engine


class NanWatchCallback(ToolkitCallback):
    """Watches the model of a PaddleClas Engine. It takes `attach`'s keywords."""

    def install(self, engine: Any) -> NanWatchCallback:
        """Watch `engine.model` during each `engine.train()` and `engine.eval()`."""
        if not is_engine(engine):
            raise TypeError(f"install needs a PaddleClas Engine, not {type(engine).__name__}")
        self.loop = Classification()
        self.config = config_of(engine)
        patches = Patches()
        for name in ("train", "eval"):
            patches.wrap(engine, name, self.around_run(lambda: engine.model))
        return self
