"""Audits the first steps of a script under `nanwatch run --audit`. The script itself runs as it would without that.

Each model call is audited after the script's backward and before its update, with the gradients that the script's loss
gave to the model's outputs.
"""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import functools
import os
import sys
import threading
from typing import Any, Callable, Mapping

import paddle

from ..core.interruptions import is_interruption
from ..core.sites import user_site
from ..core.trees import substitute
from ..errors import brief
from ..framework import distributed, execution_state, tensors
from ..framework.layers import Layer
from ..framework.observers import current, unobserved
from ..framework.patches import Patches
from ..framework.tensors import Tensor
from ..report.console import Screen
from ..report.notices import suppress_internal_errors, tell
from ..storage import folder
from .analysis import SCALE_WITH_FIX, analyse
from .merge import merged
from .real_gradients import RealGradients
from .request import Request
from .result import Audit
from .step import NO_BACKWARD, Runner, Step, copy_of_input, output_tensors, require_float32

_MAX_WAITING_CALLS = 16  # each holds a copy of its batch

_LOSS_NOT_SEEN = (
    "Ops outside the model, such as the loss, were not audited. nanwatch.audit(..., loss=) covers the loss."
)
_BACKWARD_LEFT_OUT = "Backward was not audited in every step: the script's own gradients were scaled, or not finite."
_BACKWARD_INCOMPLETE = (
    "Only a part of backward was audited: the weights got larger gradients than the model's outputs explain. They may "
    "come from a gradient penalty, a second backward, a hook, or a loss term that forward does not return. That part "
    "may overflow, so the loss scale is unknown."
)


class _Call:
    """Holds one call of a model until it is audited."""

    def __init__(self, model: Layer, args: tuple, kwargs: dict) -> None:
        self.model = model
        self.gradients: dict[int, Tensor] = {}
        self.gradient_peaks: Mapping[str, float] | None = None  # of the weights, if its audit had a backward
        with unobserved():
            args, kwargs = substitute((args, kwargs), Tensor, copy_of_input)
        self._step = Step(model, args, kwargs, user_site())
        self._random_state = execution_state.HostRandomState()
        self._may_be_scaled = execution_state.current_amp() is not None

    def wait_for_gradients(self, output: Any) -> bool:
        """Put a hook on each output that can get a gradient. Return whether there is any."""
        outputs = output_tensors(output)
        for index, tensor in enumerate(outputs):
            is_repeat = any(tensor is earlier for earlier in outputs[:index])
            if not tensor.stop_gradient and not tensor.is_leaf and not is_repeat:
                tensors.add_gradient_hook(tensor, functools.partial(self._keep_gradient, index))
        return not all(tensor.stop_gradient for tensor in outputs)

    def _keep_gradient(self, index: int, gradient: Tensor | None) -> None:
        if gradient is not None and tensors.is_defined(gradient):
            with unobserved():
                self.gradients[index] = tensors.copy_of(gradient)

    def audit(self, request: Request) -> Audit:
        """Audit the call, with the random numbers that it drew."""
        require_float32(self.model)
        gradients = self.gradients
        notes = [_LOSS_NOT_SEEN]
        is_finite = not any(tensors.to_host(gradient).bad().any() for gradient in gradients.values())
        if gradients and (self._may_be_scaled or not is_finite):
            gradients = {}
            notes.append(_BACKWARD_LEFT_OUT)
        runner = Runner(self._step._replace(output_gradients=gradients))
        with execution_state.random_state_kept():
            self._random_state.restore()
            result = analyse(runner, request.dtype, request.level)
        if gradients and not any(each.in_float32 for each in result.overflows):
            self.gradient_peaks = runner.reference.gradient_peaks
        return dataclasses.replace(result, notes=[*result.notes, *notes])


