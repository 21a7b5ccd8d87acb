"""The insides of `paddle.Model`."""

from __future__ import annotations

from typing import Any

from paddle.hapi import callbacks
from paddle.hapi import model as model_module

from ..core.sites import stack_frames
from .patches import Patches


def running_loops(model: Any) -> list[tuple[Any, tuple[str, ...]]]:
    """Called from a callback: the methods that the rest of this fit runs inside."""
    owners = (frame.f_locals.get("self") for frame in stack_frames() if frame.f_code.co_name == "_call")
    lists = [(owner, ("_call",)) for owner in owners if isinstance(owner, callbacks.CallbackList)]
    return [(model, ("_run_one_epoch",)), *lists[:1]]


def add_callback_to_every_run(patches: Patches, model: Any, callback: Any) -> None:
    def around(configure: Any, *args: Any, **kwargs: Any) -> Any:
        configured = configure(*args, **kwargs)
        if kwargs.get("model") is model:
            callback.set_model(model)
            configured.append(callback)
        return configured

    patches.wrap(model_module, "config_callbacks", around)
