"""The PaddleFormers and PaddleNLP Trainers: `Trainer(..., callbacks=[NanWatchCallback()])`.

The two have separate base classes and the same events, so this callback imports neither.
"""

from __future__ import annotations

import os
from typing import Any, Callable

from ..framework.patches import Patches
from ..live import lifecycle
from ..sites import stack_frames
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


class NanWatchCallback(ToolkitCallback):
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
        if not self.is_running:  # it was added after the Trainer was made
            trainer = _calling_trainer()
            self.start(
                kwargs["model"], [(trainer, _LOOPS), (trainer.callback_handler, ("call_event",))] if trainer else []
            )

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.position = {"epoch": int(state.epoch or 0), "global step": state.global_step + 1}

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Not every Trainer saves through `paddle.save`, so the latest update is settled before it does."""
        if control.should_save and self._subject and self.is_running:
            lifecycle.settle(self._subject)

    on_epoch_end = on_step_end

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._subject and self.is_running and not self._subject.known_bad:
            self._subject.logbook.note_checkpoint(
                os.path.abspath(os.path.join(args.output_dir, f"checkpoint-{state.global_step}"))
            )

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.finish()


def follow(trainer: Any, watch: Watch, optimizer: Any) -> None:
    callback = NanWatchCallback.serving(watch, optimizer)
    callback.start(trainer.model)
    trainer.add_callback(callback)
    watch.on_detach(lambda _: trainer.remove_callback(callback))
