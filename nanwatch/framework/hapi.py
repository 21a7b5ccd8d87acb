"""Reaches the insides of `paddle.Model`."""

from __future__ import annotations

from typing import Any

from paddle.hapi import callbacks
from paddle.hapi import model as model_module

from ..core.sites import stack_frames
from .patches import Patches


def running_loops(model: Any) -> list[tuple[Any, tuple[str, ...]]]:
    """List the objects, each with the names of its methods, that the rest of this `fit` runs inside.

    Call it from a callback: it finds the list of callbacks on the stack.
    """
    loops: list[tuple[Any, tuple[str, ...]]] = [(model, ("_run_one_epoch",))]
    for frame in stack_frames():
        if frame.f_code.co_name != "_call":
            continue
        owner = frame.f_locals.get("self")
        if isinstance(owner, callbacks.CallbackList):
            loops.append((owner, ("_call",)))
            break
    return loops


def add_callback_to_every_run(patches: Patches, model: Any, callback: Any) -> None:
    """Make each `fit`, `evaluate` and `predict` of this model use one more callback."""

    def around_config_callbacks(configure: Any, *args: Any, **kwargs: Any) -> Any:
        callback_list = configure(*args, **kwargs)
        if kwargs.get("model") is model:
            callback.set_model(model)
            callback_list.append(callback)
        return callback_list

    patches.wrap(model_module, "config_callbacks", around_config_callbacks)
