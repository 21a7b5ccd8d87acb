"""The PaddleFormers and PaddleNLP Trainers: `Trainer(..., callbacks=[NanWatchCallback()])`.

The two have separate base classes and the same events, so this callback imports neither.
"""

from __future__ import annotations

import os
from typing import Any, Callable

import paddle

from ..core.sites import stack_frames
from ..framework.observers import unobserved
from ..framework.patches import Patches
from ..framework.tensors import Tensor, has_memory
from ..guard import lifecycle
from ..guard.model import WatchedModel
from ..watch import Watch
from .base import ToolkitCallback

_LOOPS = ("training_step", "_check_loss_valid", "_maybe_log_save_evaluate")


def is_trainer(candidate: Any) -> bool:
    return all(hasattr(candidate, name) for name in ("callback_handler", "add_callback", "train", "model"))


def _calling_trainer() -> Any:
    """Events are given the model and the optimizer, but never the Trainer."""
    return next(
        (owner for frame in stack_frames() for owner in (frame.f_locals.get("self"),) if is_trainer(owner)), None
    )


def stay_ahead_of_loss_check(trainer: Any, model: WatchedModel) -> None:
    """PaddleFormers raises on a bad loss, on that rank alone and before the update at which the ranks would vote."""
    patches = Patches()
    model.watch.on_detach(lambda _: patches.undo())

    def around_check(check: Any, loss: Tensor) -> Any:
        __tracebackhide__ = True
        if lifecycle.is_watching(model) and not trainer.args.fp16:
            lifecycle.hooks().updates.meet_early(model)
        return check(loss)

    def around_step(step: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A skipped loss would stay in the Trainer's running sum for good."""
        __tracebackhide__ = True
        loss = step(*args, **kwargs)
        with unobserved():
            return paddle.where(paddle.isfinite(loss), loss, paddle.zeros_like(loss)) if has_memory(loss) else loss

    if model.options.may_skip:
        patches.wrap(trainer, "training_step", around_step)
    elif hasattr(trainer, "_check_loss_valid"):
        patches.wrap(trainer, "_check_loss_valid", around_check)


class NanWatchCallback(ToolkitCallback):
    _prepared: WatchedModel | None = None

    def __getattr__(self, name: str) -> Callable[..., None]:
        """The list of events grows with each release."""
        if name.startswith("on_"):
            return lambda *args, **kwargs: None
        raise AttributeError(name)

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer, patches = _calling_trainer(), Patches()
        for name in ("train", "evaluate", "predict") if trainer else ():
            patches.wrap(trainer, name, self.around_run(lambda: trainer.model))

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer = _calling_trainer()
        if not self.is_running:  # it was added after the Trainer was made
            self.start(
                kwargs["model"], [(trainer, _LOOPS), (trainer.callback_handler, ("call_event",))] if trainer else []
            )
        if trainer and self._model and self._model is not self._prepared:
            self._prepared = self._model
            stay_ahead_of_loss_check(trainer, self._model)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.position = {"epoch": int(state.epoch or 0), "global step": state.global_step + 1}

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Not every Trainer saves through `paddle.save`, so the latest update is settled before it does."""
        if control.should_save and self._model and self.is_running:
            lifecycle.settle(self._model)

    on_epoch_end = on_step_end

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._model and self.is_running and not self._model.allowances.reported:
            self._model.history.note_checkpoint(
                os.path.abspath(os.path.join(args.output_dir, f"checkpoint-{state.global_step}"))
            )

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.finish()


def follow(trainer: Any, watch: Watch, optimizer: Any) -> None:
    callback = NanWatchCallback.serving(watch, optimizer)
    callback.start(trainer.model)
    trainer.add_callback(callback)
    watch.on_detach(lambda _: trainer.remove_callback(callback))
