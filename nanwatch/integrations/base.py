"""What all toolkit callbacks share."""

from __future__ import annotations

from typing import Any, Callable, Iterable, TypeVar

from ..fault import Fault
from ..framework.patches import Patches
from ..live import lifecycle
from ..live.subject import Subject
from ..options import Options
from ..watch import Watch

C = TypeVar("C", bound="ToolkitCallback")


class ToolkitCallback:
    """Takes `attach`'s keywords. `watch` is that of the latest run."""

    def __init__(self, **keywords: Any) -> None:
        self._optimizer = keywords.pop("optimizer", None)
        self.options = Options(**keywords)
        self.watch: Watch | None = None
        self.position: dict[str, int] = {}
        self._subject: Subject | None = None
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
        return self._subject is not None and lifecycle.is_watching(self._subject)

    def start(self, network: Any, loops: Iterable[tuple[Any, Iterable[str]]] = ()) -> None:
        """No toolkit has an event for an exception, so the methods in `loops` are wrapped to end the watch on one."""
        if self._is_lent and self._subject and self.is_running and self._subject.inventory.model() is network:
            return
        if self._is_lent and self._subject:
            lifecycle.end(self._subject, None, look=False)
        self.finish()
        watch = self.watch = self.watch if self._is_lent and self.watch else Watch(self.options)
        subject = self._subject = lifecycle.begin(watch, network, self._optimizer)
        subject.adopts_optimizers, subject.position = True, self._where
        if not self._is_lent:
            subject.after_stop = self.finish
            patches = Patches()
            watch.on_detach(lambda _: patches.undo())
            for owner, names in loops:
                for name in names:
                    if hasattr(owner, name):
                        patches.wrap(type(owner), name, self._ending_on_error(owner))

    def _where(self) -> dict[str, int]:
        return dict(self.position)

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
