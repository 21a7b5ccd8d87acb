"""Recognises the toolkits' training loops by their attributes and local variables, and imports none of them."""

from __future__ import annotations

import math
import os
import pickle
from pathlib import Path
from types import FrameType
from typing import Any, Callable, Iterable, Mapping, Sequence

import paddle

from ..guard.handle import Average, Loop, Rescued, ResumePlan
from ..messages import say
from ..report.wording import short_path
from ..settings import config_of
from .engine_resume import plan_engine_resume
from .links import link


def _has(candidate: Any, *names: str) -> bool:
    return not isinstance(candidate, type) and all(hasattr(candidate, name) for name in names)


def is_engine(candidate: Any) -> bool:
    """Return whether an object is PaddleClas's Engine."""
    return _has(candidate, "config", "model", "train", "eval", "mode")


def is_detection_trainer(candidate: Any) -> bool:
    """Return whether an object is PaddleDetection's Trainer."""
    return _has(candidate, "register_callbacks", "resume_weights", "status", "cfg", "model")


def is_solver(candidate: Any) -> bool:
    """Return whether an object is PaddleScience's Solver."""
    return _has(candidate, "constraint", "train_epoch_func", "best_metric", "model")


def running_object(frames: Iterable[FrameType], is_wanted: Callable[[Any], bool]) -> Any:
    """Find the innermost wanted object with a method among the frames. Return None if there is none."""
    for frame in frames:
        owner = frame.f_locals.get("self")
        if is_wanted(owner):
            return owner
    return None


def _counter(frames: Iterable[FrameType], name: str, beside: str | None = None) -> int | None:
    """Find the innermost integer variable of that name, in a frame that has the variable `beside` too."""
    for frame in frames:
        variables = frame.f_locals
        if (beside is None or beside in variables) and type(variables.get(name)) is int:
            return variables[name]
    return None


def _known(counters: Mapping[str, int | None]) -> dict[str, int]:
    return {name: number for name, number in counters.items() if number is not None}


class _ResumesFromPrefix(Loop):
    """A loop whose resume option takes a checkpoint's files without their suffix."""

    needs_every_weight = True

    def checkpoint_at(self, path: str) -> str:
        stem, suffix = os.path.splitext(path)
        if suffix in (".pdparams", ".pdema"):
            return stem
        return path


class Classification(_ResumesFromPrefix):
    """The loop of PaddleClas."""

    def position(self, frames: Sequence[FrameType]) -> dict[str, int]:
        engine = running_object(frames, is_engine)
        return _known({"epoch": _counter(frames, "epoch_id"), "global step": getattr(engine, "global_step", None)})

    def averages(self, frames: Sequence[FrameType]) -> list[Average]:
        ema = getattr(running_object(frames, is_engine), "model_ema", None)
        if ema is None:
            return []
        return [Average(ema.module.state_dict())]

    def plan_resume(self, frames: Sequence[FrameType], rescued: Rescued) -> ResumePlan | None:
        return plan_engine_resume(running_object(frames, is_engine), rescued)


class Detection(_ResumesFromPrefix):
    """The loop of PaddleDetection."""

    def position(self, frames: Sequence[FrameType]) -> dict[str, int]:
        status = getattr(running_object(frames, is_detection_trainer), "status", {})
        return _known({"epoch": status.get("epoch_id"), "iteration": status.get("step_id")})

    def averages(self, frames: Sequence[FrameType]) -> list[Average]:
        ema = getattr(running_object(frames, is_detection_trainer), "ema", None)
        if ema is None:
            return []
        return [Average(ema.state_dict, ema, "step")]

    def counters_in_optimizer_state(self, position: dict[str, int]) -> dict[str, int]:
        return {"last_epoch": position.get("epoch", 0)}

    def prepare_resume(self, stem: Path, position: dict[str, int]) -> str:
        return say("resume.epoch", option=f"-r {short_path(str(stem))}", epoch=position.get("epoch", 0))


