"""Runs each op with its float32 kernel, and rounds what would be in half precision.

Such a tensor stays float32 for the kernels, but its `dtype` shows the half type. So Python code that casts, or that
looks at a type, takes the path that it would take under `auto_cast`.
"""

from __future__ import annotations

import contextlib
import functools
import math
from types import FrameType
from typing import Any, Callable, Iterator, Mapping, Sequence

import numpy as np
import paddle

from ..capture.inventory import LayerInfo
from ..core import traits
from ..core.sites import Site, user_site
from ..core.trees import leaves, substitute
from ..framework import auto_cast, execution_state, intercept, tensors
from ..framework.collectives import Collective
from ..framework.layers import Layer
from ..framework.observers import Observer, current, observing, refuse_in_replay, unobserved
from ..framework.ops import OpSpec, describe, outs_in
from ..framework.tensors import Tensor
from ..scan.choose import scan_now
from . import masks
from .data import HALF_TYPES, RANGE
from .gradients import Gradients, Node
from .ledger import Ledger, Place, Taint
from .rounding import Reading
from .rules import TYPED_BY_FIRST_INPUT, Rule, Rules, Setting
from .stand_ins import StandIns
from .values import Value, Values, is_emulated, read

# Ops whose other results are statistics or scratch space, and stay in float32.
_ONLY_FIRST_RESULT = traits.NORMS | (traits.SOFTMAXES & traits.RANDOM)
# Ops whose inputs get no hook of their own: the result may be a view, or the gradient may be sparse.
_UNHOOKED = (traits.MOVERS - {"cast"}) | {"embedding", "as_strided", "view_dtype", "diagonal", "tensor_unfold"}
_ROW_SOFTMAXES = ("softmax", "log_softmax")
_INFINITIES = ("inf", "-inf")  # Paddle 2.6 passes some numbers as text

_MATMUL = describe("Tensor", "__matmul__", lambda x, y: paddle.matmul(x, y))
_ADD = describe("Tensor", "__add__", lambda x, y: paddle.add(x, y))


