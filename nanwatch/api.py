"""The public functions. Paddle is imported only when one is called, so that reports open without it."""

from __future__ import annotations

import importlib
import os
from typing import Any, Callable

from .comparison.result import Comparison
from .options import Options, Policy
from .watch import Watch


def require_paddle() -> None:
    try:
        importlib.import_module("paddle")
    except ModuleNotFoundError as error:
        if error.name != "paddle":
            raise
        raise ModuleNotFoundError(
            "nanwatch needs PaddlePaddle 2.6 or later. Install one of its two wheels, never both:"
            " `pip install paddlepaddle-gpu` for an NVIDIA GPU (nanwatch's extra [gpu]),"
            " or `pip install paddlepaddle` for the CPU (the extra [cpu]).",
            name="paddle",
        ) from None


def attach(
    model: Any,
    optimizer: Any = None,
    *,
    level: str = "layer",
    on_fault: Policy = "raise",
    out_dir: str | os.PathLike | None = None,
    max_skips: int = Options.max_skips,
    bundle_data: bool = True,
    bundle_limit: int = Options.bundle_limit,
) -> Watch:
    """Watch `model`, and stop at the first NaN or Inf that does harm, before the weights are touched.

    Args:
        model: A `paddle.nn.Layer`, or a PaddleTS model, PaddleClas Engine, `paddle.Model` or Trainer.
        optimizer: One optimizer or several. Their state is then checked too, right after each update.
        level: "step" checks the loss, gradients and state; "layer" also each layer's outputs; "op" records every op.
        on_fault: "raise", "warn", "skip", or a callable that is given the Fault and returns one of them.
        out_dir: Where files go; `$NANWATCH_DIR` or `./nanwatch_runs` by default. A healthy run leaves none.
        max_skips: How many steps in a row may be skipped before the run is stopped after all.
        bundle_data: False keeps the batch and the op's real inputs out of bundles.
        bundle_limit: The most bytes of tensors that one bundle holds.
    """
    options = Options(level, on_fault, out_dir, max_skips, bundle_data, bundle_limit)
    require_paddle()
    from .integrations.dispatch import attach_to

    return attach_to(model, optimizer, options)


def compare(model: Any, *inputs: Any, loss: Callable[[Any], Any] | None = None, against: str = "cpu") -> Comparison:
    """Run one step on the model's device and on a reference, and find the op where they part. The model is unchanged.

    Args:
        loss: Turns the model's output into a scalar. By default, a fixed random weighting of all its outputs.
        against: A device such as "cpu", or "float64" for the CPU in double precision.
    """
    require_paddle()
    from .comparison.analysis import analyse, checked_reference
    from .comparison.capture import capture

    against = checked_reference(against)
    return analyse(capture(model, inputs, loss), against)


def record(
    path: str | os.PathLike, model: Any, *inputs: Any, loss: Callable[[Any], Any] | None = None, limit: int = 2 << 30
) -> None:
    """Save one step, for `nanwatch compare PATH` on another machine. `limit` is the most bytes that it may take."""
    require_paddle()
    from .comparison.capture import capture
    from .comparison.recording import save_recording

    save_recording(path, capture(model, inputs, loss, limit))
