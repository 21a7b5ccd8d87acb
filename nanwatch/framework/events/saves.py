"""Tells a listener about each save and export, before anything is written."""

from __future__ import annotations

import inspect
from typing import Any, Callable, Protocol

import paddle

from ...core.sites import stack_frames
from ..aliases import replace_aliases
from ..layers import Layer, exported_layer
from ..observers import Observer, current, refuse_in_replay
from ..patches import Patches
from .arguments import content_and_path

# The observer during a save whose content has been checked. The saves inside that one are not checked again.
IN_SAVE = Observer()


class SaveListener(Protocol):
    """Hears of saves. A method that is given `run` must call it, or raise."""

    def on_save(self, content: Any, target: Any, run: Callable[[], Any]) -> Any:
        """Save `content` by calling `run`, and return its result."""

    def before_save(self, content: Any, target: Any) -> None:
        """Note that `paddle.save`, called through a reference from before the patches, is about to write."""

    def on_export(self, layer: Layer, target: Any, run: Callable[[], Any]) -> Any:
        """Export a layer with `paddle.jit.save` by calling `run`, and return its result."""


class SaveEvents:
    """Makes the patches behind a SaveListener."""

    def __init__(self, listener: SaveListener, patches: Patches) -> None:
        self._listener = listener
        self._patches = patches
        self._jit_save = paddle.jit.save
        self._save_code = inspect.unwrap(paddle.framework.io.save).__code__

    def install(self) -> None:
        """Make all the patches."""
        savers = [
            (paddle, "save"),
            (paddle, "async_save"),
            (paddle.jit, "save"),
            (paddle.distributed, "save_state_dict"),
        ]
        replacements = {}
        for module, name in savers:
            if hasattr(module, name):  # a release before 2.6.2 may lack `async_save` or `save_state_dict`
                original = getattr(module, name)
                self._patches.wrap(module, name, self._around_save)
                replacements[id(original)] = getattr(module, name)
        replace_aliases(self._patches, replacements)
        self._patches.wrap(paddle.framework.io, "_parse_save_config", self._around_parse_save_config)

    def _around_save(self, save: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        refuse_in_replay("refused.save")
        if current.observer is IN_SAVE or not paddle.in_dynamic_mode():
            return save(*args, **kwargs)

        def run() -> Any:
            return save(*args, **kwargs)

        content, target = content_and_path(args, kwargs)
        if save is self._jit_save:
            layer = exported_layer(content)
            if layer is not None:
                return self._listener.on_export(layer, target, run)
        return self._listener.on_save(content, target, run)

    def _around_parse_save_config(self, parse: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Catch a call of the unpatched `paddle.save`, which parses its options before it writes.

        A partial or a default argument may hold that function, and no patch reaches those.
        """
        __tracebackhide__ = True
        if current.observer is not IN_SAVE and paddle.in_dynamic_mode():
            refuse_in_replay("refused.save")
            for frame in stack_frames():
                if frame.f_code is self._save_code:
                    self._listener.before_save(frame.f_locals["obj"], frame.f_locals["path"])
                    break
        return parse(*args, **kwargs)
