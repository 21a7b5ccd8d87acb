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
from .exit import crash
from .session import Session


def call_again(
    session: Session,
    info: LayerInfo,
    call: Callable[..., Any],
    layer: Layer,
    args: tuple,
    kwargs: dict,
    error: Exception,
) -> tuple[Entry, Any] | None:
    """None if the exception is the user's: no harmful value came before it, or the call raises without one too."""
    model, thread = session.models[info.inventory], session.thread()
    recorder, case = thread.recorder, None
    failed = recorder.last_call
    if failed is None or failed.is_finished or failed.ranks:  # its collectives cannot be had a second time
        return None
    if isinstance(error, (NonFiniteError, MemoryError)) or is_interruption(error):
        return None
    if not (model.options.may_skip if failed.is_training else model.options.may_pass_evaluation):
        return None
    with suppress_internal_errors("diagnosis"), unobserved():
        case = crash.harm_in_open_step(session, model, error)
    if case is None:
        return None
    with unobserved():
        for snapshot in failed.snapshots:
            thread.undo.undo(snapshot.inventory, [failed], list, whole_update=False)
        thread.unwatched.undo([failed], whole_update=False)
    recorder.calls = [each for each in recorder.calls if each is not failed]
    session.renew_trace(recorder)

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
    case.fault.notes.append(say("note.survived", error=brief(error)))
    thread.survived[entry] = case
    return entry, result


def _cleaning_op(spec: OpSpec, args: tuple, kwargs: dict) -> Any:
    result = spec.function(*args, **kwargs)
    return result if spec.is_in_place else substitute(result, Tensor, _cleaned)


def _cleaned(tensor: Tensor) -> Tensor:
    """With 0 for each NaN or Inf. It stays in the graph, since DataParallel waits for every gradient."""
    with unobserved():
        if not scan_now([tensor]).bad:
            return tensor
        wide = tensor if tensors.name_of_dtype(tensor.dtype) == "float64" else tensor.astype("float32")
        return paddle.where(paddle.isfinite(wide), wide, paddle.zeros_like(wide)).astype(tensor.dtype)
