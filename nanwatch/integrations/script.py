"""Under `nanwatch run`: watches whatever the script trains."""

from __future__ import annotations

import functools
import json
import weakref
from typing import Any

import paddle

from ..errors import brief, warn
from ..framework import distributed
from ..live import lifecycle
from ..options import Options
from ..sites import stack_frames
from ..watch import Watch
from .paddleclas import is_engine, position_of


class _Discovery:
    def __init__(self, keywords: dict[str, Any]) -> None:
        self._keywords = keywords
        self._given_up: weakref.WeakSet[Any] = weakref.WeakSet()

    def __call__(self, layer: Any) -> None:
        """`layer` is about to be called, and is not watched."""
        layer = distributed.unwrap(layer)
        if not paddle.is_grad_enabled() or lifecycle.monitor().roster.find(layer) or layer in self._given_up:
            return
        if all(parameter.stop_gradient for parameter in layer.parameters()):
            return
        # `model.forward(x)` is no layer call, so the model may be further up the stack than its first layer.
        owners = [frame.f_locals.get("self") for frame in stack_frames() if frame.f_code.co_name != "__init__"]
        holders = [
            owner
            for owner in owners
            if isinstance(owner, paddle.nn.Layer) and any(inner is layer for inner in owner.sublayers())
        ]
        engine = next((owner for owner in owners if is_engine(owner)), None)
        options = self._options(engine)
        try:
            subject = lifecycle.begin(Watch(options), holders[-1] if holders else layer)
        except Exception as error:
            self._given_up.add(layer)
            warn(f"it cannot watch this {type(layer).__name__} ({brief(error)}).")
            return
        subject.is_automatic = subject.adopts_optimizers = True
        if engine is not None:
            subject.position = functools.partial(position_of, weakref.proxy(engine))

    def _options(self, engine: Any) -> Options:
        """The command line overrides the `NanWatch:` section of a PaddleClas configuration."""
        section = engine.config.get("NanWatch") if engine is not None and isinstance(engine.config, dict) else None
        try:
            return Options(**{**(section if section not in (None, True) else {}), **self._keywords})
        except (TypeError, ValueError) as error:
            raise ValueError(f"the NanWatch section of the configuration is wrong: {error}") from None


def watch_everything(keywords: str) -> None:
    lifecycle.monitor().discover = _Discovery(json.loads(keywords))
