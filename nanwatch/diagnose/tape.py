"""What the healthy path keeps so that a step can be replayed: model calls, and the few ops outside the model.

An entry lives only while a live tensor descends from it, so work whose result is dropped costs no memory.
"""

from __future__ import annotations

import itertools
import weakref
from math import prod
from typing import Any, Iterable, Sequence

from ..framework import tensors
from ..framework.ambient import Ambient
from ..framework.ops import OpSpec
from ..framework.tensors import Tensor
from ..sites import Site
from ..trees import substitute

_MAX_AGE = 4  # backward calls that an unused graph is kept for, as a GAN keeps its generator's
_MAX_ENTRIES, _MAX_CALLS, _MAX_BYTES = 4096, 16, 128 << 20  # past these, work that needs no gradient is forgotten
_MAX_COPY_BYTES = 64 << 20

_clock = itertools.count()


class Held:
    """A tensor that came from outside the tape. `content` is a copy of it if the entry writes to it."""

    __slots__ = ("content", "tensor", "version")

    def __init__(self, tensor: Any, copy: bool = False) -> None:
        self.tensor, self.version = tensor, tensors.version(tensor)
        small = copy and tensors.has_memory(tensor) and prod(tensor.shape) * tensor.element_size() <= _MAX_COPY_BYTES
        self.content = tensors.copy_of(tensor) if small else None

    @property
    def changed(self) -> bool:
        return tensors.version(self.tensor) != self.version


class Link(weakref.ref):
    """A tensor that is output `index` of `entry`."""

    __slots__ = ("differentiable", "entry", "index", "key", "version")
    differentiable: bool
    entry: Entry
    index: int
    key: int
    version: int


class Entry:
    """One op, or one call that runs user code: a layer (`layer`), a PyLayer or a compiled function."""

    layer: weakref.ref | None = None
    training = False
    finished = False
    snapshots: Sequence[Any] = ()  # the watched models' state from just before the call
    scanned: Sequence[Any] = ()  # the layers whose outputs were scanned in the real call
    flagged: Sequence[Any] = ()  # those that were non-finite, in order

    def __init__(self, spec: OpSpec | None, site: Site | None, ambient: Ambient, generation: int) -> None:
        self.time = next(_clock)
        self.spec, self.site, self.ambient, self.generation = spec, site, ambient, generation
        self.sources: list[Held | Link] = []
        self.arguments: tuple[Any, Any] = ((), {})


class Tape:
    def __init__(self) -> None:
        links: dict[int, Link] = {}
        self._links = links
        self._generation = self._entries = self._bytes = 0

        def expire(link: Link) -> None:
            if links.get(link.key) is link:
                del links[link.key]

        self._expire = expire

    def source_of(self, tensor: Any, copy: bool = False) -> Held | Link:
        link = self._links.get(id(tensor))
        if link is not None and link.version == tensors.version(tensor):
            return link
        if tensor.stop_gradient and not tensor.persistable:
            self._bytes += prod(tensor.shape) * 4
        return Held(tensor, copy)

    def begin(
        self, spec: OpSpec | None, args: tuple, kwargs: dict, site: Site | None, ambient: Ambient, copy: Any = ()
    ) -> Entry:
        """`copy` holds the ids of the arguments that the call may write to."""
        self._entries += 1 if spec else _MAX_ENTRIES // _MAX_CALLS
        if self._entries > _MAX_ENTRIES or self._bytes > _MAX_BYTES:
            self.forget_constants()
        entry = Entry(spec, site, ambient, self._generation)
        sources = entry.sources

        def take(tensor: Any) -> Held | Link:
            source = self.source_of(tensor, id(tensor) in copy)
            sources.append(source)
            return source

        entry.arguments = (substitute(args, Tensor, take), substitute(kwargs, Tensor, take) if kwargs else {})
        return entry

    def finish(self, entry: Entry, outputs: Sequence[Any]) -> None:
        entry.finished = True
        for index, tensor in enumerate(outputs):
            differentiable = not tensor.stop_gradient
            if tensor.persistable or not (differentiable or (tensors.has_memory(tensor) and tensors.is_float(tensor))):
                continue
            self._links[id(tensor)] = self.link(tensor, entry, index)

    def link(self, tensor: Any, entry: Entry, index: int) -> Link:
        link = Link(tensor, self._expire)
        link.entry, link.index, link.key, link.differentiable = entry, index, id(tensor), not tensor.stop_gradient
        link.version = tensors.version(tensor)
        return link

    def alive(self) -> list[tuple[Any, Link]]:
        """The taped tensors that the program still holds, newest first."""
        links = sorted(list(self._links.values()), key=lambda link: -link.entry.time)  # noqa: C414
        return [(tensor, link) for tensor, link in ((link(), link) for link in links) if tensor is not None]

    def forget_constants(self) -> None:
        self._entries = self._bytes = 0
        self._keep_only(link for link in list(self._links.values()) if link.differentiable)

    def after_backward(self, spent: Iterable[Entry]) -> None:
        """Forget all but the graphs that another backward may still run through."""
        self._entries = self._bytes = 0
        self._generation += 1
        gone, oldest = set(spent), self._generation - _MAX_AGE
        links = list(self._links.values())
        self._keep_only(
            link for link in links if link.differentiable and link.entry not in gone and link.entry.generation >= oldest
        )

    def clear(self) -> None:
        self._links.clear()

    def _keep_only(self, links: Iterable[Link]) -> None:
        kept = {link.key: link for link in links if link() is not None}
        self._links.clear()
        self._links.update(kept)


def ancestors(
    sources: Iterable[Held | Link], entries: Iterable[Entry] = (), through_gradients: bool = False
) -> list[Entry]:
    """The given entries and all that they and `sources` descend from, oldest first."""
    found = set(entries)
    pending = [*sources, *(source for entry in found for source in entry.sources)]
    while pending:
        source = pending.pop()
        if type(source) is Link and source.entry not in found and (source.differentiable or not through_gradients):
            found.add(source.entry)
            pending += source.entry.sources
    return sorted(found, key=lambda entry: entry.time)
