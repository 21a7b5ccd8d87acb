"""The state that an op's result depends on besides its arguments: precision mode, gradient mode, randomness."""

from __future__ import annotations

import contextlib
import ctypes
import random
from typing import Any, Iterator, NamedTuple

import numpy as np
import paddle
from paddle.base import core, framework

from .tensors import place_named

_O0 = core.AmpLevel.O0
_O0_NUMBER = int(_O0)
_MT19937_BYTES = 624 * 4 + 4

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


def paddle_random_state() -> list[tuple[Any, Any]]:
    """The CPU's generator counts on every device: kernels that fall back to the CPU draw from it."""
    generators = [core.default_cpu_generator()]
    place = framework._current_expected_place()
    if isinstance(place, core.CUDAPlace):
        generators.append(core.default_cuda_generator(place.get_device_id()))
    elif isinstance(place, core.XPUPlace):
        generators.append(core.default_xpu_generator(place.get_device_id()))
    elif isinstance(place, core.CustomPlace):
        generators.append(core.default_custom_device_generator(place))
    return [(generator, generator.get_state()) for generator in generators]


def host_random_mark() -> Any:
    """Changes when NumPy's global generator is used. Its real state costs 40 us to read; this costs one."""
    generator = np.random.mtrand._rand._bit_generator
    if type(generator) is np.random.MT19937:
        return ctypes.string_at(generator.ctypes.state_address, _MT19937_BYTES)
    return object()


class RandomState:
    __slots__ = ("_numpy", "_paddle", "_python")

    def __init__(self, python: bool = True, numpy: bool = True) -> None:
        self._paddle = paddle_random_state()
        self._python = random.getstate() if python else None
        self._numpy = np.random.get_state(legacy=False) if numpy else None

    def restore(self) -> None:
        for generator, state in self._paddle:
            generator.set_state(state)
        if self._python is not None:
            random.setstate(self._python)
        if self._numpy is not None:
            np.random.set_state(self._numpy)


@contextlib.contextmanager
def random_state_kept() -> Iterator[None]:
    state = RandomState()
    try:
        yield
    finally:
        state.restore()


class Ambient(NamedTuple):
    amp: Amp | None
    gradients: bool
    random: RandomState | None

    def resumed(self) -> contextlib.AbstractContextManager:
        if self.random:
            self.random.restore()
        return modes(self.amp, self.gradients)
