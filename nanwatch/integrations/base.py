"""Holds what all toolkit callbacks share."""

from __future__ import annotations

from types import FrameType
from typing import Any, Callable, Iterable, Sequence, TypeVar

from ..fault import Fault
from ..framework.needed import check_paddle
from ..framework.patches import Patches
from ..guard.handle import Attachment, Handle, Loop
from ..options import Options
from ..settings import keywords_for
from ..watch import Watch

C = TypeVar("C", bound="ToolkitCallback")


class CallbackLoop(Loop):
    """The loop of a toolkit that tells its counters to the callback."""

    def __init__(self, callback: ToolkitCallback) -> None:
        self._callback = callback

    def position(self, frames: Sequence[FrameType]) -> dict[str, int]:
        return dict(self._callback.position)


class ToolkitCallback:
    """Watches a toolkit's model during each of its runs. It takes `attach`'s keywords.

    `watch` is that of the latest run.
    """

    def __init__(self, **keywords: Any) -> None:
        self._optimizer = keywords.pop("optimizer", None)
        self._keywords = keywords
        self.options = Options(**(keywords_for(keywords) or keywords))
        self.config: Any = None  # the toolkit's, which may have a section for nanwatch
        self.loop: Loop = CallbackLoop(self)
        self.watch: Watch | None = None
        self.position: dict[str, int] = {}
        self._handle: Handle | None = None
        self._serves_users_watch = False

    @classmethod
    def serving(cls: type[C], watch: Watch, optimizer: Any) -> C:
        """Make a callback for a watch that `attach` has returned. Such a watch lasts until the user ends it."""
        callback = cls(optimizer=optimizer)
        callback.watch = watch
        callback._serves_users_watch = True
        return callback

    @property
    def faults(self) -> list[Fault]:
        if self.watch is None:
            return []
        return self.watch.faults

    @property
    def is_running(self) -> bool:
        return self._handle is not None and self._handle.is_watching

    def start(self, network: Any, loops: Iterable[tuple[Any, Iterable[str]]] = ()) -> None:
        """Begin to watch the network.

        No toolkit has an event for an exception. So `loops` names, for each of the toolkit's objects, the methods that
        are wrapped to end the watch on one.
        """
        if self._serves_users_watch:
            self._move_users_watch_to(network)
            return
        self.finish()
        keywords = keywords_for(self._keywords, self.config)
        self.options = Options(**(keywords or self._keywords))
        self.watch = Watch(self.options)
        self._handle = None
        if keywords is None or not check_paddle():  # None: nanwatch is switched off
            return
        attachment = Attachment(self.loop, adopts_optimizers=True, after_stop=self.finish)
        self._handle = Handle(self.watch, network, self._optimizer, attachment)
        patches = Patches()
        self.watch.on_detach(lambda _: patches.undo())
        for owner, names in loops:
            for name in names:
                if hasattr(owner, name):
                    patches.wrap(type(owner), name, self._ending_on_error(owner))

    def _move_users_watch_to(self, network: Any) -> None:
        assert self.watch is not None
        if self._handle is not None:
            if self._handle.watches(network):
                return
            self._handle.drop()
        self._handle = Handle(self.watch, network, self._optimizer, Attachment(self.loop, adopts_optimizers=True))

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
        """Make a wrapper for a toolkit's whole `train` or `evaluate`, which watches what `network` returns."""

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
        """End the watch of this run, unless it is the user's own."""
        __tracebackhide__ = True
        if self.watch is not None and not self._serves_users_watch:
            self.watch.end(error)
