"""Saves and restores what an op's result depends on besides its arguments: AMP mode, gradient mode and randomness."""

from __future__ import annotations

import contextlib
import inspect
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

_O0 = core.AmpLevel.O0  # the level at which mixed precision is off
_O0_NUMBER = int(_O0)

_tracker = get_rng_state_tracker()  # fleet keeps streams of its own, for dropout under tensor parallelism

# Returns whether ops record a graph for backward. Paddle 2.6 has only the public function, which is slower.
grad_enabled = getattr(core, "_has_grad", paddle.is_grad_enabled)


class Amp(NamedTuple):
    """The settings of automatic mixed precision."""

    level: Any
    dtype: str
    promote: bool
    lists: tuple  # the ops that run in half precision, and those that must not

    @property
    def casts_products(self) -> bool:
        """Whether a matrix product runs in half precision."""
        _, in_float32 = self.lists
        return not {"matmul", "matmul_v2"} & set(in_float32)

    def __str__(self) -> str:
        return f"{self.level.name} {self.dtype}"


def current_amp() -> Amp | None:
    """Return this thread's settings of mixed precision, or None if that is off."""
    tracer = framework._dygraph_tracer()
    level = tracer._amp_level
    if level is _O0 or int(level) == _O0_NUMBER:
        return None
    return Amp(level, tracer._amp_dtype, tracer._use_promote, tracer._get_amp_op_list())


def _write_amp(tracer: Any, amp: Amp) -> None:
    tracer._amp_level = amp.level
    tracer._amp_dtype = amp.dtype
    tracer._use_promote = amp.promote
    tracer._set_amp_op_list(*amp.lists)


@contextlib.contextmanager
def modes(amp: Amp | None, gradients: bool) -> Iterator[None]:
    """Set the mixed precision and the gradient mode for a block. An `amp` of None turns mixed precision off."""
    tracer = framework._dygraph_tracer()
    earlier = Amp(tracer._amp_level, tracer._amp_dtype, tracer._use_promote, tracer._get_amp_op_list())
    if amp is None:
        amp = earlier._replace(level=_O0, dtype="float32")
    _write_amp(tracer, amp)
    try:
        with paddle.set_grad_enabled(gradients):
            yield
    finally:
        _write_amp(tracer, earlier)


def on_device(device: str) -> contextlib.AbstractContextManager:
    """Return a block in which ops create their new tensors on `device`."""
    return framework._dygraph_place_guard(place_named(device))


class _Generators:
    """Paddle's random generators for one place.

    The CPU's is among them on every device, since kernels that fall back to the CPU draw from it.
    """

    def __init__(self, place: Any) -> None:
        self.place = place
        self.all = [core.default_cpu_generator()]
        if isinstance(place, core.CUDAPlace):
            self.all.append(core.default_cuda_generator(place.get_device_id()))
        elif isinstance(place, core.XPUPlace):
            self.all.append(core.default_xpu_generator(place.get_device_id()))
        elif isinstance(place, core.CustomPlace):
            self.all.append(core.default_custom_device_generator(place))


class RandomState:
    """The state of the random streams that an op can draw from, at the time that this object was made."""

    _latest_generators = _Generators(None)  # kept, since the place seldom changes

    def __init__(self) -> None:
        place = framework._current_expected_place_()
        generators = RandomState._latest_generators
        if generators.place is not place:
            generators = _Generators(place)
            RandomState._latest_generators = generators
        self._generators = generators.all
        self._states = list(map(core.Generator.get_state, generators.all))

    def restore(self) -> None:
        """Put the streams back in this state."""
        for generator, state in zip(self._generators, self._states):
            generator.set_state(state)


class HostRandomState(RandomState):
    """The state of all the streams that Python code can draw from: also Python's, NumPy's and fleet's."""

    def __init__(self) -> None:
        RandomState.__init__(self)
        self._python = random.getstate()
        self._numpy = np.random.get_state(legacy=False)
        self._fleet = None
        if _tracker.states_:
            self._fleet = _tracker.get_states_tracker()

    def restore(self) -> None:
        if self._fleet:
            _tracker.set_states_tracker(dict(self._fleet))
        super().restore()
        random.setstate(self._python)
        np.random.set_state(self._numpy)


@contextlib.contextmanager
def random_state_kept() -> Iterator[None]:
    """Put all random streams back after a block, as if it had drawn nothing."""
    state = HostRandomState()
    try:
        yield
    finally:
        state.restore()


class ExecutionState(NamedTuple):
    """The state in which an op or a layer was called."""

    amp: Amp | None
    gradients: bool
    random: RandomState | None

    def with_random(self, random: RandomState) -> ExecutionState:
        return ExecutionState(self.amp, self.gradients, random)

    def resumed(self) -> contextlib.AbstractContextManager:
        """Restore the random streams now, and return a block in which the two modes apply."""
        if self.random is not None:
            self.random.restore()
        return modes(self.amp, self.gradients)


# To ask Paddle for the modes takes as long as a small op. So they are cached, by thread and gradient mode, for as long
# as changes of the mixed precision are announced.
_cached_states: dict[tuple[int, bool], ExecutionState] = {}
_is_announced = False


def announce_amp_changes(patches: Patches) -> None:
    """Clear the cache at each change of the mixed precision. Paddle assigns the level whenever it changes any part."""
    _clear_cache_at_new_level(patches, core.Tracer)
    if hasattr(core, "AmpAttrs"):  # from Paddle 3.0
        _clear_cache_at_new_level(patches, core.AmpAttrs)
    _cached_states.clear()
    patches.set(sys.modules[__name__], "_is_announced", True)  # as a patch, so that it is undone with the others


def _clear_cache_at_new_level(patches: Patches, cls: type) -> None:
    level = inspect.getattr_static(cls, "_amp_level")

    def assign(owner: object, value: object) -> None:
        level.__set__(owner, value)
        _cached_states.clear()

    patches.set(cls, "_amp_level", property(level.__get__, assign))


def current_execution_state() -> ExecutionState:
    """Return this thread's modes, without the random streams."""
    gradients = grad_enabled()
    key = (threading.get_ident(), gradients)
    state = _cached_states.get(key)
    if state is None or not _is_announced:
        state = ExecutionState(current_amp(), gradients, None)
        _cached_states[key] = state
    return state
