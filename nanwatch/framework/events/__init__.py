"""Tells a listener about updates, loss scaling, loading, saving, and buffers bound to another tensor."""

from __future__ import annotations

import functools
import inspect
from typing import Any, Callable, Iterator, Protocol

import paddle
from paddle.base import core

from ...core.sites import stack_frames
from .. import fleet, fused_shards, loaders
from ..intercept import refuse_in_replay
from ..layers import Layer, Structure, buffers_of, exported_layer, is_built
from ..observers import Observer, current, observing, unobserved
from ..ops import replace_aliases
from ..optimizers import Optimizer, unwrap
from ..patches import Patches
from ..tensors import Tensor

# Between them, fleet's wrappers touch every gradient and weight. That is no part of the step, so none of it is taped.
IN_FLEET = Observer(is_watching=True)
IN_SAVE = Observer()  # its content has been checked, so the saves inside it need not be


class UpdateListener(Protocol):
    """Hears of updates, and of what leads up to one."""

    def on_update(self, optimizer: Optimizer, run: Callable[[], Any], takes_closure: bool) -> Any:
        """Call `run`, unless the update is to be left out."""

    def on_scale(self, scaler: Any, loss: Tensor, scaled: Tensor) -> None: ...

    def before_read(self) -> None: ...

    def before_gradient_read(self) -> None: ...


class WriteListener(Protocol):
    """Hears of loads, and of other writes to weights and buffers."""

    def before_load(self) -> None: ...

    def on_load(self, layer: Layer, given: Any) -> None: ...

    def on_load_in_place(self, content: Any, path: Any) -> None: ...

    def on_file_read(self, path: Any, content: Any) -> None: ...

    def on_new_tensor(self, tensor: Tensor) -> None: ...

    def on_optimizer_load(self, optimizer: Optimizer, given: Any) -> None: ...

    def on_raw_write(self) -> None: ...

    def on_rebind(self, layer: Layer, name: str, tensor: Tensor) -> None: ...


class SaveListener(Protocol):
    """Hears of saves. A method that is given `run` must call it, or raise."""

    def on_save(self, content: Any, target: Any, run: Callable[[], Any]) -> Any: ...

    def before_save(self, content: Any, target: Any) -> None: ...

    def on_export(self, layer: Layer, target: Any, run: Callable[[], Any]) -> Any: ...


def _family(cls: Any) -> Iterator[type]:
    yield cls
    for child in cls.__subclasses__():
        yield from _family(child)


def _is_watched() -> bool:
    return current.observer.is_watching and paddle.in_dynamic_mode()


def _content_and_path(args: tuple, kwargs: dict) -> tuple[Any, Any]:
    """Find the first two arguments of a function that saves or loads, whether given by position or by name."""
    content = next((kwargs[name] for name in ("obj", "layer", "state_dict") if name in kwargs), None)
    path = kwargs.get("path", kwargs.get("f"))
    if args:
        content = args[0]
    if len(args) > 1:
        path = args[1]
    return content, path


