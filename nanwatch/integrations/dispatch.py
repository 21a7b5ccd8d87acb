"""Lets `attach` take a toolkit's own object in place of a layer."""

from __future__ import annotations

import importlib
from typing import Any

import paddle

from ..guard import lifecycle
from ..options import Options
from ..watch import Watch
from .loops import loop_of
from .trainer import is_trainer


def _toolkit_of(model: Any) -> str:
    if isinstance(model, paddle.Model):
        return "hapi"
    if hasattr(model, "_init_callbacks") and hasattr(model, "_init_network"):
        return "paddlets"
    if is_trainer(model):
        return "trainer"
    raise TypeError(
        "model must be a paddle.nn.Layer, a paddle.Model, a PaddleTS deep model, an Engine, a Solver or a Trainer,"
        f" not {model.__name__ + ' (the class itself)' if isinstance(model, type) else type(model).__name__}"
    )


def attach_to(model: Any, optimizer: Any, options: Options) -> Watch:
    watch = Watch(options)
    loop = loop_of(model)
    if isinstance(model, paddle.nn.Layer):
        lifecycle.begin(watch, model, optimizer)
    elif loop is not None:
        watched = lifecycle.begin(watch, model.model, optimizer)
        watched.adopts_optimizers, watched.loop = True, loop
    else:
        importlib.import_module(f"{__package__}.{_toolkit_of(model)}").follow(model, watch, optimizer)
    return watch
