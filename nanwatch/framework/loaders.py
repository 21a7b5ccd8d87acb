"""Remembers which samples of the data set the latest batches were made of, and passes on what ends a loader."""

from __future__ import annotations

import inspect
import threading
import traceback
import weakref
from collections import deque
from typing import Any, Callable, Container, Iterator, NamedTuple

from paddle.io.dataloader import dataloader_iter
from paddle.io.dataloader.worker import _DatasetKind

from ..core.code_names import names_reached_from
from ..core.trees import leaves, substitute
from ..report.notices import suppress_internal_errors
from .data_sets import Located, has_own_order, locate
from .patches import Patches
from .tensors import Tensor

_MAX_RECENT_BATCHES = 32  # a pipeline or a prefetching wrapper runs ahead of the step
_MAX_BATCH_DEPTH = 4
_REORDERING_NAMES = frozenset(
    ["sort", "sorted", "argsort", "lexsort", "shuffle", "permutation", "randperm", "reverse", "reversed"]
)


class Batch(NamedTuple):
    """A batch that a DataLoader has given."""

    content: Any  # with a weak reference in place of each tensor
    indices: list[Any] | None  # None if the loader began before the watch, or its data set has no indices
    data_set: weakref.ref[Any] | None = None
    has_own_order: bool = False  # of its data set; the indices then mean nothing once that has been freed
    may_be_reordered: bool = False  # by the loader's `collate_fn`, so that a position does not tell the index

    def locate(self, position: int) -> Located | None:
        """Find the record of the sample at a position. Return None if the sampler's index does not lead to it."""
        data_set = None
        if self.data_set is not None:
            data_set = self.data_set()
        if not self.indices or (data_set is None and self.has_own_order):
            return None
        return locate(data_set, self.indices[position])

    def holds_any(self, ids: Container[int]) -> bool:
        """Return whether one of its tensors is still alive, and has one of these ids."""
        for reference in leaves(self.content, weakref.ref):
            tensor = reference()
            if tensor is not None and id(tensor) in ids:
                return True
        return False


recent: deque[Batch] = deque(maxlen=_MAX_RECENT_BATCHES)

# For each iterator of a DataLoader, the indices of the batches that it has begun to load and has not given yet.
_pending_indices: weakref.WeakKeyDictionary[Any, deque[list[Any]]] = weakref.WeakKeyDictionary()
_reorders: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()  # what `_may_reorder` has found


def follow_loaders(patches: Patches) -> None:
    """Add each batch that a DataLoader gives to `recent`, with the indices of its samples.

    A loader gives its batches in the order in which it drew their indices, however many workers it has.
    """
    sampler_of = inspect.getattr_static(dataloader_iter._DataLoaderIterBase, "_index_sampler").fget

    def index_sampler(loader: Any) -> Any:
        if not loader._auto_collate_batch or loader._dataset_kind != _DatasetKind.MAP:
            return sampler_of(loader)
        pending: deque[list[Any]] = deque()
        _pending_indices[loader] = pending
        return _recording(iter(sampler_of(loader)), pending)

    forget_batches()
    patches.set(dataloader_iter._DataLoaderIterBase, "_index_sampler", property(index_sampler))
    patches.wrap(dataloader_iter._DataLoaderIterSingleProcess, "__next__", _around_next)
    patches.wrap(dataloader_iter._DataLoaderIterMultiProcess, "__next__", _around_next)


def _recording(sampler: Iterator[Any], pending: deque[list[Any]]) -> Iterator[Any]:
    """Yield what a batch sampler yields, and add a copy of each batch's indices to `pending`."""
    for indices in sampler:
        if hasattr(indices, "__len__"):
            pending.append(list(indices))
        else:  # to read an iterator would use it up
            pending.append([])
        yield indices


def _around_next(next_batch: Any, loader: Any) -> Any:
    __tracebackhide__ = True
    batch = next_batch(loader)
    with suppress_internal_errors("record of a batch"):
        pending = _pending_indices.get(loader)
        content = substitute(batch, Tensor, weakref.ref, depth=_MAX_BATCH_DEPTH)
        indices = None
        if pending:
            indices = pending.popleft()
        data_set = loader._dataset
        recent.append(Batch(content, indices, _reference_to(data_set), has_own_order(data_set), _may_reorder(loader)))
    return batch


def _may_reorder(loader: Any) -> bool:
    """Return whether the code of the loader's `collate_fn` sorts or shuffles anything."""
    if loader not in _reorders:
        _reorders[loader] = not _REORDERING_NAMES.isdisjoint(names_reached_from(loader._collate_fn))
    return _reorders[loader]


def _reference_to(data_set: Any) -> weakref.ref[Any] | None:
    try:
        return weakref.ref(data_set)
    except TypeError:  # a plain list can be a data set too
        return None


def follow_threads(patches: Patches, on_error: Callable[[BaseException, bool], None]) -> None:
    """Pass on each exception that ends a thread, and whether that thread was a DataLoader's.

    The main thread may then hang or raise an unrelated exception, so the post-mortem needs the first.
    """

    def around_excepthook(excepthook: Any, event: Any) -> None:
        files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(event.exc_traceback)]
        if event.exc_value is not None and not isinstance(event.exc_value, SystemExit):
            with suppress_internal_errors("journal"):
                on_error(event.exc_value, dataloader_iter.__file__ in files)
        excepthook(event)

    patches.wrap(threading, "excepthook", around_excepthook)


def forget_batches() -> None:
    """Forget all batches and indices. Between two watches a loader gives batches unseen, so they would not match."""
    recent.clear()
    _pending_indices.clear()
