"""Runs one step of a model under the emulator, as often as needed. The model is left as it was."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence

import numpy as np
import paddle

from ..capture.inventory import Inventory
from ..capture.tape import OBJECT_LEVELS
from ..core.interruptions import is_interruption
from ..core.sites import Site, user_site
from ..core.trees import leaves, substitute
from ..errors import brief
from ..framework import distributed, execution_state, intercept, tensors
from ..framework.layers import Layer, require_model_and_loss
from ..framework.names import fresh_names
from ..framework.observers import ReplayRefused, unobserved
from ..framework.tensors import Tensor
from ..replay.sandbox import sandbox
from . import fix, masks
from .data import HALF_TYPES
from .emulator import Emulator
from .ledger import Ledger
from .rules import Setting, decorated_tensors

Loss = Callable[[Any], Any]

NO_BACKWARD = "Only forward was audited: there is no loss, or it needs no gradient."
_MADE_UP_LOSS = "No loss was given. The gradients and the loss scale are for a randomly weighted mean of the outputs."


class Step(NamedTuple):
    """Describes the call to audit."""

    model: Layer
    args: tuple
    kwargs: dict
    site: Site | None  # the line to name for an op that no user code called
    loss: Loss | None = None
    # In place of a loss: the gradient of each output tensor that has one, by its position.
    output_gradients: Mapping[int, Tensor] | None = None


class Outcome(NamedTuple):
    """Holds what one pass gave."""

    ledger: Ledger
    outputs: list[np.ndarray] | None  # None if the model raised an exception, after an overflow or under a fix
    gradient_peaks: Mapping[str, float]  # of each weight, by its name; only a pass in float32 measures them


def checked_step(model: Any, inputs: Sequence[Any], loss: Loss | None) -> Step:
    """Return the step for the arguments of `audit`, or raise an error that says what is wrong with them."""
    require_model_and_loss(model, loss)
    if not paddle.in_dynamic_mode():
        raise RuntimeError("nanwatch audits dynamic graphs only. Call paddle.disable_static() first.")
    model = distributed.unwrap(model)
    require_float32(model)
    return Step(model, tuple(inputs), {}, user_site(), loss)


def require_float32(model: Layer) -> None:
    """Raise ValueError if the model's weights are not float32."""
    for name, weight in model.named_parameters():
        dtype = tensors.name_of_dtype(weight.dtype)
        if dtype in HALF_TYPES:
            raise ValueError(f"the audit needs a float32 model, but {name} is {dtype}. Audit it before amp.decorate")
        if dtype == "float64":
            raise ValueError(f"the audit needs a float32 model, but {name} is float64")


def output_tensors(output: Any) -> list[Tensor]:
    """List the tensors in what a model has returned."""
    return leaves(output, Tensor, OBJECT_LEVELS)


def copy_of_input(tensor: Tensor) -> Tensor:
    """Return a copy that the model may write to, outside any graph."""
    copy = tensors.copy_of(tensor)
    copy.stop_gradient = tensor.stop_gradient
    return copy


