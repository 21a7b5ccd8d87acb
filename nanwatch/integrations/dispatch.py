"""Lets `attach` take a toolkit's own object in place of a layer."""

from __future__ import annotations

import importlib
from typing import Any

import paddle

from ..guard.handle import Attachment, Handle
from ..options import Options
from ..watch import Watch
from .loops import loop_of
from .trainer import is_trainer


def attach_to(model: Any, optimizer: Any, options: Options) -> Watch:
    """Begin to watch a layer, or the model of a toolkit's object."""
    watch = Watch(options)
    loop = loop_of(model)
    if isinstance(model, paddle.nn.Layer):
        Handle(watch, model, optimizer)
    elif loop is not None:
        Handle(watch, model.model, optimizer, Attachment(loop, adopts_optimizers=True))
    else:
        integration = importlib.import_module(f"{__package__}.{_toolkit_of(model)}")
        integration.follow(model, watch, optimizer)
    return watch


def _toolkit_of(model: Any) -> str:
    """Name the module that has the callback for this object."""
    if isinstance(model, paddle.Model):
        return "hapi"
    if hasattr(model, "_init_callbacks") and hasattr(model, "_init_network"):
        return "paddlets"
    if is_trainer(model):
        return "trainer"
    given = type(model).__name__
    if isinstance(model, type):
        given = f"{model.__name__} (the class itself)"
    raise TypeError(
        "model must be a paddle.nn.Layer, a paddle.Model, a PaddleTS deep model, an Engine, a Solver or a Trainer,"
        f" not {given}"
    )
