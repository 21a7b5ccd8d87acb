"""Tells a listener about optimizer updates, loss scaling, and reads of values and gradients."""

from __future__ import annotations

import functools
import inspect
from typing import Any, Callable, Iterator, Protocol

import paddle

from .. import fleet, fused_shards
from ..observers import Observer, current, is_watched, observing, refuse_in_replay, unobserved
from ..optimizers import Optimizer, OptimizerState, new_accumulator, new_master_weight, unwrap
from ..patches import Patches
from ..tensors import Tensor

# The observer inside fleet's optimizer wrappers. They touch every gradient and weight. That is no part of the step, so
# none of it is taped.
IN_FLEET = Observer(is_watching=True)

# Optimizers have no hook. Each class overrides `step`, and `paddle.Model` calls `minimize` instead.
_UPDATE_METHODS = ("step", "minimize", "_apply_optimize")
_FLEET_WRAPPER_METHODS = ("step", "_step", "minimize", "clear_grad")


class UpdateListener(Protocol):
    """Hears of updates, and of what leads up to one."""

    def on_update(self, optimizer: Optimizer, run: Callable[[], Any], takes_closure: bool) -> Any:
        """Call `run` and return its result, unless the update is to be left out."""

    def on_new_state(self, optimizer: Optimizer, new: OptimizerState) -> None:
        """Note that an optimizer has made a tensor of its state, or has looked one up, before any update to it."""

    def on_scale(self, scaler: Any, loss: Tensor, scaled: Tensor) -> None:
        """Note that a GradScaler has scaled a loss."""

    def before_read(self) -> None:
        """Note that the program is about to bring a tensor's values to the host."""

    def before_gradient_read(self) -> None:
        """Note that the program is about to ask for a gradient, as any update by hand must."""


class UpdateEvents:
    """Makes the patches behind an UpdateListener."""

    def __init__(self, listener: UpdateListener, patches: Patches) -> None:
        self._listener = listener
        self._patches = patches
        self._optimizer_classes: set[type] = set()
        self._covers_reads = False
        self._covers_gradient_reads = False

    def install(self) -> None:
        """Make the patches that every watch needs. Reads are covered only on request."""
        self._patches.wrap(paddle.amp.AmpScaler, "scale", self._around_scale)
        self._patches.wrap(Optimizer, "_add_accumulator", self._around_new_accumulator)
        self._patches.wrap(Optimizer, "_create_master_weight", self._around_new_master_weight)
        for cls in fleet.optimizer_wrappers():
            self._wrap_own_methods(cls, _FLEET_WRAPPER_METHODS, _around_fleet_wrapper)
        self.cover_optimizers()

    def cover_optimizers(self) -> None:
        """Patch each optimizer class that is not patched yet.

        fleet's wrappers are left out. They run even in an update that is skipped, as they do when a scaler skips one.
        """
        new_classes = set(_class_and_subclasses(Optimizer)) - self._optimizer_classes
        for cls in new_classes:
            self._optimizer_classes.add(cls)
            if not cls.__module__.startswith("paddle.distributed."):
                self._wrap_own_methods(cls, _UPDATE_METHODS, self._around_update)

    def cover_reads(self) -> None:
        """Patch the two methods in which every way to bring a tensor's values to the host ends."""
        if self._covers_reads:
            return
        self._patches.wrap(Tensor, "numpy", self._around_read)
        self._patches.wrap(Tensor, "item", self._around_read)
        self._covers_reads = True

    def cover_gradient_reads(self) -> None:
        """Patch the ways to ask a tensor for its gradient, and the GradScaler's way, which goes through C++."""
        if self._covers_gradient_reads:
            return
        self._covers_gradient_reads = True
        for name in ("grad", "grad_"):
            attribute = inspect.getattr_static(Tensor, name)
            read = self._announcing_gradient_read(attribute.__get__)
            self._patches.set(Tensor, name, property(read, attribute.__set__, doc=attribute.__doc__))
        for name in ("_grad_ivar", "_grad_value"):
            self._patches.set(Tensor, name, self._announcing_gradient_read(getattr(Tensor, name)))
        self._patches.wrap(paddle.amp.AmpScaler, "_unscale", self._around_unscale)

    def _wrap_own_methods(self, cls: type, names: tuple[str, ...], around: Callable[..., Any]) -> None:
        """Wrap those of the named methods that the class defines itself."""
        for name in names:
            if name in vars(cls):
                self._patches.wrap(cls, name, around)

    def _around_update(self, method: Any, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        refuse_in_replay("refused.update")
        if not is_watched():
            return method(optimizer, *args, **kwargs)
        real_optimizer = unwrap(optimizer)
        if real_optimizer is None:
            return method(optimizer, *args, **kwargs)
        if fused_shards.are_in_use():
            with unobserved():
                fused_shards.finish_gradients()
        takes_closure = any(map(callable, [*args, *kwargs.values()]))
        run = functools.partial(method, optimizer, *args, **kwargs)
        result = self._listener.on_update(real_optimizer, run, takes_closure)
        if result is None and method.__name__ == "minimize":
            return [], []  # the listener left the update out, and GradScaler unpacks what `minimize` returns
        return result

    def _around_new_accumulator(
        self, add: Any, optimizer: Optimizer, name: str, param: Tensor, *args: Any, **kwargs: Any
    ) -> Any:  # `name` and `param` are Paddle's keywords
        tensor = add(optimizer, name, param, *args, **kwargs)
        if isinstance(tensor, Tensor):  # in a static graph it is none
            self._listener.on_new_state(optimizer, new_accumulator(optimizer, name, param, tensor))
        return tensor

    def _around_new_master_weight(self, create: Any, optimizer: Optimizer, param: Tensor) -> Any:
        tensor = create(optimizer, param)
        if isinstance(tensor, Tensor):
            self._listener.on_new_state(optimizer, new_master_weight(param, tensor))
        return tensor

    def _around_scale(self, scale: Any, scaler: Any, var: Tensor) -> Tensor:  # the program may pass `var` by name
        scaled = scale(scaler, var)
        if is_watched():
            self._listener.on_scale(scaler, var, scaled)
        return scaled

    def _around_unscale(self, unscale: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if current.observer.is_watching:
            self._listener.before_gradient_read()
        return unscale(*args, **kwargs)

    def _around_read(self, read: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if current.observer.is_watching:
            self._listener.before_read()
        return read(*args, **kwargs)

    def _announcing_gradient_read(self, read: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
        """Return a function that tells the listener, and then calls `read`."""

        def announce_and_read(tensor: Tensor) -> Any:
            __tracebackhide__ = True
            if current.observer.is_watching:
                self._listener.before_gradient_read()
            return read(tensor)

        return announce_and_read


def _around_fleet_wrapper(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    if not is_watched():
        return method(*args, **kwargs)
    with observing(IN_FLEET):
        return method(*args, **kwargs)


def _class_and_subclasses(cls: Any) -> Iterator[type]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from _class_and_subclasses(subclass)