class Emulator:
    """Observes one pass, and writes what it finds into a ledger."""

    def __init__(
        self,
        setting: Setting,
        ledger: Ledger,
        names: Mapping[int, LayerInfo],
        decorated: dict[int, Tensor],
        site: Site | None,
    ) -> None:
        self._setting = setting
        self._ledger = ledger
        self._names = names
        self._default_site = site
        self._rules = Rules(setting)
        self._values = Values(setting, ledger)
        self._gradients = Gradients(self._values, ledger)
        self._stand_ins = StandIns(self._values, self._gradients, ledger, decorated)
        self._observer = Observer(self._on_op, self._on_layer, self._on_backward, on_program=_refuse_program)
        self._layer: str | None = None
        self._boundary: FrameType | None = None
        self._backward_depth = 0
        self._last_cast: Value | None = None

    @contextlib.contextmanager
    def running(self, boundary: FrameType) -> Iterator[None]:
        """Emulate the ops of a block. An op's line is looked for only in the calls that `boundary` makes."""
        self._boundary = boundary
        half_types_shown = auto_cast.showing_dtype(self._setting.dtype, self._is_shown_as_half)
        try:
            with half_types_shown, auto_cast.wrapping_to(self._around_to), observing(self._observer, is_replay=True):
                yield
        finally:
            self._boundary = None
            self._stand_ins.close()

    def own(self, tensor: Tensor) -> Tensor:
        """Return the tensor that stands for an output in this pass. A model may return one of its inputs or weights."""
        with unobserved():
            return self._stand_ins.argument_for(tensor, Place("output", "", self._default_site, "forward"))

    def gradient_peaks(self, model: Layer) -> dict[str, float]:
        """Return the largest gradient of each weight that has got one in this pass, by its name."""
        gradients = {}
        with unobserved():
            for name, weight in model.named_parameters():
                gradient = self._stand_ins.gradient_for(weight)
                if gradient is not None:
                    gradients[name] = gradient
            return dict(zip(gradients, scan_now(list(gradients.values())).peaks))

    def taint_of(self, tensor: Tensor) -> Taint | None:
        return self._values.of(tensor).taint

    def _is_shown_as_half(self, tensor: Tensor) -> bool:
        if current.observer is not self._observer:
            return False
        if self._stand_ins.is_decorated(tensor):
            with unobserved():
                return is_emulated(tensor)
        return self._values.of(tensor).is_half

    def _around_to(self, to: Callable[..., Tensor], tensor: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        """Run `Tensor.to`. In Paddle 2.6 it casts, and then gives the result's memory to the tensor itself."""
        __tracebackhide__ = True
        if current.observer is not self._observer:
            return to(tensor, *args, **kwargs)
        if self._values.find(tensor) is None:  # a weight or another tensor of the program's, which must not change
            tensor = tensor.clone()
        self._last_cast = None
        result = to(tensor, *args, **kwargs)
        if result is tensor and self._last_cast is not None:
            self._values.bind(tensor, self._last_cast)
        return result

    def _on_layer(self, call: Callable[..., Any], layer: Layer, args: tuple, kwargs: dict) -> Any:
        __tracebackhide__ = True
        outer = self._layer
        info = self._names.get(id(layer))
        if info is not None:
            self._layer = info.name
        try:
            return call(layer, *args, **kwargs)
        finally:
            self._layer = outer

    def _on_backward(self, run: Callable[[], Any], *_: Any) -> Any:
        self._backward_depth += 1
        try:
            return run()
        finally:
            self._backward_depth -= 1

    def _on_op(self, spec: OpSpec, args: tuple, kwargs: dict) -> Any:
        __tracebackhide__ = True
        if isinstance(spec, Collective) and len(spec.ranks) != 1:
            refuse_in_replay("refused.collective")
        if not paddle.in_dynamic_mode() or spec.attribute in (intercept.STATIC, intercept.PYLAYER_BACKWARD):
            return spec.function(*args, **kwargs)

        place = self._place_of(spec, args)
        with unobserved():
            for tensor in spec.written(args):
                self._stand_ins.separate(tensor, place)
            args, kwargs = substitute((args, kwargs), Tensor, lambda each: self._stand_ins.argument_for(each, place))
        if spec.is_composite or spec.name == "register_hook":
            return self._run_composite(spec, args, kwargs)
        with unobserved(), _without_real_casts():
            if spec.attribute == "linear" and len(args) == 3 and not auto_cast.casts_bias_of_linear():
                product = self._run(_MATMUL, place, args[:2], {})
                if args[2] is None:
                    return product
                return self._run(_ADD, place._replace(op="add"), (product, args[2]), {})
            return self._run(spec, place, args, kwargs)

    def _place_of(self, spec: OpSpec, args: tuple) -> Place:
        name = spec.name
        if spec.attribute == "_run_custom_op":
            name = args[0]
        site = user_site(self._boundary)
        if site is None:
            site = self._default_site
        phase = "forward"
        if self._backward_depth and not execution_state.grad_enabled():  # with gradients on, it is a `recompute`
            phase = "backward"
        return Place(name, self._layer, site, phase)

    def _run_composite(self, spec: OpSpec, args: tuple, kwargs: dict) -> Any:
        """Run a PyLayer or `paddle.grad`. The ops inside it are emulated one by one."""
        result = spec.function(*args, **kwargs)
        with unobserved():
            for tensor in leaves(result, Tensor):
                self._values.bind(tensor, self._values.of(tensor))
            if spec.attribute == intercept.GRAD:
                self._type_gradients(args[1], result)
        return result

    def _type_gradients(self, inputs: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> None:
        """Give each result of `paddle.grad` the type of the tensor whose gradient it is."""
        for tensor, gradient in zip(inputs, gradients):
            if gradient is not None and self._values.of(tensor).is_half:
                self._values.bind(gradient, self._values.of(tensor)._replace(reading=Reading(), taint=None))

    def _run(self, spec: OpSpec, place: Place, args: tuple, kwargs: dict) -> Any:
        """Cast an op's inputs, run it, and judge and round its results."""
        written = [*spec.written(args), *outs_in(kwargs)]
        for tensor in written:
            self._stand_ins.before_write(tensor)
        inputs = [tensor for tensor in leaves((args, kwargs), Tensor) if is_emulated(tensor)]
        typed = inputs
        if spec.name in TYPED_BY_FIRST_INPUT:
            typed = inputs[:1]
        rule = self._rule_for(spec, inputs)
        is_half = self._is_half(spec, rule, typed, written)
        suspects = [place, *self._producers_of(inputs)]
        entry = self._entry_for(place, rule, inputs)
        node = Node(place)

        replacements = {}
        for tensor in typed:
            if id(tensor) not in replacements and not any(tensor is each for each in written):
                replacements[id(tensor)] = self._prepare(tensor, spec, rule, node, suspects)
        args, kwargs = substitute((args, kwargs), Tensor, lambda tensor: replacements.get(id(tensor), tensor))
        inputs = [replacements.get(id(tensor), tensor) for tensor in inputs]

        asked = _float_type_in([*args, *kwargs.values()])
        if asked is not None:
            is_half = asked in HALF_TYPES and self._setting.dtype != "float32"
            args = tuple(map(_widened, args))
            kwargs = {name: _widened(argument) for name, argument in kwargs.items()}
        if spec.attribute == "cast" and inputs and asked in ("float32", *HALF_TYPES):
            result = inputs[0].clone()  # a cast to the same type may return its input
        else:
            result = spec.function(*args, **kwargs)

        outputs = self._outputs_of(spec, args, result)
        taint = self._judge(spec, suspects, inputs, outputs, args, kwargs)
        for tensor, reading in outputs:
            value = Value(is_half, reading, producer=place, entry=entry)
            if not reading.is_finite:
                value = value._replace(taint=taint)
            self._finish(tensor, value, spec, inputs, suspects)
            self._gradients.watch_result(tensor, node, is_half)
            if spec.attribute == "cast":
                self._last_cast = self._values.of(tensor)
        if any(map(self._is_harmed, [*inputs, *leaves(outputs, Tensor)])):
            node.mark_as_harmed()
        return result

    def _rule_for(self, spec: OpSpec, inputs: Sequence[Tensor]) -> Rule:
        if spec.is_in_place:  # `auto_cast` leaves these alone
            return Rule.FOLLOW
        name = spec.name
        if name == "pow" and len(inputs) > 1:
            name = "elementwise_pow"
        return self._rules.rule_for(name, in_backward=self._backward_depth > 0)

    def _is_half(self, spec: OpSpec, rule: Rule, typed: Sequence[Tensor], written: Sequence[Tensor]) -> bool:
        if spec.is_in_place and written:
            return self._values.of(written[0]).is_half
        if not typed or rule is Rule.BLACK:
            return False
        return rule is Rule.WHITE or all(self._values.of(tensor).is_half for tensor in typed)

    def _is_harmed(self, tensor: Tensor) -> bool:
        taint = self._values.of(tensor).taint
        return taint is not None and not taint.is_mask

    def _producers_of(self, inputs: Sequence[Tensor]) -> list[Place]:
        """List the ops that gave these inputs in half precision, and then those at which it began."""
        values = [value for value in map(self._values.of, inputs) if value.is_half]
        places = [value.producer for value in values] + [value.entry for value in values]
        return [place for place in places if place is not None]

    def _entry_for(self, place: Place, rule: Rule, inputs: Sequence[Tensor]) -> Place | None:
        """Return the op at which the half precision of an op's results began."""
        if rule is Rule.WHITE:
            return place
        for value in map(self._values.of, inputs):
            if value.is_half and value.entry is not None:
                return value.entry
        return None

    def _prepare(self, tensor: Tensor, spec: OpSpec, rule: Rule, node: Node, suspects: Sequence[Place]) -> Tensor:
        """Return what an op gets for one input: cast if the op is on the white list, and with a hook for backward."""
        value = self._values.of(tensor)
        needs_hook = not tensor.stop_gradient and execution_state.grad_enabled() and spec.name not in _UNHOOKED
        if value.is_half:
            self._gradients.note_use(tensor, node)

        if rule is Rule.WHITE and (not value.is_half or self._values.is_too_large(value)):
            tensor = tensor.clone()
            value = self._values.narrow(tensor, value, suspects[:1], may_be_mask=spec.name in masks.ABSORBERS)
        elif needs_hook:
            tensor = auto_cast.new_node(tensor)
        self._values.bind(tensor, value)
        if needs_hook:
            self._gradients.watch_input(tensor, node, value.is_half, suspects[1:])
        return tensor

    def _outputs_of(self, spec: OpSpec, args: tuple, result: Any) -> list[tuple[Tensor, Reading]]:
        """Measure the results that are emulated. The others are only marked as this pass's own."""
        outputs = []
        for index, tensor in enumerate(spec.results(args, result)):
            if self._values.find(tensor) is None:
                self._values.bind(tensor, Value(is_half=False))
            if not is_emulated(tensor) or (index > 0 and spec.name in _ONLY_FIRST_RESULT):
                continue
            if spec.name in traits.UNINITIALISED:
                tensors.overwrite(tensor, paddle.zeros_like(tensor))
            outputs.append((tensor, read(tensor)))
        return outputs

    def _judge(
        self,
        spec: OpSpec,
        suspects: Sequence[Place],
        inputs: Sequence[Tensor],
        outputs: list[tuple[Tensor, Reading]],
        args: tuple,
        kwargs: dict,
    ) -> Taint | None:
        """Tell the ledger what an op did with non-finite values, and return the taint of its results."""
        taints = [value.taint for value in map(self._values.of, inputs) if value.taint is not None]
        if spec.name in _ROW_SOFTMAXES and taints and taints[0].is_mask and outputs:
            rows = masks.fully_masked_rows(auto_cast.float32_values(inputs[0]), _axis_in(args, kwargs))
            if rows.any():
                origin = taints[0].origin
                if origin is not None and origin.kind == RANGE:  # the CPU's kernel may hide what a GPU's gives
                    outputs[0] = (outputs[0][0], _fill_with_nan(outputs[0][0], rows))
                return self._ledger.report_mask(suspects, taints, math.nan)
        reading = None
        if outputs:
            reading = functools.reduce(Reading.joined, [each for _, each in outputs])
        writes_inf = reading is not None and reading.has_inf and _has_infinite_number(args, kwargs)
        return self._ledger.follow(suspects, taints, reading, writes_inf or spec.name == "assign_value")

    def _finish(
        self, tensor: Tensor, value: Value, spec: OpSpec, inputs: Sequence[Tensor], suspects: Sequence[Place]
    ) -> None:
        """Round one result if it is in half precision, and remember what it holds."""
        is_view = not spec.is_in_place and any(tensors.storage(tensor) == tensors.storage(each) for each in inputs)
        if is_view and inputs:
            value = value._replace(is_half=self._values.of(inputs[0]).is_half)
        if value.is_half and not is_view:
            has_large_input = any(self._values.is_too_large(self._values.of(each)) for each in inputs)
            is_inherited = has_large_input and value.entry != suspects[0]  # an op that casts its inputs is to blame
            value = self._values.narrow(tensor, value, suspects, spec.name in masks.CARRIERS, is_inherited)
        else:
            self._ledger.note_peak(suspects[0], value.is_half, value.reading.peak)
        self._values.bind(tensor, value)


def _refuse_program(_: Any) -> None:
    raise ValueError("the ops of a loaded program cannot be seen here. Use `nanwatch audit MODEL --input FILE`")


def _without_real_casts() -> contextlib.AbstractContextManager:
    """Return a block in which Paddle casts nothing, even if the model has opened an `auto_cast` block on a GPU."""
    if execution_state.current_amp() is None:
        return contextlib.nullcontext()
    return execution_state.modes(None, execution_state.grad_enabled())


def _type_named_by(argument: Any) -> str | None:
    if isinstance(argument, tensors.DTYPE_CLASSES):
        return tensors.name_of_dtype(argument)
    if isinstance(argument, (str, np.dtype)):
        return str(argument)
    return None


def _float_type_in(arguments: Sequence[Any]) -> str | None:
    """Return the floating-point type that an op is asked to give, if any."""
    for argument in reversed(arguments):
        name = _type_named_by(argument)
        if name in ("float32", "float64", *HALF_TYPES):
            return name
    return None


def _widened(argument: Any) -> Any:
    if _type_named_by(argument) in HALF_TYPES:
        return paddle.float32
    return argument


def _has_infinite_number(args: tuple, kwargs: dict) -> bool:
    numbers = leaves((args, kwargs), (float, np.floating, str))
    return any(str(number) in _INFINITIES for number in numbers)


def _axis_in(args: tuple, kwargs: dict) -> int:
    """Return the axis of a softmax."""
    for axis in (*args[1:2], kwargs.get("axis"), kwargs.get("dim")):
        if isinstance(axis, int):
            return axis
    return -1


def _fill_with_nan(tensor: Tensor, where: np.ndarray) -> Reading:
    values = auto_cast.float32_values(tensor)
    values[where] = np.nan
    auto_cast.write_back(tensor, values)
    return read(tensor)
