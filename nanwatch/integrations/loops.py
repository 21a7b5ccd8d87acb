"""Recognises the toolkits' training loops by their attributes and local variables, and imports none of them."""

from __future__ import annotations

import math
import os
import pickle
from pathlib import Path
from types import FrameType
from typing import Any, Iterable, Mapping, Sequence

import paddle

from ..guard.loop import Loop
from ..messages import say
from ..report.wording import short_path
from ..settings import config_of


def _has(candidate: Any, *names: str) -> bool:
    return not isinstance(candidate, type) and all(hasattr(candidate, name) for name in names)


def is_engine(candidate: Any) -> bool:
    """PaddleClas's."""
    return _has(candidate, "config", "model", "train", "eval", "mode")


def is_detection_trainer(candidate: Any) -> bool:
    return _has(candidate, "register_callbacks", "resume_weights", "status", "cfg", "model")


def is_solver(candidate: Any) -> bool:
    """PaddleScience's."""
    return _has(candidate, "constraint", "train_epoch_func", "best_metric", "model")


def _local(frames: Iterable[FrameType], name: str, beside: str | None = None) -> int | None:
    """The innermost counter of that name."""
    scopes = (frame.f_locals for frame in frames)
    values = (scope.get(name) for scope in scopes if beside is None or beside in scope)
    return next((value for value in values if type(value) is int), None)


def _known(counters: Mapping[str, int | None]) -> dict[str, int]:
    return {name: number for name, number in counters.items() if number is not None}


def _owner(frames: Iterable[FrameType], is_it: Any) -> Any:
    return next(filter(is_it, (frame.f_locals.get("self") for frame in frames)), None)


class _ByPrefix(Loop):
    """Its resume option takes a checkpoint's files without their suffix."""

    needs_every_weight = True

    def checkpoint_at(self, path: str) -> str:
        stem, suffix = os.path.splitext(path)
        return stem if suffix in (".pdparams", ".pdema") else path


class Classification(_ByPrefix):
    def position(self, frames: Sequence[FrameType]) -> dict[str, int]:
        """The Engine's step counter rises after each batch."""
        engine = _owner(frames, is_engine)
        return _known({"epoch": _local(frames, "epoch_id"), "global step": getattr(engine, "global_step", None)})


class Detection(_ByPrefix):
    def position(self, frames: Sequence[FrameType]) -> dict[str, int]:
        status = getattr(_owner(frames, is_detection_trainer), "status", {})
        return _known({"epoch": status.get("epoch_id"), "iteration": status.get("step_id")})

    def counters_in_optimizer_state(self, position: dict[str, int]) -> dict[str, int]:
        return {"last_epoch": position.get("epoch", 0)}

    def prepare_resume(self, stem: Path, position: dict[str, int]) -> str:
        return say("resume.epoch", option=f"-r {short_path(str(stem))}", epoch=position.get("epoch", 0))


class Segmentation(Loop):
    needs_every_weight = True

    def position(self, frames: Sequence[FrameType]) -> dict[str, int]:
        iteration, length = _local(frames, "iter", beside="iters_per_epoch"), _local(frames, "iters_per_epoch")
        if not iteration or not length:
            return {}
        return {"epoch": (iteration - 1) // length + 1, "iteration": iteration}

    def checkpoint_at(self, path: str) -> str:
        folder = os.path.dirname(path)
        return folder if folder.rpartition("_")[2].isdigit() else path

    def prepare_resume(self, stem: Path, position: dict[str, int]) -> str:
        """It takes a folder, and reads the iterations that are done from the end of its name."""
        done = position.get("iteration", 1) - 1
        folder = stem.with_name(f"{stem.name}_iter_{done}")
        folder.mkdir(exist_ok=True)
        for suffix in (".pdparams", ".pdopt"):
            try:
                os.link(f"{stem}{suffix}", folder / f"model{suffix}")
            except OSError:  # many network file systems have no hard links
                os.symlink(Path(os.pardir, f"{stem.name}{suffix}"), folder / f"model{suffix}")
        return say("resume.iteration", option=f"--resume_model {short_path(str(folder))}", iteration=done + 1)


class Recognition(_ByPrefix):
    """PaddleOCR's."""

    def position(self, frames: Sequence[FrameType]) -> dict[str, int]:
        """Its log counts a step once it is done."""
        done = _local(frames, "global_step", beside="train_dataloader")
        epoch = _local(frames, "epoch", beside="train_dataloader")
        return _known({"epoch": epoch, "global step": None if done is None else done + 1})

    def prepare_resume(self, stem: Path, position: dict[str, int]) -> str:
        epoch, done = position.get("epoch", 1), position.get("global step", 1) - 1
        counters = {"epoch": epoch - 1, "best_model_dict": {"global_step": done}}
        Path(f"{stem}.states").write_bytes(pickle.dumps(counters, protocol=2))
        return say("resume.epoch", option=f"-o Global.checkpoints={short_path(str(stem))}", epoch=epoch)


class Science(_ByPrefix):
    def position(self, frames: Sequence[FrameType]) -> dict[str, int]:
        return _known({"epoch": _local(frames, "epoch_id"), "iteration": _local(frames, "iter_id")})

    def prepare_resume(self, stem: Path, position: dict[str, int]) -> str:
        epoch = position.get("epoch", 1)
        paddle.save({"metric": math.inf, "epoch": epoch - 1}, f"{stem}.pdstates")
        return say("resume.epoch", option=f"checkpoint_path={short_path(str(stem))}", epoch=epoch)


def loop_of(owner: Any) -> Loop | None:
    """If it is a toolkit's object that trains its `model`, and has no callbacks that nanwatch needs."""
    kinds = ((is_engine, Classification), (is_detection_trainer, Detection), (is_solver, Science))
    return next((kind() for is_it, kind in kinds if is_it(owner)), None)


def loop_in(frames: Sequence[FrameType]) -> tuple[Loop, Any]:
    """The toolkit's loop that is running in these frames, and its configuration."""
    for frame in frames:
        owner = frame.f_locals.get("self")
        loop = loop_of(owner)
        if loop is not None:
            return loop, config_of(owner) or _config_in(frames)
        names = set(frame.f_code.co_varnames)
        if names >= {"iter", "iters_per_epoch", "resume_model"}:
            return Segmentation(), _config_in(frames)
        if names >= {"global_step", "train_dataloader", "pre_best_model_dict"}:
            return Recognition(), _config_in(frames)
    return Loop(), None


def _config_in(frames: Sequence[FrameType]) -> Any:
    """Where the loop is a plain function, the configuration is a variable of it or of its caller."""
    values = (frame.f_locals.get(name) for frame in frames for name in ("cfg", "config"))
    configs = (getattr(value, "dic", None) if not isinstance(value, Mapping) else value for value in values)
    return next((config for config in configs if isinstance(config, Mapping)), None)
