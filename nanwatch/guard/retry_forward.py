"""Gets a result out of a model call that raised on NaN, so that the loop goes on to where its batch can be skipped."""

from __future__ import annotations

from typing import Any, Callable

import paddle

from ..capture.inventory import LayerInfo
from ..capture.tape import Entry
from ..core.interruptions import is_interruption
from ..core.trees import substitute
from ..errors import NonFiniteError, brief
from ..framework import tensors
from ..framework.layers import Layer
from ..framework.observers import current, observing, unobserved
from ..framework.ops import OpSpec
from ..framework.tensors import Tensor
from ..messages import say
from ..report.notices import suppress_internal_errors
from ..scan.choose import scan_now
from .checks.check import CheckResult
from .checks.crash import CrashCheck
from .exit.tracebacks import frames_of
from .model import WatchedModel
from .program import Program
from .queue import Until
from .session import Session
from .undo.state import nothing_harmed


def call_again(
    session: Session,
    info: LayerInfo,
    call: Callable[..., Any],
    layer: Layer,
    args: tuple,
    kwargs: dict,
    error: Exception,
) -> tuple[Entry, Any] | None:
    """Call the layer again, with 0 in place of each NaN and Inf. Return the new call's entry and result.

    The fault then waits for that call's check. Return None if the exception is the user's own: no harmful value came
    before it, or the call raises without one too.
    """
    program = session.program
    model = program.models[info.inventory]
    recorder = program.thread().recorder
    failed = recorder.last_call
    if failed is None or not _may_retry(failed, model, error):
        return None
    diagnosed = None
    with suppress_internal_errors("diagnosis"), unobserved():
        diagnosed = _fault_behind(error, program, model)
    if diagnosed is None:
        return None
    _undo_call(program, failed)

    def cleaned_call(layer: Layer, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = substitute((args, kwargs), Tensor, _cleaned)
        with observing(current.observer.replace(on_op=_cleaning_op, on_layer=None)):
            return call(layer, *args, **kwargs)

    try:
        entry, result = recorder.record_layer(info, cleaned_call, layer, args, kwargs)
    except Exception as second_error:
        if is_interruption(second_error):
            raise
        return None
    if entry is None:
        return None
    diagnosed.fault.notes.append(say("note.survived", error=brief(error)))
    session.queue.defer(diagnosed, Until.BACKWARD, entry)
    return entry, result


def _may_retry(failed: Entry, model: WatchedModel, error: Exception) -> bool:
    if failed.is_finished or failed.ranks:  # its collectives cannot be had a second time
        return False
    if isinstance(error, (NonFiniteError, MemoryError)) or is_interruption(error):
        return False
    if failed.is_training:
        return model.options.may_skip
    return model.options.may_pass_evaluation


def _fault_behind(error: Exception, program: Program, model: WatchedModel) -> CheckResult | None:
    check = CrashCheck.seal(program, model, frames_of(error), notes=(), is_exit=False)
    if check is None:
        return None
    result = check.find_harm()
    if not result.harms:
        return None
    return result.diagnose()


def _undo_call(program: Program, call: Entry) -> None:
    thread = program.thread()
    with unobserved():
        thread.undo.undo_state([call], {snapshot.inventory: nothing_harmed for snapshot in call.snapshots})
    thread.recorder.forget_call(call)
    program.tracing.renew(thread.recorder)


def _cleaning_op(spec: OpSpec, args: tuple, kwargs: dict) -> Any:
    result = spec.function(*args, **kwargs)
    if spec.is_in_place:
        return result
    return substitute(result, Tensor, _cleaned)


def _cleaned(tensor: Tensor) -> Tensor:
    """Put 0 in place of each NaN and Inf. It stays in the graph, since DataParallel waits for every gradient."""
    with unobserved():
        if not scan_now([tensor]).bad:
            return tensor
        wide = tensor
        if tensors.name_of_dtype(tensor.dtype) != "float64":
            wide = tensor.astype("float32")
        return paddle.where(paddle.isfinite(wide), wide, paddle.zeros_like(wide)).astype(tensor.dtype)