class Events:
    """The patches behind a listener. It hears only of what happens in watched code, in dynamic-graph mode."""

    def __init__(
        self,
        updates: UpdateListener,
        writes: WriteListener,
        saves: SaveListener,
        on_thread_error: Callable[[BaseException, bool], None],
    ) -> None:
        self._updates = updates
        self._writes = writes
        self._saves = saves
        self._patches = Patches()
        self._optimizer_classes: set[type] = set()
        self._scaling(self._patches)
        self._loading(self._patches)
        self._saving(self._patches)
        self._saving_by_an_earlier_reference(self._patches)
        self._assignments(self._patches)
        self._raw_writes(self._patches)
        self._writes_from_a_vector(self._patches)
        self._fleet_wrappers(self._patches)
        loaders.follow_loaders(self._patches)
        loaders.follow_threads(self._patches, on_thread_error)
        self._covers_reads = False
        self._covers_gradient_reads = False
        self.cover_optimizers()

    def close(self) -> None:
        self._patches.undo()
        loaders.forget_batches()

    def cover_optimizers(self) -> None:
        """Optimizers have no hook, each overrides `step`, and paddle.Model calls `minimize` instead.

        fleet's wrappers are left to run even in an update that is skipped, as they are when a scaler skips one.
        """
        for cls in set(_family(Optimizer)) - self._optimizer_classes:
            self._optimizer_classes.add(cls)
            for name in ("step", "minimize", "_apply_optimize"):
                if name in vars(cls) and not cls.__module__.startswith("paddle.distributed."):
                    self._patches.wrap(cls, name, self._around_update)

    def _fleet_wrappers(self, patches: Patches) -> None:
        def around(method: Any, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if not _is_watched():
                return method(*args, **kwargs)
            with observing(IN_FLEET):
                return method(*args, **kwargs)

        for cls in fleet.optimizer_wrappers():
            for name in {"step", "_step", "minimize", "clear_grad"} & set(vars(cls)):
                patches.wrap(cls, name, around)

    def cover_reads(self) -> None:
        """Every way to bring a tensor's values to the host ends in one of these."""

        def around(read: Any, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if current.observer.is_watching:
                self._updates.before_read()
            return read(*args, **kwargs)

        for name in () if self._covers_reads else ("numpy", "item"):
            self._patches.wrap(Tensor, name, around)
        self._covers_reads = True

    def cover_gradient_reads(self) -> None:
        """Tell the listener when the program asks for a gradient, as any update by hand must."""
        if not self._covers_gradient_reads:
            self._covers_gradient_reads = True
            self._gradient_reads(self._patches)

    def _gradient_reads(self, patches: Patches) -> None:
        def announcing(read: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
            def announce_and_read(tensor: Tensor) -> Any:
                __tracebackhide__ = True
                if current.observer.is_watching:
                    self._updates.before_gradient_read()
                return read(tensor)

            return announce_and_read

        grad = vars(Tensor)["grad"]
        patches.set(Tensor, "grad", property(announcing(grad.__get__), grad.__set__, doc=grad.__doc__))
        patches.set(Tensor, "_grad_ivar", announcing(Tensor._grad_ivar))

    def _raw_writes(self, patches: Patches) -> None:
        """`weight.get_tensor().set(...)`, and the replay of a CUDA graph, which may hold whole steps."""

        def around(write: Any, /, *args: Any, **kwargs: Any) -> Any:
            if _is_watched():
                self._writes.on_raw_write()
            return write(*args, **kwargs)

        def around_set(write: Any, dense: Any, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            before_write = current.observer.before_write
            if before_write is not None and dense._is_initialized():
                with unobserved():
                    alias = Tensor(value=dense, place=dense._place())
                before_write(alias)
            return around(write, dense, *args, **kwargs)

        patches.wrap(getattr(core, "DenseTensor", None) or core.LoDTensor, "set", around_set)
        if hasattr(getattr(core, "CUDAGraph", None), "replay"):
            patches.wrap(core.CUDAGraph, "replay", around)

    def _writes_from_a_vector(self, patches: Patches) -> None:
        """`vector_to_parameters` gives each weight other memory, and so runs no op that writes."""

        def around(write: Any, /, vec: Tensor, parameters: Any, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            before_write = current.observer.before_write
            if before_write is not None and isinstance(parameters, (list, tuple)):
                for parameter in parameters:
                    before_write(parameter)
            return write(vec, parameters, *args, **kwargs)

        original = paddle.nn.utils.vector_to_parameters
        patches.wrap(paddle.nn.utils, "vector_to_parameters", around)
        replace_aliases(patches, {id(original): paddle.nn.utils.vector_to_parameters})

    def _around_update(self, method: Any, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        refuse_in_replay("refused.update")
        real = unwrap(optimizer) if _is_watched() else None
        if real is None:
            return method(optimizer, *args, **kwargs)
        if fused_shards.are_in_use():
            with unobserved():
                fused_shards.finish_gradients()
        takes_closure = bool(args or kwargs) and any(map(callable, [*args, *kwargs.values()]))
        result = self._updates.on_update(real, functools.partial(method, optimizer, *args, **kwargs), takes_closure)
        if result is None and method.__name__ == "minimize":
            return [], []  # the listener left the update out, and GradScaler unpacks what `minimize` returns
        return result

    def _scaling(self, patches: Patches) -> None:
        def around(scale: Any, scaler: Any, var: Tensor) -> Tensor:
            scaled = scale(scaler, var)
            if _is_watched():
                self._updates.on_scale(scaler, var, scaled)
            return scaled

        patches.wrap(paddle.amp.AmpScaler, "scale", around)

    def _loading(self, patches: Patches) -> None:
        def telling(listen: Callable[[Any, Any], None]) -> Callable[..., Any]:
            def around(load: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
                if not _is_watched():
                    return load(owner, *args, **kwargs)
                self._writes.before_load()
                try:
                    with unobserved():
                        return load(owner, *args, **kwargs)
                finally:
                    listen(owner, next(iter([*args, *kwargs.values()]), None))

            return around

        def around_read(read: Any, /, *args: Any, **kwargs: Any) -> Any:
            content = read(*args, **kwargs)
            if _is_watched():
                self._writes.on_file_read(args[0] if args else kwargs["path"], content)
            return content

        def around_fill(fill: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not _is_watched():
                return fill(*args, **kwargs)
            self._writes.before_load()
            try:
                with unobserved():
                    return fill(*args, **kwargs)
            finally:
                self._writes.on_load_in_place(*_content_and_path(args, kwargs))

        patches.wrap(paddle, "load", around_read)
        for name in ("set_state_dict", "set_dict", "load_dict", "load_state_dict"):  # each is bound to its own function
            if name in vars(Layer):
                patches.wrap(Layer, name, telling(self._writes.on_load))
            if name in vars(Optimizer):
                patches.wrap(Optimizer, name, telling(self._writes.on_optimizer_load))
        if hasattr(paddle.distributed, "load_state_dict"):
            original = paddle.distributed.load_state_dict
            patches.wrap(paddle.distributed, "load_state_dict", around_fill)
            replace_aliases(patches, {id(original): paddle.distributed.load_state_dict})

    def _saving(self, patches: Patches) -> None:
        def around(save: Any, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            refuse_in_replay("refused.save")
            if current.observer is IN_SAVE or not paddle.in_dynamic_mode():
                return save(*args, **kwargs)
            content, target = _content_and_path(args, kwargs)
            layer = exported_layer(content) if save is export else None
            if layer is not None:
                return self._saves.on_export(layer, target, lambda: save(*args, **kwargs))
            return self._saves.on_save(content, target, lambda: save(*args, **kwargs))

        export, replacements = paddle.jit.save, {}
        savers = [
            (paddle, "save"),
            (paddle, "async_save"),
            (paddle.jit, "save"),
            (paddle.distributed, "save_state_dict"),
        ]
        for owner, name in savers:
            if hasattr(owner, name):
                original = getattr(owner, name)
                patches.wrap(owner, name, around)
                replacements[id(original)] = getattr(owner, name)
        replace_aliases(patches, replacements)

    def _saving_by_an_earlier_reference(self, patches: Patches) -> None:
        """A partial or a default argument may hold `paddle.save` itself. That reads its options before it writes."""
        code = inspect.unwrap(paddle.framework.io.save).__code__

        def around(parse: Any, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if current.observer is not IN_SAVE and paddle.in_dynamic_mode():
                refuse_in_replay("refused.save")
                for frame in stack_frames():
                    if frame.f_code is code:
                        self._saves.before_save(frame.f_locals["obj"], frame.f_locals["path"])
                        break
            return parse(*args, **kwargs)

        patches.wrap(paddle.framework.io, "_parse_save_config", around)

    def _assignments(self, patches: Patches) -> None:
        assign, listen = Layer.__setattr__, self._writes.on_rebind

        def __setattr__(layer: Layer, name: str, value: Any) -> None:
            if isinstance(value, (Layer, Tensor)) and is_built(layer):
                if type(value) is not Tensor or buffers_of(layer).get(name) is None:
                    Structure.changes += 1
                    if isinstance(value, Tensor) and _is_watched():
                        self._writes.on_new_tensor(value)
                elif _is_watched():
                    listen(layer, name, value)
            assign(layer, name, value)

        def counted(method: Any, /, *args: Any, **kwargs: Any) -> Any:
            Structure.changes += 1
            for value in [*args, *kwargs.values()]:
                if isinstance(value, Tensor) and _is_watched():
                    self._writes.on_new_tensor(value)
            return method(*args, **kwargs)

        patches.set(Layer, "__setattr__", __setattr__)
        for name in ("add_parameter", "add_sublayer", "register_buffer"):
            patches.wrap(Layer, name, counted)
        patches.wrap(paddle.nn.LayerList, "insert", counted)
