"""What all toolkit callbacks share."""

from __future__ import annotations

from types import FrameType
from typing import Any, Callable, Iterable, Sequence, TypeVar

from ..fault import Fault
from ..framework.patches import Patches
from ..guard import lifecycle
from ..guard.loop import Loop
from ..guard.model import WatchedModel
from ..options import Options
from ..settings import keywords_for
from ..watch import Watch

C = TypeVar("C", bound="ToolkitCallback")


class _ToldLoop(Loop):
    """Its callback is told the counters."""

    def __init__(self, callback: ToolkitCallback) -> None:
        self._callback = callback

    def position(self, frames: Sequence[FrameType]) -> dict[str, int]:
        return dict(self._callback.position)


class ToolkitCallback:
    """Takes `attach`'s keywords. `watch` is that of the latest run."""

    def __init__(self, **keywords: Any) -> None:
        self._optimizer = keywords.pop("optimizer", None)
        self._keywords = keywords
        self.options = Options(**(keywords_for(keywords) or keywords))
        self.config: Any = None  # the toolkit's, which may have a section for nanwatch
        self.loop: Loop = _ToldLoop(self)
        self.watch: Watch | None = None
        self.position: dict[str, int] = {}
        self._model: WatchedModel | None = None
        self._is_lent = False

    @classmethod
    def serving(cls: type[C], watch: Watch, optimizer: Any) -> C:
        """A callback for a watch that `attach` has returned, and that therefore lasts until the user ends it."""
        callback = cls(optimizer=optimizer)
        callback.watch, callback._is_lent = watch, True
        return callback

    @property
    def faults(self) -> list[Fault]:
        return self.watch.faults if self.watch else []

    @property
    def is_running(self) -> bool:
        return self._model is not None and lifecycle.is_watching(self._model)

    def start(self, network: Any, loops: Iterable[tuple[Any, Iterable[str]]] = ()) -> None:
        """No toolkit has an event for an exception, so the methods in `loops` are wrapped to end the watch on one."""
        if self._is_lent and self._model and self.is_running and self._model.inventory.model() is network:
            return
        if self._is_lent and self._model:
            lifecycle.end(self._model, None, look=False)
        self.finish()
        if not self._is_lent:
            keywords = keywords_for(self._keywords, self.config)
            self.options = Options(**(keywords or self._keywords))
            self.watch, self._model = Watch(self.options), None
            if keywords is None:
                return
        watch = self.watch
        assert watch is not None
        model = self._model = lifecycle.begin(watch, network, self._optimizer)
        model.adopts_optimizers, model.loop = True, self.loop
        if not self._is_lent:
            model.after_stop = self.finish
            patches = Patches()
            watch.on_detach(lambda _: patches.undo())
            for owner, names in loops:
                for name in names:
                    if hasattr(owner, name):
                        patches.wrap(type(owner), name, self._ending_on_error(owner))

    def _ending_on_error(self, owner: Any) -> Callable[..., Any]:
        def around(method: Any, instance: Any, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            try:
                return method(instance, *args, **kwargs)
            except BaseException as error:
                if instance is owner:
                    self.finish(error)
                raise

        return around

    def around_run(self, network: Callable[[], Any]) -> Callable[..., Any]:
        """For wrapping a toolkit's whole `train` or `evaluate`, where that can be done before it is called."""

        def around(method: Any, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if self.is_running:
                return method(*args, **kwargs)
            self.start(network())
            try:
                result = method(*args, **kwargs)
            except BaseException as error:
                self.finish(error)
                raise
            self.finish()
            return result

        return around

    def finish(self, error: BaseException | None = None) -> None:
        __tracebackhide__ = True
        if self.watch and not self._is_lent:
            self.watch.end(error)
