"""Tells a listener about updates, loss scaling, loading and saving."""

from __future__ import annotations

from typing import Any, Callable, Iterator, Protocol

import paddle

from .intercept import install, refuse_in_replay
from .ops import replace_aliases
from .patches import Patches


class Listener(Protocol):
    def on_update(self, optimizer: Any, run: Callable[[], Any]) -> Any: ...

    def on_scale(self, scaler: Any, loss: Any) -> None: ...

    def on_load(self, layer: Any) -> None: ...

    def on_save(self, content: Any, target: Any, run: Callable[[], Any]) -> Any: ...


def _family(cls: Any) -> Iterator[type]:
    yield cls
    for child in cls.__subclasses__():
        yield from _family(child)


class Events:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._patches = Patches()
        self._optimizer_classes: set[type] = set()
        install(self._patches, self._scaling, "it takes a GradScaler's skipped steps for faults")
        install(self._patches, self._loading, "it does not check weights as they are loaded")
        install(self._patches, self._saving, "it does not guard paddle.save")
        self.cover_optimizers()

    def close(self) -> None:
        self._patches.undo()

    def cover_optimizers(self) -> None:
        """Optimizers have no hook, each overrides `step`, and paddle.Model calls `minimize` instead."""
        refuse = refuse_in_replay("updates weights")

        def around(method: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            result = refuse(self._listener.on_update, optimizer, lambda: method(optimizer, *args, **kwargs))
            # The listener may leave the update out, and GradScaler unpacks what `minimize` returns.
            return ([], []) if result is None and method.__name__ == "minimize" else result

        for cls in set(_family(paddle.optimizer.Optimizer)) - self._optimizer_classes:
            self._optimizer_classes.add(cls)
            for name in ("step", "minimize", "_apply_optimize"):
                if name in vars(cls):
                    self._patches.wrap(cls, name, around)

    def _scaling(self, patches: Patches) -> None:
        def around(scale: Any, scaler: Any, var: Any) -> Any:
            scaled = scale(scaler, var)
            self._listener.on_scale(scaler, var)
            return scaled

        patches.wrap(paddle.amp.AmpScaler, "scale", around)

    def _loading(self, patches: Patches) -> None:
        def around(load: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = load(layer, *args, **kwargs)
            self._listener.on_load(layer)
            return result

        for name in ("set_state_dict", "set_dict", "load_dict"):
            patches.wrap(paddle.nn.Layer, name, around)

    def _saving(self, patches: Patches) -> None:
        refuse = refuse_in_replay("saves a file")

        def around(save: Any, obj: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            return refuse(self._listener.on_save, obj, path, lambda: save(obj, path, *args, **kwargs))

        original = paddle.save
        patches.wrap(paddle, "save", around)
        replace_aliases(patches, {id(original): paddle.save})
