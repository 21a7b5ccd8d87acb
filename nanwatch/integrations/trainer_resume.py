"""Makes a rescue checkpoint fit `resume_from_checkpoint`, the resume option of the Trainers."""

from __future__ import annotations

import copy
import dataclasses
import json
from pathlib import Path
from typing import Any, Mapping

import paddle

from ..guard.handle import Rescued, ResumePlan
from ..messages import say
from ..report.wording import short_path
from .links import link

# Set to this format, PaddleFormers also reads Paddle's plain files. With its default, "flex_checkpoint", it does not.
_FORMAT = "unified_checkpoint"


def plan_trainer_resume(trainer: Any, rescued: Rescued) -> ResumePlan | None:
    """Plan the folder for a Trainer. Return None if that Trainer would not load it."""
    if trainer is None or not _loads_plain_files(trainer, rescued):
        return None
    saved = paddle.nn.Layer.state_dict(rescued.models[0], use_hook=False)
    adapter_keys = {}
    if hasattr(trainer.model, "lora_config"):
        adapter_keys = _adapter_keys(trainer.model, saved)
        if not adapter_keys:
            return None
    elif trainer.model is not rescued.models[0] or trainer.model.state_dict().keys() != saved.keys():
        return None
    folder = _TrainerFolder(
        adapter_keys=adapter_keys,
        steps_done=trainer.state.global_step,
        state=dataclasses.asdict(trainer.state),
        schedule=copy.deepcopy(trainer.lr_scheduler.state_dict()),
        needs_other_format=getattr(trainer.args, "load_checkpoint_format", _FORMAT) != _FORMAT,
    )
    return ResumePlan(folder.write)


def _loads_plain_files(trainer: Any, rescued: Rescued) -> bool:
    """Return whether the Trainer loads one file of weights, and the state of the one optimizer that was saved."""
    if trainer.args.world_size > 1 or getattr(trainer.args, "ignore_load_lr_and_optim", False):
        return False
    if hasattr(trainer.model, "prefix_config") or trainer.lr_scheduler is None:
        return False
    return list(rescued.optimizer_endings) == [trainer.optimizer]


def _adapter_keys(model: Any, saved: Mapping[str, Any]) -> dict[str, str]:
    """Map a LoRA model's key for each trained weight to the rescue's key. Return none if it loads them differently."""
    if not hasattr(model, "get_trainable_state_dict"):
        return {}
    if getattr(model, "quantized", False) or getattr(model.lora_config, "loraga", False):
        return {}
    saved_keys = {id(weight): key for key, weight in saved.items()}
    trained = model.get_trainable_state_dict()
    if not all(id(weight) in saved_keys for weight in trained.values()):
        return {}
    return {key: saved_keys[id(weight)] for key, weight in trained.items()}


@dataclasses.dataclass(frozen=True)
class _TrainerFolder:
    """What a Trainer reads besides the weights and the optimizer's state."""

    adapter_keys: dict[str, str]  # empty unless the model has LoRA
    steps_done: int
    state: dict[str, Any]  # the fields of its TrainerState
    schedule: dict[str, Any]
    needs_other_format: bool

    def write(self, stem: Path) -> str:
        """Write the folder, and return the sentence that names the option."""
        folder = stem.with_name(f"{stem.name}_step_{self.steps_done}")
        folder.mkdir(exist_ok=True)
        if self.adapter_keys:
            weights = paddle.load(f"{stem}.pdparams", return_numpy=True)
            # A weight that the rescue lacks is frozen and unchanged.
            adapter = {key: weights[saved] for key, saved in self.adapter_keys.items() if saved in weights}
            paddle.save(adapter, str(folder / "lora_model_state.pdparams"))
        else:
            link(f"{stem}.pdparams", folder / "model_state.pdparams")
        link(f"{stem}.pdopt", folder / "optimizer.pdopt")
        paddle.save(self.schedule, str(folder / "scheduler.pdparams"))
        (folder / "trainer_state.json").write_text(json.dumps(self.state, indent=2, default=float), encoding="utf-8")

        step = self.steps_done + 1
        call = f"trainer.train(resume_from_checkpoint={short_path(str(folder))!r})"
        if self.needs_other_format:
            return say("resume.trainer_with", step=step, argument=f"load_checkpoint_format={_FORMAT!r}", call=call)
        return say("resume.trainer", step=step, call=call)
