"""Defines the public functions. Paddle is imported only when one is called, so that reports open without it."""

from __future__ import annotations

import importlib
import inspect
import os
from typing import TYPE_CHECKING, Any, Callable, Iterable, Protocol

from . import settings
from .auditing.result import Audit
from .comparison.result import Comparison
from .errors import GPU_WHEELS
from .options import DECLARATIONS, Options, suggestion
from .watch import Watch

if TYPE_CHECKING:
    from typing_extensions import ParamSpec

    Keywords = ParamSpec("Keywords")

    class _Attach(Protocol[Keywords]):
        """Shows the keywords of `attach` to type checkers and editors, which do not read `__signature__`."""

        def __call__(
            self, model: Any, optimizer: Any = None, *args: Keywords.args, **keywords: Keywords.kwargs
        ) -> Watch: ...


_RECORDING_LIMIT = 2 * 1024 * 1024 * 1024  # bytes


def require_paddle() -> None:
    """Import Paddle. If it is not installed, raise an error that says how to install it."""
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


def _require_supported_paddle() -> None:
    require_paddle()
    from .framework.needed import require_needed_names

    require_needed_names()


def _shows_keywords_of(options: Callable[Keywords, Options]) -> Callable[[Any], _Attach[Keywords]]:
    """Return a decorator that lists each option in place of `**keywords`, in the signature and in the docstring.

    Only type checkers use the argument.
    """

    def decorate(function: Any) -> Any:
        function.__signature__ = _signature_with_options(inspect.signature(function))
        if function.__doc__ is not None:  # `python -OO` drops docstrings
            function.__doc__ = _docstring_with_options(function.__doc__)
        return function

    return decorate


def _signature_with_options(signature: inspect.Signature) -> inspect.Signature:
    parameters = list(signature.parameters.values())
    parameters.remove(signature.parameters["keywords"])
    for declaration in DECLARATIONS:
        parameter = inspect.Parameter(
            declaration.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=declaration.default,
            annotation=declaration.annotation,
        )
        parameters.append(parameter)
    return signature.replace(parameters=parameters)


def _docstring_with_options(docstring: str) -> str:
    lines = []
    for line in docstring.split("\n"):
        indent, marker, _ = line.partition("**keywords:")
        if marker:
            lines += [f"{indent}{declaration.name}: {declaration.help}" for declaration in DECLARATIONS]
        else:
            lines.append(line)
    return "\n".join(lines)


def _reject_unknown_keywords(names: Iterable[str]) -> None:
    """Raise the TypeError that Python raises for an unknown keyword, and add the nearest known one."""
    known = inspect.signature(attach).parameters
    for name in names:
        if name not in known:
            raise TypeError(f"attach() got an unexpected keyword argument {name!r}{suggestion(name, known)}")


@_shows_keywords_of(Options)
def attach(model: Any, optimizer: Any = None, **keywords: Any) -> Watch:
    """Watch `model`, and stop at the first NaN or Inf that does harm, before the weights are touched.

    Args:
        model: A `paddle.nn.Layer`, a `paddle.Model`, or a toolkit's model, Trainer, Engine or Solver.
        optimizer: One optimizer or several. On the CPU, a bad update of theirs is then reported at once.
        **keywords: The fields of `nanwatch.options.Options`. `help(nanwatch.attach)` describes each of them.

    `NANWATCH_<KEYWORD>` sets a keyword's default, and `NANWATCH_OFF=1` makes the watch inert.
    """
    __tracebackhide__ = True
    _reject_unknown_keywords(keywords)
    merged_keywords = settings.keywords_for(keywords, settings.config_of(model))
    if merged_keywords is None:  # nanwatch is switched off
        return Watch(Options(**keywords))
    options = Options(**merged_keywords)

    require_paddle()
    from .framework.needed import check_paddle

    # This comes before the next import, which can fail on a Paddle that lacks what nanwatch needs.
    if not check_paddle():
        return Watch(options)
    from .integrations.dispatch import attach_to

    return attach_to(model, optimizer, options)


def audit(
    model: Any, *inputs: Any, loss: Callable[[Any], Any] | None = None, dtype: str = "float16", level: str = "O1"
) -> Audit:
    """Emulate mixed precision on one batch of a float32 model, and find what overflows and what to keep in float32.

    It works on any device, and the model is unchanged. One batch is no bound: another may give larger values.

    Args:
        loss: Turns the model's output into a scalar. The loss scale depends on it.
        dtype: "float16" or "bfloat16". With "float32" nothing is rounded, and it finds the ops that make NaN or Inf.
        level: "O1" or "O2", as for `paddle.amp.auto_cast`.
    """
    _require_supported_paddle()
    from .auditing.analysis import analyse
    from .auditing.step import Runner, checked_step

    runner = Runner(checked_step(model, inputs, loss))
    return analyse(runner, dtype, level)


def compare(model: Any, *inputs: Any, loss: Callable[[Any], Any] | None = None, against: str = "cpu") -> Comparison:
    """Run one step on the model's device and on a reference, and find the op where their results begin to differ.

    The model is unchanged.

    Args:
        loss: Turns the model's output into a scalar. By default, a fixed random weighting of all its outputs.
        against: A device such as "cpu", or "float64" for the CPU in double precision.
    """
    _require_supported_paddle()
    from .comparison.analysis import analyse, checked_reference
    from .comparison.capture import capture

    reference = checked_reference(against)
    step = capture(model, inputs, loss)
    return analyse(step, reference)


def record(
    path: str | os.PathLike,
    model: Any,
    *inputs: Any,
    loss: Callable[[Any], Any] | None = None,
    limit: int = _RECORDING_LIMIT,
) -> None:
    """Save one step, for `nanwatch compare PATH` on another machine. `limit` is the most bytes that it may take."""
    _require_supported_paddle()
    from .comparison.capture import capture
    from .comparison.recording import save_recording

    step = capture(model, inputs, loss, limit)
    save_recording(path, step)