class Runner:
    """Runs a step in different settings. Each pass draws the same random numbers."""

    def __init__(self, step: Step) -> None:
        self.model = step.model
        self.failed_fixes: list[str] = []  # a sentence for each
        self._step = step
        self._inventory = Inventory(step.model)

    @functools.cached_property
    def reference(self) -> Outcome:
        """The pass in float32."""
        return self.run(Setting())

    def run(self, setting: Setting) -> Outcome:
        """Run forward and backward once."""
        ledger = Ledger()
        try:
            with self._isolated():
                return self._run_pass(setting, ledger)
        except ReplayRefused as refusal:
            raise RuntimeError(f"this model cannot be audited: {refusal}") from None
        except Exception as error:
            if is_interruption(error) or not (ledger.findings or setting.has_fix):
                raise
            if ledger.findings:
                ledger.remark(f"After a value became non-finite or too large, the pass ended with {brief(error)}")
            else:
                self.failed_fixes.append(f"One fix that was tried ended with {brief(error)}")
            return Outcome(ledger, None, {})

    @contextlib.contextmanager
    def _isolated(self) -> Iterator[None]:
        """Hide a block from any watch, and undo what it changes."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(intercept.intercepting())
            stack.enter_context(unobserved())
            stack.enter_context(sandbox([self._inventory], arguments=[self._step.args, self._step.kwargs]))
            stack.enter_context(execution_state.modes(None, gradients=True))
            stack.enter_context(fresh_names())
            yield

    def _run_pass(self, setting: Setting, ledger: Ledger) -> Outcome:
        step = self._step
        _keep_in_float32(step.model, setting.kept)
        args, kwargs = substitute((step.args, step.kwargs), Tensor, copy_of_input)
        decorated = decorated_tensors(step.model, setting)
        emulator = Emulator(setting, ledger, self._inventory.layers, decorated, step.site)
        with emulator.running(sys._getframe()):
            output = step.model(*args, **kwargs)
            outputs = [emulator.own(tensor) for tensor in output_tensors(output)]
            arrays = _read_results(outputs, emulator, ledger)
            if step.loss is None:
                roots = self._roots_without_loss(output, outputs, ledger)
            else:
                loss = emulator.own(_checked_loss(step.loss(output)))
                _read_results([loss], emulator, ledger)
                roots = [(loss, np.ones(loss.shape))]
            _run_backward(roots, setting.loss_scale, ledger)
            gradient_peaks = {}
            if setting.dtype == "float32":
                gradient_peaks = emulator.gradient_peaks(step.model)
        return Outcome(ledger, arrays, gradient_peaks)

    def _roots_without_loss(self, output: Any, outputs: list[Tensor], ledger: Ledger) -> list[tuple[Tensor, Any]]:
        """Choose where backward starts, and with which gradients, if no loss was given."""
        given = self._step.output_gradients
        if given is not None:
            with unobserved():
                pairs = [(tensor, given[index]) for index, tensor in enumerate(outputs) if index in given]
                return [(tensor, tensors.to_host(seed).data) for tensor, seed in pairs if tensor.shape == seed.shape]
        if not self._step.model.training:
            return []
        if isinstance(output, dict) and isinstance(output.get("loss"), Tensor):
            outputs = [output["loss"]]
        roots = [tensor for tensor in outputs if not tensor.stop_gradient and 0 not in tensor.shape]
        if len(roots) == 1 and roots[0].shape in ([], [1]):  # the model returns its loss
            return [(roots[0], np.ones(roots[0].shape))]
        if roots:
            ledger.remark(_MADE_UP_LOSS)
        random = np.random.RandomState(0)
        return [(root, random.uniform(-1, 1, root.shape) / np.prod(root.shape)) for root in roots]


def _keep_in_float32(model: Layer, names: Sequence[str]) -> None:
    """Apply the code that the report prints. The sandbox takes it off again."""
    namespace: dict[str, Any] = {"paddle": paddle}
    exec(compile(fix.KEEP_FLOAT32, "<frozen nanwatch fix>", "exec"), namespace)  # such a file is not the user's
    layers = dict(model.named_sublayers())
    for name in names:
        namespace["keep_float32"](layers[name])


def _checked_loss(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor):
        raise TypeError(f"loss must return a tensor, not {type(loss).__name__}")
    return loss


def _read_results(results: Sequence[Tensor], emulator: Emulator, ledger: Ledger) -> list[np.ndarray]:
    """Copy outputs to the host, and tell the ledger of those that are not finite."""
    arrays = []
    with unobserved():
        for tensor in results:
            array = np.array(tensors.to_host(tensor).data)
            arrays.append(array)
            taint = emulator.taint_of(tensor)
            if taint is not None:
                is_only_masked = bool((np.isfinite(array) | masks.masked_elements(array)).all())
                is_made_as_mask = taint.origin is None or not taint.origin.place.op.startswith("log")
                ledger.note_output(taint, may_hold_mask=is_only_masked and is_made_as_mask)
    return arrays


def _run_backward(roots: Sequence[tuple[Tensor, Any]], loss_scale: float, ledger: Ledger) -> None:
    starts = []
    seeds = []
    with unobserved():
        for root, gradient in roots:
            if not root.stop_gradient and tensors.is_float(root):
                starts.append(root)
                seed = paddle.to_tensor(np.asarray(gradient, "float64") * loss_scale, root.dtype, root.place)
                seeds.append(seed.reshape(root.shape))
    if starts:
        tensors.backward_from(starts, seeds)
    else:
        ledger.remark(NO_BACKWARD)
