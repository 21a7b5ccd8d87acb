"""What the healthy path keeps so that a step can be replayed: layer calls, and the few ops outside them.

An entry lives only while a live tensor descends from it, so work whose result is dropped costs no memory. One that
has served its turn, or would hold too much, is released: it then says where a tensor was made, and no more.
"""

from __future__ import annotations

import functools
import itertools
import sys
import weakref
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Callable, Iterable, NamedTuple, Sequence, Union

import numpy as np

from .. import native
from ..core.api_calls import NO_API_CALL
from ..core.sites import Site
from ..core.trees import ATOMS, MAX_DEPTH, substitute
from ..framework import tensors
from ..framework.execution_state import ExecutionState
from ..framework.ops import OpSpec
from ..framework.tensors import DTYPE_CLASSES, PLACE_CLASSES, Tensor, size_of

if TYPE_CHECKING:
    from .inventory import Inventory
    from .record import LayerReadings
    from .snapshot import Snapshot
    from .unwatched import UnwatchedState

OBJECT_LEVELS = 2  # how deep a call's arguments and results are searched in ordinary objects

_SMALL_BYTES = 64 << 10  # a value this small is kept, to check a replay against
_ARRAY_BYTES = 4 << 20  # a NumPy argument this small is copied; a loader may fill the same buffer again
_MAX_AGE = 64  # backward calls that an unused graph is kept for, as a pipeline keeps its micro-batches'
# Work that needs no gradient is kept up to these limits.
_MAX_ENTRIES, _MAX_CALLS, _MAX_BYTES, _MAX_BYTES_BETWEEN_STEPS = 4096, 32, 128 << 20, 16 << 20

_NO_RANKS: frozenset[int] = frozenset()

clock = itertools.count()
_time_of = attrgetter("time")