class Segmentation(Loop):
    """The loop of PaddleSeg. Its resume option takes a folder, whose name ends in the count of iterations done."""

    needs_every_weight = True

    def position(self, frames: Sequence[FrameType]) -> dict[str, int]:
        iteration = _counter(frames, "iter", beside="iters_per_epoch")
        epoch_length = _counter(frames, "iters_per_epoch")
        if not iteration or not epoch_length:
            return {}
        return {"epoch": (iteration - 1) // epoch_length + 1, "iteration": iteration}

    def averages(self, frames: Sequence[FrameType]) -> list[Average]:
        for frame in frames:
            if "iters_per_epoch" in frame.f_locals and "ema_model" in frame.f_locals:
                return [Average(frame.f_locals["ema_model"].state_dict())]
        return []

    def checkpoint_at(self, path: str) -> str:
        folder = os.path.dirname(path)
        if folder.rpartition("_")[2].isdigit():
            return folder
        return path

    def prepare_resume(self, stem: Path, position: dict[str, int]) -> str:
        done = position.get("iteration", 1) - 1
        folder = stem.with_name(f"{stem.name}_iter_{done}")
        folder.mkdir(exist_ok=True)
        for suffix in (".pdparams", ".pdopt"):
            link(f"{stem}{suffix}", folder / f"model{suffix}")
        return say("resume.iteration", option=f"--resume_model {short_path(str(folder))}", iteration=done + 1)


class Recognition(_ResumesFromPrefix):
    """The loop of PaddleOCR."""

    def position(self, frames: Sequence[FrameType]) -> dict[str, int]:
        epoch = _counter(frames, "epoch", beside="train_dataloader")
        step = _counter(frames, "global_step", beside="train_dataloader")
        if step is not None:
            step += 1  # its log counts a step once that is done
        return _known({"epoch": epoch, "global step": step})

    def prepare_resume(self, stem: Path, position: dict[str, int]) -> str:
        epoch = position.get("epoch", 1)
        steps_done = position.get("global step", 1) - 1
        counters = {"epoch": epoch - 1, "best_model_dict": {"global_step": steps_done}}
        Path(f"{stem}.states").write_bytes(pickle.dumps(counters, protocol=2))
        return say("resume.epoch", option=f"-o Global.checkpoints={short_path(str(stem))}", epoch=epoch)


class Science(_ResumesFromPrefix):
    """The loop of PaddleScience."""

    def position(self, frames: Sequence[FrameType]) -> dict[str, int]:
        return _known({"epoch": _counter(frames, "epoch_id"), "iteration": _counter(frames, "iter_id")})

    def averages(self, frames: Sequence[FrameType]) -> list[Average]:
        ema = getattr(running_object(frames, is_solver), "ema_model", None)
        if ema is None:
            return []
        return [Average({**ema.params_shadow, "n_avg": ema.n_avg})]

    def prepare_resume(self, stem: Path, position: dict[str, int]) -> str:
        epoch = position.get("epoch", 1)
        paddle.save({"metric": math.inf, "epoch": epoch - 1}, f"{stem}.pdstates")
        return say("resume.epoch", option=f"checkpoint_path={short_path(str(stem))}", epoch=epoch)


def loop_of(owner: Any) -> Loop | None:
    """Return the loop of a toolkit's object that trains its `model`, and needs no callback. Otherwise return None."""
    if is_engine(owner):
        return Classification()
    if is_detection_trainer(owner):
        return Detection()
    if is_solver(owner):
        return Science()
    return None


def loop_in(frames: Sequence[FrameType]) -> tuple[Loop, Any]:
    """Find the toolkit's loop that is running in these frames. Return it with the toolkit's configuration."""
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
    """Find the configuration among the variables. Where the loop is a plain function, it or its caller has it."""
    for frame in frames:
        for name in ("cfg", "config"):
            config = frame.f_locals.get(name)
            if not isinstance(config, Mapping):
                config = getattr(config, "dic", None)  # PaddleSeg's Config
            if isinstance(config, Mapping):
                return config
    return None
