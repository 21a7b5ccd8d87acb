"""Lets `attach` take a toolkit's own object in place of a layer."""

from __future__ import annotations

import importlib
from typing import Any

import paddle

from ..live import lifecycle
from ..options import Options
from ..watch import Watch
from .paddleclas import is_engine
from .trainer import is_trainer


def _toolkit_of(model: Any) -> str:
    if isinstance(model, paddle.Model):
        return "hapi"
    if hasattr(model, "_init_callbacks") and hasattr(model, "_init_network"):
        return "paddlets"
    if is_trainer(model):
        return "trainer"
    if is_engine(model):
        return "paddleclas"
    raise TypeError(
        "model must be a paddle.nn.Layer, a paddle.Model, a PaddleTS deep model, a PaddleClas Engine or a Trainer,"
        f" not {model.__name__ + ' (the class itself)' if isinstance(model, type) else type(model).__name__}"
    )


def attach_to(model: Any, optimizer: Any, options: Options) -> Watch:
    watch = Watch(options)
    if isinstance(model, paddle.nn.Layer):
        lifecycle.begin(watch, model, optimizer)
    else:
        importlib.import_module(f"{__package__}.{_toolkit_of(model)}").follow(model, watch, optimizer)
    return watch
