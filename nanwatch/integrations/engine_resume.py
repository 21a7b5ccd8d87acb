"""Makes a rescue checkpoint fit `Global.checkpoints`, the resume option of PaddleClas."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from ..framework import distributed, optimizers
from ..guard.handle import Rescued, ResumePlan
from ..messages import say
from ..report.wording import short_path
from .links import link


def plan_engine_resume(engine: Any, rescued: Rescued) -> ResumePlan | None:
    """Plan the files for an Engine. Return None if the rescue is not of that Engine's model and optimizers."""
    if engine is None or "epoch" not in rescued.position:
        return None
    if distributed.unwrap(engine.model) is not rescued.models[0]:
        return None
    own_optimizers = [optimizers.unwrap(each) for each in getattr(engine, "optimizer", [])]
    if set(own_optimizers) != set(rescued.optimizer_endings):
        return None

    loss_weights = {}
    loss_layers = []
    loss = getattr(engine, "train_loss_func", None)
    if isinstance(loss, paddle.nn.Layer):
        loss_weights = {key: weight.numpy() for key, weight in loss.state_dict().items()}
        loss_layers = loss.sublayers(include_self=True)
    if not all(np.isfinite(weight).all() for weight in loss_weights.values()):
        return None
    files = _EngineFiles(
        epoch=rescued.position["epoch"],
        has_ema=getattr(engine, "model_ema", None) is not None,
        loss_weights=loss_weights,
        optimizer_endings=[rescued.optimizer_endings[each] for each in own_optimizers],
    )
    return ResumePlan(files.write, loads_all=all(model in loss_layers for model in rescued.models[1:]))


@dataclass(frozen=True)
class _EngineFiles:
    """What PaddleClas reads besides the model's weights and one optimizer's state."""

    epoch: int
    has_ema: bool
    loss_weights: dict[str, np.ndarray]
    optimizer_endings: list[str]  # in the Engine's order

    def write(self, stem: Path) -> str:
        """Write the files, and return the sentence that names the option."""
        if self.loss_weights or len(self.optimizer_endings) > 1:
            stem = self._merge(stem)
        if self.has_ema:
            # PaddleClas then reads the model from .pdema and the EMA from .pdparams, so the EMA starts at the weights.
            link(f"{stem}.pdparams", f"{stem}.pdema")
        paddle.save({"metric": 0.0, "epoch": self.epoch - 1}, f"{stem}.pdstates")
        return say("resume.epoch", option=f"-o Global.checkpoints={short_path(str(stem))}", epoch=self.epoch)

    def _merge(self, stem: Path) -> Path:
        """Write one file of all the weights and one of all the optimizers' states. Return their stem."""
        merged = stem.with_name(f"{stem.name}_merged")
        weights = paddle.load(f"{stem}.pdparams", return_numpy=True)
        paddle.save({**weights, **self.loss_weights}, f"{merged}.pdparams")
        states = [paddle.load(f"{stem}{ending}", return_numpy=True) for ending in self.optimizer_endings]
        paddle.save(states, f"{merged}.pdopt")
        return merged
