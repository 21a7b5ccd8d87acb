"""The state that an op's result depends on besides its arguments: precision mode, gradient mode, randomness."""

from __future__ import annotations

import contextlib
import random
import sys
import threading
from typing import Any, Iterator, NamedTuple

import numpy as np
import paddle
from paddle.base import core, framework
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker

from .patches import Patches
from .tensors import place_named

_O0 = core.AmpLevel.O0
_O0_NUMBER = int(_O0)

_tracker = get_rng_state_tracker()  # fleet keeps streams of its own, for dropout under tensor parallelism

grad_enabled = getattr(core, "_has_grad", paddle.is_grad_enabled)


class Amp(NamedTuple):
    level: Any
    dtype: str
    promote: bool
    lists: tuple

    def __str__(self) -> str:
        return f"{self.level.name} {self.dtype}"


def current_amp() -> Amp | None:
    tracer = framework._dygraph_tracer()
    level = tracer._amp_level
    if level is _O0 or int(level) == _O0_NUMBER:
        return None
    return Amp(level, tracer._amp_dtype, tracer._use_promote, tracer._get_amp_op_list())


@contextlib.contextmanager
def modes(amp: Amp | None, gradients: bool) -> Iterator[None]:
    tracer = framework._dygraph_tracer()
    earlier = Amp(tracer._amp_level, tracer._amp_dtype, tracer._use_promote, tracer._get_amp_op_list())

    def apply(state: Amp) -> None:
        tracer._amp_level, tracer._amp_dtype, tracer._use_promote = state[:3]
        tracer._set_amp_op_list(*state.lists)

    apply(amp or earlier._replace(level=_O0, dtype="float32"))
    try:
        with paddle.set_grad_enabled(gradients):
            yield
    finally:
        apply(earlier)


def on_device(device: str) -> contextlib.AbstractContextManager:
    """Ops that create tensors create them on `device`."""
    return framework._dygraph_place_guard(place_named(device))


def fresh_names() -> contextlib.AbstractContextManager:
    """Layers and tensors made in this block do not use up the names that end up in checkpoints."""
    return paddle.utils.unique_name.guard("nanwatch_")


class _Generators:
    """Paddle's for one place. The CPU's counts on every device: kernels that fall back to the CPU draw from it."""

    def __init__(self, place: Any) -> None:
        self.place, self.all = place, [core.default_cpu_generator()]
        if isinstance(place, core.CUDAPlace):
            self.all.append(core.default_cuda_generator(place.get_device_id()))
        elif isinstance(place, core.XPUPlace):
            self.all.append(core.default_xpu_generator(place.get_device_id()))
        elif isinstance(place, core.CustomPlace):
            self.all.append(core.default_custom_device_generator(place))


class RandomState:
    """The random streams that an op can draw from."""

    _latest = _Generators(None)

    def __init__(self) -> None:
        place, generators = framework._current_expected_place_(), RandomState._latest
        if generators.place is not place:
            generators = RandomState._latest = _Generators(place)
        self._generators = generators.all
        self._states = list(map(core.Generator.get_state, generators.all))

    def restore(self) -> None:
        for generator, state in zip(self._generators, self._states):
            generator.set_state(state)


class HostRandomState(RandomState):
    """The streams that Python code can draw from."""

    def __init__(self) -> None:
        RandomState.__init__(self)
        self._python = random.getstate()
        self._numpy = np.random.get_state(legacy=False)
        self._tracked = _tracker.get_states_tracker() if _tracker.states_ else None

    def restore(self) -> None:
        if self._tracked:
            _tracker.set_states_tracker(dict(self._tracked))
        super().restore()
        random.setstate(self._python)
        np.random.set_state(self._numpy)


@contextlib.contextmanager
def random_state_kept() -> Iterator[None]:
    state = HostRandomState()
    try:
        yield
    finally:
        state.restore()


class ExecutionState(NamedTuple):
    amp: Amp | None
    gradients: bool
    random: RandomState | None

    def with_random(self, random: RandomState) -> ExecutionState:
        return ExecutionState(self.amp, self.gradients, random)

    def resumed(self) -> contextlib.AbstractContextManager:
        if self.random:
            self.random.restore()
        return modes(self.amp, self.gradients)


_remembered: dict[tuple[int, bool], ExecutionState] = {}  # by thread and gradient mode
_is_announced = False


def announce_amp_changes(patches: Patches) -> None:
    """Paddle assigns the level whenever it changes any part of the precision mode."""

    def announcing(level: property) -> property:
        def assign(owner: object, value: object) -> None:
            level.__set__(owner, value)
            _remembered.clear()

        return property(level.__get__, assign)

    for cls in filter(None, [core.Tracer, getattr(core, "AmpAttrs", None)]):
        patches.set(cls, "_amp_level", announcing(vars(cls)["_amp_level"]))
    _remembered.clear()
    patches.set(sys.modules[__name__], "_is_announced", True)


def current_execution_state() -> ExecutionState:
    """Without the random streams. It is remembered, since to ask Paddle takes as long as a small op."""
    key = threading.get_ident(), grad_enabled()
    execution_state = _remembered.get(key) if _is_announced else None
    if execution_state is None:
        execution_state = _remembered[key] = ExecutionState(current_amp(), grad_enabled(), None)
    return execution_state
