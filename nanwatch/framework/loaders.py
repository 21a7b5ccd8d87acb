"""Remembers which samples of the data set the latest batches of each DataLoader were made of, and what ended one."""

from __future__ import annotations

import threading
import traceback
import weakref
from collections import deque
from typing import Any, Callable, Container, Iterator, NamedTuple

from paddle.io.dataloader import dataloader_iter
from paddle.io.dataloader.worker import _DatasetKind

from ..core.trees import leaves, substitute
from ..report.notices import suppress_internal_errors
from .patches import Patches
from .tensors import Tensor

_KEPT = 32  # batches; a pipeline or a prefetching wrapper runs ahead of the step
_DEPTH = 4


class Batch(NamedTuple):
    """`content` has a weak reference in place of each tensor."""

    content: Any
    indices: list[Any] | None  # None where the loader began before the watch, or its data set has no indices

    def holds_any(self, ids: Container[int]) -> bool:
        """Whether one of its tensors is still alive, and has one of these ids."""
        return any(ref() is not None and id(ref()) in ids for ref in leaves(self.content, weakref.ref))


recent: deque[Batch] = deque(maxlen=_KEPT)
_drawn: weakref.WeakKeyDictionary[Any, deque[list[Any]]] = weakref.WeakKeyDictionary()


def _noting(batches: Iterator[Any], drawn: deque[list[Any]]) -> Iterator[Any]:
    for indices in batches:
        drawn.append(list(indices) if hasattr(indices, "__len__") else [])
        yield indices


def follow_loaders(patches: Patches) -> None:
    """A loader hands out its batches in the order in which it drew their indices, however many workers it has."""
    base = dataloader_iter._DataLoaderIterBase
    sampler_of = vars(base)["_index_sampler"].fget

    def index_sampler(loader: Any) -> Any:
        if not loader._auto_collate_batch or loader._dataset_kind != _DatasetKind.MAP:
            return sampler_of(loader)
        _drawn[loader] = deque()
        return _noting(iter(sampler_of(loader)), _drawn[loader])

    def around_next(take: Any, loader: Any) -> Any:
        __tracebackhide__ = True
        batch = take(loader)
        with suppress_internal_errors("record of a batch"):
            drawn = _drawn.get(loader)
            recent.append(
                Batch(substitute(batch, Tensor, weakref.ref, depth=_DEPTH), drawn.popleft() if drawn else None)
            )
        return batch

    forget_batches()
    patches.set(base, "_index_sampler", property(index_sampler))
    for cls in (dataloader_iter._DataLoaderIterSingleProcess, dataloader_iter._DataLoaderIterMultiProcess):
        patches.wrap(cls, "__next__", around_next)


def follow_threads(patches: Patches, on_error: Callable[[BaseException, bool], None]) -> None:
    """Pass on each exception that ends a thread, and whether that thread was a DataLoader's.

    The main thread may then hang or raise an unrelated exception, so the post-mortem needs the first.
    """

    def around(hook: Any, event: Any) -> None:
        files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(event.exc_traceback)]
        if event.exc_value is not None and not isinstance(event.exc_value, SystemExit):
            with suppress_internal_errors("journal"):
                on_error(event.exc_value, dataloader_iter.__file__ in files)
        hook(event)

    patches.wrap(threading, "excepthook", around)


def forget_batches() -> None:
    """A loader that goes on between two watches hands out batches unseen, so its count is lost."""
    recent.clear()
    _drawn.clear()