class _ScriptAudit:
    """Follows the model calls and backward calls of the main thread, until it has audited enough steps."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._process = os.getpid()
        self._is_done = False
        self._depth = 0  # of the layer calls and backward calls that are running
        self._steps = 0
        self._evaluations = 0
        self._waiting: list[_Call] = []
        self._audits: dict[int, tuple[Layer, list[Audit]]] = {}  # by the id of the model
        self._given_up: list[Layer] = []
        self._partly_audited: set[int] = set()  # the ids of the models that got gradients in another way too

    def around_layer_call(self, call: Callable[..., Any], layer: Layer, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if self._is_listening() and self._steps >= self._request.steps:  # the last step has had all of its backwards
            with suppress_internal_errors("audit"):
                self.finish()
        if not self._is_listening():
            return call(layer, *args, **kwargs)
        noted = None
        with suppress_internal_errors("audit"):
            noted = self._note_call(distributed.unwrap(layer), args, kwargs)
        output = self._run_nested(call, layer, *args, **kwargs)
        if noted is not None:
            with suppress_internal_errors("audit"):
                self._after_call(noted, output)
        return output

    def around_backward(self, backward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if not self._is_listening():
            return backward(*args, **kwargs)
        models = {id(call.model): call.model for call in self._waiting}
        models.update({key: model for key, (model, _) in self._audits.items()})
        real_gradients = [RealGradients(model) for model in models.values()]
        with contextlib.ExitStack() as stack:
            for each in real_gradients:
                stack.enter_context(each.measuring())
            result = self._run_nested(backward, *args, **kwargs)
        with suppress_internal_errors("audit"):
            self._after_backward(real_gradients)
        return result

    def finish(self) -> None:
        """Print the merged result of each model, once."""
        if self._is_done or os.getpid() != self._process:
            return
        self._is_done = True
        if self._steps == 0:  # the script only predicts, or has failed in its first step
            for call in self._waiting[: self._request.steps]:
                self._audit(call)
        with contextlib.suppress(OSError, ValueError):  # stderr may be closed
            for model, audits in self._audits.values():
                screen = Screen(sys.stderr)
                screen.line()
                screen.title(f"nanwatch: the audit of {type(model).__name__}")
                _merged_for_script(audits, id(model) in self._partly_audited).show(sys.stderr)
                screen.line()
        self._waiting.clear()
        self._audits.clear()
        self._given_up.clear()

    def _is_listening(self) -> bool:
        if self._is_done or self._depth or current.is_replay or not paddle.in_dynamic_mode():
            return False
        return threading.current_thread() is threading.main_thread() and os.getpid() == self._process

    def _run_nested(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        self._depth += 1
        try:
            return function(*args, **kwargs)
        finally:
            self._depth -= 1

    def _note_call(self, model: Layer, args: tuple, kwargs: dict) -> _Call | None:
        if not paddle.is_grad_enabled() and self._evaluations == self._request.steps:
            return None
        if not model.parameters() or any(model is each for each in self._given_up):
            return None
        return _Call(model, args, kwargs)

    def _after_call(self, call: _Call, output: Any) -> None:
        if call.wait_for_gradients(output):
            self._waiting.append(call)
            del self._waiting[:-_MAX_WAITING_CALLS]
        elif self._evaluations < self._request.steps:
            self._evaluations += 1
            tell(f"auditing {self._request.dtype}, call {self._evaluations} without gradients")
            self._audit(call)

    def _after_backward(self, real_gradients: list[RealGradients]) -> None:
        reached = [call for call in self._waiting if call.gradients]
        self._waiting = [call for call in self._waiting if not call.gradients]
        if reached and self._steps < self._request.steps:
            self._steps += 1
            tell(f"auditing {self._request.dtype}, step {self._steps} of {self._request.steps}")
        for call in reached:
            self._audit(call)
        for real in real_gradients:
            calls = [call for call in reached if call.model is real.model]
            audited = [call.gradient_peaks for call in calls if call.gradient_peaks is not None]
            if len(audited) == len(calls) and real.exceed(audited):
                self._partly_audited.add(id(real.model))

    def _audit(self, call: _Call) -> None:
        folder.notify("audit")
        try:
            with unobserved():
                result = call.audit(self._request)
        except Exception as error:
            if is_interruption(error):
                raise
            self._given_up.append(call.model)
            tell(f"{type(call.model).__name__} cannot be audited: {brief(error)}")
            return
        _, audits = self._audits.setdefault(id(call.model), (call.model, []))
        audits.append(result)


def _merged_for_script(audits: list[Audit], is_partly_audited: bool) -> Audit:
    """Merge the audits of one model. Its evaluations do not make it true that no backward was audited."""
    result = merged(audits)
    if all(NO_BACKWARD in audit.notes for audit in audits):
        return result
    notes = [note for note in result.notes if note != NO_BACKWARD]
    if not is_partly_audited:
        return dataclasses.replace(result, notes=notes)
    notes = [note for note in notes if note != SCALE_WITH_FIX]
    return dataclasses.replace(result, max_loss_scale=None, notes=[_BACKWARD_INCOMPLETE, *notes])


def audit_first_steps(request: Request) -> None:
    """Begin to follow this process. Call it before any watch, whose patches then lie over these."""
    script_audit = _ScriptAudit(request)
    patches = Patches()
    patches.wrap(Layer, "__call__", script_audit.around_layer_call)
    patches.wrap(Tensor, "backward", script_audit.around_backward)
    patches.wrap(paddle.autograd, "backward", script_audit.around_backward)
    atexit.register(script_audit.finish)