class ExternalTensor:
    """A tensor that came from outside the tape. `content` is its earlier value, if the entry writes to it."""

    __slots__ = ("content", "tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.version = tensor, tensors.version(tensor)
        self.content: Tensor | None = None

    @property
    def has_changed(self) -> bool:
        return tensors.version(self.tensor) != self.version


class TapedTensor(weakref.ref):
    """A tensor that is output `index` of `entry`. `value` shares its memory, and outlives it."""

    __slots__ = ("entry", "index", "is_differentiable", "state_name", "value", "version")
    entry: Entry
    index: int
    is_differentiable: bool
    state_name: str | None  # of a buffer that was bound to it; later steps that read it do not descend from its entry
    value: Tensor | None
    version: int

    def real_value(self) -> Tensor | None:
        """What the step really computed, if that is still to be had."""
        tensor = self() if self.value is None else self.value
        is_intact = tensor is not None and tensors.is_defined(tensor) and tensors.version(tensor) == self.version
        return tensor if is_intact else None


class ExternalArray:
    """A NumPy argument of a layer call. Of a large one only some elements are copied, to tell whether it changes."""

    __slots__ = ("_array", "_sample")

    def __init__(self, array: np.ndarray) -> None:
        self._array = array.copy() if array.nbytes <= _ARRAY_BYTES else array
        self._sample = self._present_sample()

    def _present_sample(self) -> bytes:
        return self._array.flat[:: self._array.size // 1021 + 1].tobytes()

    def as_it_was(self) -> np.ndarray | None:
        return self._array.copy() if self._present_sample() == self._sample else None


Source = Union[ExternalTensor, TapedTensor]


def tensor_of(source: Source) -> Tensor | None:
    return source() if isinstance(source, TapedTensor) else source.tensor


class Scaling(NamedTuple):
    """A GradScaler, and the loss before it was scaled."""

    scaler: Any
    loss: Tensor
    source: Source


class Written(NamedTuple):
    """A tensor that an op wrote to, itself or through another tensor on the same memory."""

    tensor: Tensor
    memory: Tensor | None  # what it had before, if the op gave it other memory


class Sender(NamedTuple):
    """Where a tensor that a collective wrote has come from."""

    rank: int | None  # None for several
    tensor: weakref.ref[Tensor]


class Entry:
    """One op (`spec`), or one call that runs user code: a layer (`layer`), a PyLayer or a compiled function."""

    # fmt: off
    __slots__ = (
        "__weakref__", "api_call", "arguments", "execution_state", "first_output", "generation", "infinities",
        "is_call", "is_differentiable", "is_finished", "is_load", "is_released", "is_training", "layer",
        "output_paths", "ranks", "readings", "scaling", "site", "snapshots", "sources", "spec", "time", "unwatched",
        "writes_to_state", "written",
    )
    # fmt: on

    def __init__(
        self, spec: OpSpec | None, site: Site | None, execution_state: ExecutionState, generation: int
    ) -> None:
        self.time = next(clock)
        self.spec, self.site, self.execution_state, self.generation = spec, site, execution_state, generation
        self.is_call = spec is None or spec.is_composite
        self.is_training = self.is_finished = self.is_released = self.is_differentiable = self.writes_to_state = False
        self.is_load = False  # it wrote NumPy values to a model's state, and does not keep them
        self.sources: list[Source] = []
        self.arguments: tuple[Any, Any] = ((), {})
        self.layer: weakref.ref | None = None
        self.snapshots: Sequence[Snapshot] = ()  # the watched models' state from just before the call
        self.unwatched: Sequence[UnwatchedState] = ()  # the same for unwatched layers that had a part in its result
        self.readings: LayerReadings | None = None  # what the scans read of its layers' outputs
        self.first_output = 0  # from this slot of those on, they are the call's own outputs
        self.output_paths: Sequence[str] = ()  # of each of these in its result
        self.scaling: Scaling | None = None
        self.api_call = NO_API_CALL  # of an op
        self.written: Sequence[Written] = ()  # what an op overwrote that is older than the tape
        self.infinities: frozenset[float] = frozenset()  # those that a call gave its ops as numbers to write
        self.ranks = _NO_RANKS  # those that it talked to

    def has_called(self, inventory: Inventory) -> bool:
        for snapshot in self.snapshots:  # noqa: SIM110 (a generator costs several times as much)
            if snapshot.inventory is inventory:
                return True
        return False

    def source_for(self, tensor: Tensor) -> Source | None:
        """The source that stands for one of its arguments."""
        return next((each for each in self.sources if tensor_of(each) is tensor), None)

    def copied_sources(self) -> list[ExternalTensor]:
        """Those whose earlier content was kept, since the entry may write to them."""
        return [each for each in self.sources if isinstance(each, ExternalTensor) and each.content is not None]

    def pin(self) -> None:
        """Keep the entry however many backward calls go by, until it is released."""
        self.generation = sys.maxsize

    def release(self) -> None:
        self.is_released = True
        self.sources, self.arguments = [], ((), {})
        self.snapshots = self.unwatched = self.written = ()
        self.readings = self.scaling = None


class Tape:
    """Knows which entry made each live tensor of one thread."""

    __slots__ = (
        "_bytes",
        "_calls",
        "_constants",
        "_forget",
        "_generation",
        "_graph",
        "_links",
        "_prune_at",
        "_senders",
    )

    def __init__(self) -> None:
        self._links: dict[int, TapedTensor] = {}
        self._constants: list[weakref.ref[Entry]] = []  # entries whose results need no gradient
        self._graph: list[weakref.ref[Entry]] = []  # the others
        self._senders: dict[int, Sender] = {}
        self._generation = 0
        self._prune_at = _MAX_ENTRIES
        self._calls = self._bytes = 0  # since the last sweep
        self._forget = self._links.pop

    def taped_tensor_of(self, tensor: Tensor) -> TapedTensor | None:
        """A pipeline frees the memory of what it has sent on, and with that goes its version."""
        link = self._links.get(id(tensor))
        if link is None or link.version == tensors.version(tensor) or not tensors.has_memory(tensor):
            return link
        return None

    def note_received(self, tensor: Tensor, rank: int | None) -> None:
        """A stage's ranks may each receive a part and then gather the parts. The whole is still from that stage."""
        key, senders = id(tensor), self._senders
        if rank is not None or key not in senders:
            self.unlink(tensor)
            senders[key] = Sender(rank, weakref.ref(tensor, lambda _: senders.pop(key, None)))

    def sender_of(self, tensor: Tensor) -> Sender | None:
        return self._senders.get(id(tensor))

    def unlink(self, tensor: Tensor) -> None:
        """It is about to be overwritten, and not every write raises its version."""
        self._senders.pop(id(tensor), None)
        link = self._links.pop(id(tensor), None)
        if link is not None:
            link.version = -1

    def source_of(self, tensor: Tensor) -> Source:
        link = self.taped_tensor_of(tensor)
        if link is None or link.state_name is not None:
            if not tensor.persistable:
                self._bytes += size_of(tensor)
            return ExternalTensor(tensor)
        if link.value is None:
            self._keep_value(link, tensor, even_if_large=link.entry.is_call)
        return link

    def _keep_value(self, link: TapedTensor, tensor: Tensor, even_if_large: bool) -> None:
        """A large one that takes gradients is never kept: that would hold an activation past its last use."""
        size = size_of(tensor)
        if size and (size <= _SMALL_BYTES or (even_if_large and not link.is_differentiable)):
            link.value = tensors.detach(tensor)
            self._bytes += size

    def value_of(self, source: Source, tensor: Tensor) -> Tensor:
        """The tensor's values, without the graph that it would keep alive."""
        if not isinstance(source, TapedTensor):
            return tensor
        if source.value is None and tensors.has_memory(tensor):
            source.value = tensors.detach(tensor)
        return tensor if source.value is None else source.value

    def begin(
        self, spec: OpSpec | None, args: tuple, kwargs: dict, site: Site | None, execution_state: ExecutionState
    ) -> Entry:
        if len(self._constants) > _MAX_ENTRIES or self._calls > _MAX_CALLS // 2 or self._bytes > _MAX_BYTES:
            self._sweep()
        entry = Entry(spec, site, execution_state, self._generation)
        entry.arguments = (self._take(entry, args), self._take(entry, kwargs) if kwargs else {})
        return entry

    def _take(self, entry: Entry, arguments: Any, depth: int = MAX_DEPTH) -> Any:
        """A copy in which a source stands for each tensor."""

        def take(argument: Any) -> Source | ExternalArray:
            if isinstance(argument, np.ndarray):
                return ExternalArray(argument)
            entry.sources.append(self.source_of(argument))
            return entry.sources[-1]

        if entry.spec is None:
            return substitute(arguments, (Tensor, np.ndarray), take, OBJECT_LEVELS, depth)
        return substitute(arguments, Tensor, take, 0, depth)

    def finish(self, entry: Entry, outputs: list[Tensor | None]) -> None:
        """`outputs` are in the order in which a replay will find them; None stands for one that is not to be linked."""
        entry.is_finished = True
        for index, tensor in enumerate(outputs):
            if tensor is not None and not tensor.persistable:
                # No Python code runs when the tensor dies: an exception from a signal handler would be lost in there.
                expire = functools.partial(self._forget, id(tensor))
                link = self._links[id(tensor)] = new_taped_tensor(tensor, entry, index, expire)
                entry.is_differentiable |= link.is_differentiable
        if entry.is_differentiable:
            self._graph.append(weakref.ref(entry))
            if len(self._graph) > self._prune_at:
                self._prune_graph()
        else:
            self._constants.append(weakref.ref(entry))
            self._calls += _holds_a_call(entry)
        if entry.is_differentiable or entry.is_call:  # a replay can start from these, whatever became of their past
            for source in entry.sources:
                if type(source) is TapedTensor and source.value is None and source.real_value() is not None:
                    self._keep_value(source, source(), even_if_large=True)

    def alive(self) -> list[tuple[Tensor, TapedTensor]]:
        """The taped tensors that the program still holds, newest first."""
        links = sorted(self._links.copy().values(), key=lambda link: -link.entry.time)
        return [(tensor, link) for tensor, link in ((link(), link) for link in links) if tensor is not None]

    def after_backward(self, spent: Iterable[Entry]) -> None:
        self._generation += 1
        for entry in spent:
            entry.release()
        if self._bytes > _MAX_BYTES_BETWEEN_STEPS:
            self._sweep(_MAX_BYTES_BETWEEN_STEPS)

    def _sweep(self, byte_limit: int = _MAX_BYTES) -> None:
        """Release the oldest work until the rest fits. The largest tensor is free: it may be the whole data set."""
        constants = _unreleased(self._constants)
        seen: set[int] = set()
        calls = total = largest = 0
        for count, entry in enumerate(reversed(constants)):
            for tensor in _tensors_held_by(entry):
                if id(tensor) not in seen:
                    seen.add(id(tensor))
                    total, largest = total + size_of(tensor), max(largest, size_of(tensor))
            calls += _holds_a_call(entry)
            if count > _MAX_ENTRIES // 2 or calls > _MAX_CALLS // 2 or total - largest > byte_limit:
                entry.release()
        self._constants = [weakref.ref(entry) for entry in constants if not entry.is_released]
        self._calls = self._bytes = 0

    def _prune_graph(self) -> None:
        for entry in _unreleased(self._graph):
            if entry.generation < self._generation - _MAX_AGE:
                entry.release()
        self._graph = list(map(weakref.ref, _unreleased(self._graph)))
        self._prune_at = max(_MAX_ENTRIES, 2 * len(self._graph))

    def clear(self) -> None:
        self._links.clear()
        self._constants, self._graph = [], []


def new_taped_tensor(
    tensor: Tensor, entry: Entry, index: int, expire: Callable[[TapedTensor], Any] | None = None
) -> TapedTensor:
    link = TapedTensor(tensor, expire)
    link.entry = entry
    link.index = index
    link.value = link.state_name = None
    link.is_differentiable, link.version = not tensor.stop_gradient, tensors.version(tensor)
    return link


def _unreleased(refs: Iterable[weakref.ref[Entry]]) -> list[Entry]:
    return [entry for entry in map(weakref.ref.__call__, refs) if entry is not None and not entry.is_released]


def _holds_a_call(entry: Entry) -> bool:
    """A call holds its batch, and a detached result the calls behind it."""
    for source in entry.sources:
        if type(source) is TapedTensor and source.is_differentiable and not source.entry.is_released:
            return True
    return entry.is_call


def _tensors_held_by(entry: Entry) -> Iterable[Tensor]:
    for source in entry.sources:
        held = (source.value,) if isinstance(source, TapedTensor) else (source.tensor, source.content)
        yield from (tensor for tensor in held if tensor is not None and not tensor.persistable)


def ancestors(sources: Iterable[Source], entries: Iterable[Entry] = (), through_gradients: bool = False) -> list[Entry]:
    """The given entries and all that they and `sources` descend from, oldest first."""
    found = set(entries)
    pending = list(sources)
    for entry in found:
        pending += entry.sources
    while pending:
        source = pending.pop()
        if (
            type(source) is TapedTensor
            and source.entry not in found
            and (source.is_differentiable or not through_gradients)
        ):
            found.add(source.entry)
            pending += source.entry.sources
    return sorted(found, key=_time_of)


def external_tensors(entries: Iterable[Entry]) -> list[Tensor]:
    """What these entries took from outside the tape."""
    return [source.tensor for entry in entries for source in entry.sources if type(source) is ExternalTensor]


# For native/tape.c
native.share(
    ExternalTensor=ExternalTensor,
    TapedTensor=TapedTensor,
    Entry=Entry,
    Tape=Tape,
    clock=clock,
    partial=functools.partial,
)
native.share(blank_entry=Entry(None, None, ExecutionState(None, False, None), 0))
native.share(unchanging=ATOMS.union(DTYPE_CLASSES, PLACE_CLASSES))
native.use_twin_methods(Tape)
