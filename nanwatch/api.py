"""The public functions. Paddle is imported only when one is called, so that reports open without it."""

from __future__ import annotations

import functools
import importlib
import os
from typing import Any, Callable, Sequence, TypeVar, cast

from . import settings
from .comparison.result import Comparison
from .errors import GPU_WHEELS
from .options import Options, Policy
from .watch import Watch

F = TypeVar("F", bound=Callable[..., Watch])


def require_paddle() -> None:
    try:
        importlib.import_module("paddle")
    except ModuleNotFoundError as error:
        if error.name != "paddle":
            raise
        raise ModuleNotFoundError(
            "nanwatch needs PaddlePaddle 2.6 or later. Install one of its two wheels, never both. For the CPU:"
            f" `pip install paddlepaddle`. For an NVIDIA GPU, {GPU_WHEELS} has the command: the paddlepaddle-gpu"
            " on PyPI is old, and has no kernels for an H100 or any later card.",
            name="paddle",
        ) from None


def _with_settings(attach: F) -> F:
    """Gives a keyword that the caller left out the value that the environment or a toolkit's YAML has for it."""

    @functools.wraps(attach)
    def with_settings(model: Any, optimizer: Any = None, **given: Any) -> Watch:
        __tracebackhide__ = True
        keywords = settings.keywords_for(given, settings.config_of(model))
        return Watch(Options(**given)) if keywords is None else attach(model, optimizer, **keywords)

    return cast(F, with_settings)


@_with_settings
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
    allow: Sequence[str] = (),
    stop_at: str = "backward",
    on_eval_fault: Policy | None = None,
    rescue: bool = True,
    writer: Any = None,
) -> Watch:
    """Watch `model`, and stop at the first NaN or Inf that does harm, before the weights are touched.

    Args:
        model: A `paddle.nn.Layer`, a `paddle.Model`, or a toolkit's model, Trainer, Engine or Solver.
        optimizer: One optimizer or several. On the CPU, a bad update of theirs is then reported at once.
        level: "step" checks the loss, gradients and state; "layer" also each layer's outputs; "op" records every op.
        on_fault: "raise", "warn", "skip", or a callable that is given the Fault and returns one of them.
        out_dir: Where files go; `$NANWATCH_DIR` or `./nanwatch_runs` by default. A healthy run leaves none.
        max_skips: How many steps in a row may be skipped before the run is stopped after all.
        bundle_data: False keeps the batch and the op's real inputs out of bundles.
        bundle_limit: The most bytes of tensors that one bundle holds.
        allow: Patterns for the buffers, layers and keys of the model's output that may hold NaN or Inf.
        stop_at: "update" raises from `optimizer.step()`, with the state just as intact, and keeps a GPU busy meanwhile.
        on_eval_fault: The policy in evaluation: "raise", "warn" or a callable. None follows `on_fault`.
        rescue: When a stop or a crash ends the process, save the finite state in the run's folder.
        writer: Anything with `add_scalar(tag, value, step)`. It gets the loss scale, the peaks and the skips.

    `NANWATCH_<KEYWORD>` sets a keyword's default, and `NANWATCH_OFF=1` makes the watch inert.
    """
    options = Options(
        level, on_fault, out_dir, max_skips, bundle_data, bundle_limit, allow, stop_at, on_eval_fault, rescue, writer
    )
    require_paddle()
    from .framework.needed import check_paddle

    if not check_paddle():
        return Watch(options)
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
