"""Tells the user of `nanwatch run` that static-graph mode is not watched, as soon as a script begins to work in it."""

from __future__ import annotations

from typing import Any

import paddle

from ..framework.patches import Patches
from ..messages import say
from ..report.notices import warn
from ..storage import folder


class _StaticGraphNotice:
    """Waits for the script itself to turn that mode on. `paddle.jit.save` also runs an Executor in it."""

    def __init__(self) -> None:
        self._was_enabled = False
        self._has_warned = False

    def around_enable(self, enable_static: Any) -> Any:
        self._was_enabled = True
        return enable_static()

    def around_run(self, run: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if self._was_enabled and not self._has_warned and not paddle.in_dynamic_mode():
            self._has_warned = True
            folder.notify("static")
            warn(say("run.static_executor"))
        return run(*args, **kwargs)


def warn_at_first_static_run(patches: Patches) -> None:
    notice = _StaticGraphNotice()
    patches.wrap(paddle, "enable_static", notice.around_enable)
    patches.wrap(paddle.static.Executor, "run", notice.around_run)
