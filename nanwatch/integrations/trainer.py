"""The PaddleFormers and PaddleNLP Trainers: `Trainer(..., callbacks=[NanWatchCallback()])`.

The two have separate base classes and the same events, so this callback imports neither.
"""

from __future__ import annotations

import os
from types import FrameType
from typing import Any, Callable, Sequence

import paddle

from ..core.sites import stack_frames
from ..framework.observers import unobserved
from ..framework.patches import Patches
from ..framework.tensors import Tensor, has_memory
from ..guard.handle import Handle, Rescued, ResumePlan
from ..watch import Watch
from .base import CallbackLoop, ToolkitCallback
from .loops import running_object
from .trainer_resume import plan_trainer_resume

_LOOPS = ("training_step", "_check_loss_valid", "_maybe_log_save_evaluate")


def is_trainer(candidate: Any) -> bool:
    return all(hasattr(candidate, name) for name in ("callback_handler", "add_callback", "train", "model"))


def _calling_trainer() -> Any:
    """Find the Trainer on the stack. Its events are given the model and the optimizer, but never the Trainer."""
    return running_object(stack_frames(), is_trainer)


def _stay_ahead_of_loss_check(trainer: Any, watched: Handle) -> None:
    """Keep the Trainer's own check of the loss from acting before nanwatch can.

    PaddleFormers raises on a bad loss, on that rank alone and before the update at which the ranks would vote.
    """
    patches = Patches()
    watched.watch.on_detach(lambda _: patches.undo())

    def around_check(check: Any, loss: Tensor) -> Any:
        __tracebackhide__ = True
        if not trainer.args.fp16:
            watched.vote_now()
        return check(loss)

    def around_step(step: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Give the Trainer 0 for a skipped loss, which would otherwise stay in its running sum for good."""
        __tracebackhide__ = True
        loss = step(*args, **kwargs)
        with unobserved():
            if not has_memory(loss):
                return loss
            return paddle.where(paddle.isfinite(loss), loss, paddle.zeros_like(loss))

    if watched.watch.options.may_skip:
        patches.wrap(trainer, "training_step", around_step)
    elif hasattr(trainer, "_check_loss_valid"):
        patches.wrap(trainer, "_check_loss_valid", around_check)


class _TrainerLoop(CallbackLoop):
    """The loop of a Trainer."""

    def plan_resume(self, frames: Sequence[FrameType], rescued: Rescued) -> ResumePlan | None:
        return plan_trainer_resume(running_object(frames, is_trainer), rescued)


class NanWatchCallback(ToolkitCallback):
    """Watches the Trainer's model. It takes `attach`'s keywords."""

    _prepared: Handle | None = None  # the watch for which the Trainer's loss check has been wrapped

    def __init__(self, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.loop = _TrainerLoop(self)

    def __getattr__(self, name: str) -> Callable[..., None]:
        """Ignore any other event. Their list grows with each release."""
        if name.startswith("on_"):
            return lambda *args, **kwargs: None
        raise AttributeError(name)

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer = _calling_trainer()
        if trainer is None:
            return
        patches = Patches()
        for name in ("train", "evaluate", "predict"):
            patches.wrap(trainer, name, self.around_run(lambda: trainer.model))

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer = _calling_trainer()
        if not self.is_running:  # it was added after the Trainer was made
            loops = []
            if trainer is not None:
                loops = [(trainer, _LOOPS), (trainer.callback_handler, ("call_event",))]
            self.start(kwargs["model"], loops)
        if trainer is not None:
            self._prepare(trainer)

    def _prepare(self, trainer: Any) -> None:
        if self._handle is not None and self._handle is not self._prepared:
            self._prepared = self._handle
            _stay_ahead_of_loss_check(trainer, self._handle)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.position = {"epoch": int(state.epoch or 0), "global step": state.global_step + 1}

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Settle the latest update before a save, since not every Trainer saves through `paddle.save`."""
        if control.should_save and self._handle is not None:
            self._handle.settle()

    on_epoch_end = on_step_end

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._handle is not None:
            checkpoint = os.path.join(args.output_dir, f"checkpoint-{state.global_step}")
            self._handle.note_checkpoint(os.path.abspath(checkpoint))

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.finish()


class ScriptCallback(NanWatchCallback):
    """Serves a watch that `nanwatch run` begins at a model's first call, when the Trainer is already in a step."""

    def join(self, trainer: Any, watched: Handle) -> None:
        """Catch up on the events that have passed, and hear the later ones."""
        self.watch = watched.watch
        self._handle = watched
        self._serves_users_watch = True
        self._prepare(trainer)
        self.on_step_begin(trainer.args, trainer.state, trainer.control)
        trainer.callback_handler.callbacks.append(self)  # `add_callback` would log a warning for a second model

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Begin no watch. `nanwatch run` finds the models by itself."""


def follow(trainer: Any, watch: Watch, optimizer: Any) -> None:
    """Serve a watch that `attach` has begun on a Trainer."""
    callback = NanWatchCallback.serving(watch, optimizer)
    callback.start(trainer.model)
    trainer.add_callback(callback)
    watch.on_detach(lambda _: trainer.remove_callback(callback))
