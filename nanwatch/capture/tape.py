"""Keeps what is needed to replay a step: the layer calls, and the few ops outside them.

An entry lives only while a live tensor descends from it, so work whose result is dropped costs no memory. An entry that
is no longer needed, or that would hold too much, is released. It then says only where a tensor was made.

native/tape.c has twins of `Tape.begin`, `Tape.finish` and `Tape.source_of`, and of the functions that those call.
"""

from __future__ import annotations

import functools
import sys
import weakref
from operator import attrgetter
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Sequence, Union

import numpy as np

from .. import native
from ..core.api_calls import NO_API_CALL, ApiCall
from ..core.sites import Site, Stack, user_stack
from ..core.trees import ATOMS, MAX_DEPTH, substitute
from ..framework import tensors
from ..framework.execution_state import ExecutionState
from ..framework.layers import Layer
from ..framework.ops import OpSpec
from ..framework.tensors import DTYPE_CLASSES, PLACE_CLASSES, Tensor, size_of
from .clock import clock
from .inventory import Inventory
from .layer_readings import LayerReadings
from .snapshot import Snapshot
from .unwatched import UnwatchedState

OBJECT_LEVELS = 2  # how deep a call's arguments and results are searched in ordinary objects

_SMALL_BYTES = 64 << 10  # a value this small is kept, to check a replay against
_ARRAY_BYTES = 4 << 20  # a NumPy argument this small is copied, since a loader may fill the same buffer again
_ARRAY_SAMPLES = 1021  # about so many of an array's elements tell whether it has changed
_MAX_AGE = 64  # an unused graph is kept for so many backward calls, since a pipeline keeps those of its micro-batches

# Work that needs no gradient is kept up to these limits.
_MAX_ENTRIES = 4096
_MAX_CALLS = 32
_MAX_BYTES = 128 << 20
_MAX_BYTES_BETWEEN_STEPS = 16 << 20

_OVERWRITTEN = -1  # a version that no tensor has
_NO_RANKS: frozenset[int] = frozenset()

_time_of = attrgetter("time")


class ExternalTensor:
    """Stands for a tensor that came from outside the tape."""

    __slots__ = ("content", "tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.version = tensors.version(tensor)
        self.content: Tensor | None = None  # its earlier value, if the entry may write to it

    @property
    def has_changed(self) -> bool:
        """Return whether the tensor has been written to since the entry began."""
        return tensors.version(self.tensor) != self.version

    def before_write(self, copy: Tensor | None) -> None:
        """Keep a copy of the tensor, which is about to be written to. None means that there was no room for one."""
        self.content = copy


class TapedTensor(weakref.ref):
    """Stands for the tensor that is output `index` of `entry`, and is a weak reference to that tensor."""

    __slots__ = ("entry", "index", "is_differentiable", "state_name", "value", "version")
    entry: Entry
    index: int
    is_differentiable: bool
    state_name: str | None  # of a buffer that was bound to it
    value: Tensor | None  # it shares the tensor's memory, and outlives the tensor
    version: int

    def real_value(self) -> Tensor | None:
        """Return what the step really computed, if that still exists and has not been overwritten."""
        tensor = self.value
        if tensor is None:
            tensor = self()
        if tensor is None or not tensors.is_defined(tensor) or tensors.version(tensor) != self.version:
            return None
        return tensor

    def note_bound_to(self, state_name: str) -> None:
        """Note that a buffer is now bound to the tensor. Later steps that read it do not descend from its entry."""
        self.state_name = state_name


class ExternalArray:
    """Stands for a NumPy argument of a layer call.

    A small array is copied. Of a large one only some elements are copied, to tell whether it changes.
    """

    __slots__ = ("_array", "_sample")

    def __init__(self, array: np.ndarray) -> None:
        if array.nbytes <= _ARRAY_BYTES:
            array = array.copy()
        self._array = array
        self._sample = self._present_sample()

    def _present_sample(self) -> bytes:
        stride = self._array.size // _ARRAY_SAMPLES + 1
        return self._array.flat[::stride].tobytes()

    def as_it_was(self) -> np.ndarray | None:
        """Return a copy of the array, or None if it has changed since the call."""
        if self._present_sample() != self._sample:
            return None
        return self._array.copy()


Source = Union[ExternalTensor, TapedTensor]  # stands for a tensor among an entry's arguments


def tensor_of(source: Source) -> Tensor | None:
    """Return the tensor that a source stands for, or None if it has been freed."""
    if isinstance(source, TapedTensor):
        return source()
    return source.tensor


class Scaling(NamedTuple):
    """Holds a GradScaler, and the loss as it was before it was scaled."""

    scaler: Any
    loss: Tensor
    source: Source


class Written(NamedTuple):
    """Names a tensor that an op wrote to, either directly or through another tensor on the same memory."""

    tensor: Tensor
    memory: Tensor | None  # the memory that it had before, if the op gave it other memory


class Sender(NamedTuple):
    """Says which rank sent the values that a collective wrote to a tensor."""

    rank: int | None  # None for several
    tensor: weakref.ref[Tensor]


class Entry:
    """Records one op, or one call that runs user code: a layer, a PyLayer or a compiled function.

    A layer call has `layer` and no `spec`. Every other entry has `spec`.
    """

    __slots__ = (
        "__weakref__",
        "api_call",
        "arguments",
        "execution_state",
        "first_output",
        "generation",
        "infinities",
        "is_call",
        "is_differentiable",
        "is_finished",
        "is_load",
        "is_released",
        "is_training",
        "layer",
        "output_paths",
        "ranks",
        "readings",
        "scaling",
        "site",
        "snapshots",
        "sources",
        "spec",
        "stack",
        "time",
        "unwatched",
        "writes_to_state",
        "written",
    )

    def __init__(
        self,
        spec: OpSpec | None,
        site: Site | None,
        api_call: ApiCall,
        execution_state: ExecutionState,
        generation: int,
        stack: Stack = (),
    ) -> None:
        # The compiled core's entries all share the defaults below, so only `sources` may be changed in place.
        self.time = next(clock)
        self.spec = spec
        self.site = site
        self.stack = stack
        self.api_call = api_call
        self.execution_state = execution_state
        self.generation = generation  # how many backward calls the tape had seen
        self.is_call = spec is None or spec.is_composite
        self.sources: list[Source] = []
        self.arguments: tuple[Any, Any] = ((), {})  # args and kwargs, with a source in place of each tensor
        self.is_finished = False
        self.is_released = False
        self.is_differentiable = False
        self.scaling: Scaling | None = None
        self.ranks = _NO_RANKS  # those that it talked to
        self.unwatched: Sequence[UnwatchedState] = ()  # of the unwatched layers that had a part in its result

        # These describe a call.
        self.layer: weakref.ref | None = None
        self.is_training = False
        self.snapshots: Sequence[Snapshot] = ()  # the watched models' state from just before the call
        self.readings: LayerReadings | None = None  # once the scans of its layers' outputs have been read
        self.first_output = 0  # from this index of the readings on, they are of the call's own outputs
        self.output_paths: Sequence[str] = ()  # where each of those outputs is in the call's result
        self.infinities: frozenset[float] = frozenset()  # those that it gave its ops as numbers to write

        # These describe an op that writes.
        self.written: Sequence[Written] = ()  # the tensors that it overwrote and that are older than the tape
        self.writes_to_state = False
        self.is_load = False  # it wrote NumPy values to a model's state, and does not keep them

    def has_called(self, inventory: Inventory) -> bool:
        """Return whether that model has run in this call."""
        for snapshot in self.snapshots:  # noqa: SIM110 (a generator costs several times as much)
            if snapshot.inventory is inventory:
                return True
        return False

    def source_for(self, tensor: Tensor) -> Source | None:
        """Return the source that stands for the tensor, if the tensor is one of the arguments."""
        for source in self.sources:
            if tensor_of(source) is tensor:
                return source
        return None

    def copied_sources(self) -> list[ExternalTensor]:
        """List the sources whose earlier content was kept, since the entry may write to them."""
        return [source for source in self.sources if isinstance(source, ExternalTensor) and source.content is not None]

    def has_changed_inputs(self) -> bool:
        """Return whether an argument from outside the tape has been written to since the entry began."""
        for source in self.sources:  # noqa: SIM110 (a generator costs several times as much)
            if type(source) is ExternalTensor and source.has_changed:
                return True
        return False

    def copy_inputs(self, max_bytes: int) -> None:
        """Copy the arguments from outside the tape, in case the call writes to them. Skip weights and large tensors."""
        for source in self.sources:
            if not isinstance(source, ExternalTensor) or source.tensor.persistable:
                continue
            if 0 < size_of(source.tensor) <= max_bytes:
                source.before_write(tensors.copy_of(source.tensor))

    def note_call(self, layer: Layer | None, is_training: bool) -> None:
        """Note which layer is called, if any, and whether a backward is expected to follow."""
        if layer is not None:
            self.layer = weakref.ref(layer)
        self.is_training = is_training

    def add_snapshot(self, snapshot: Snapshot) -> None:
        """Keep the state of a watched model that has begun to run in this call."""
        self.snapshots = [*self.snapshots, snapshot]

    def add_unwatched_state(self, state: UnwatchedState) -> None:
        """Keep the state of an unwatched layer, unless the entry has an earlier state of the same layer."""
        if all(earlier.key != state.key for earlier in self.unwatched):
            self.unwatched = [*self.unwatched, state]

    def note_ranks(self, ranks: Iterable[int]) -> None:
        """Note that a collective has talked to these ranks."""
        self.ranks = self.ranks.union(ranks)

    def note_infinity(self, value: float) -> None:
        """Note that an op in this call was given Inf or -Inf as a number to write."""
        self.infinities = self.infinities | {value}

    def note_outputs(self, first_index: int, paths: Sequence[str]) -> None:
        """Note that the call's own outputs have been scanned, from this index of its readings on."""
        self.first_output = first_index
        self.output_paths = paths

    def note_readings(self, readings: LayerReadings) -> None:
        """Keep the scan results of the layer outputs in this call."""
        self.readings = readings

    def note_scaling(self, scaling: Scaling) -> None:
        """Note that the entry's result is a loss that a GradScaler has scaled."""
        self.scaling = scaling

    def add_hidden_source(self, tensor: Tensor) -> ExternalTensor:
        """Add and return a source for a tensor that is no argument, but shares memory with one that is written to."""
        source = ExternalTensor(tensor)
        self.sources.append(source)
        return source

    def note_overwritten(self, written: Iterable[Written]) -> None:
        """Note that the op overwrites these tensors."""
        self.written = [*self.written, *written]

    def note_write_to_model(self, is_state: bool, is_load: bool) -> None:
        """Note that the op writes to a buffer or a frozen weight. A load drops its arguments, which may be large."""
        self.writes_to_state = is_state
        if is_load:
            self.is_load = True
            self.arguments = ((), {})

    def pin(self) -> None:
        """Keep the entry however many backward calls go by, until it is released."""
        self.generation = sys.maxsize

    def release(self) -> None:
        """Let go of all the tensors that the entry holds. It can then no longer be replayed."""
        self.is_released = True
        self.sources = []
        self.arguments = ((), {})
        self.snapshots = ()
        self.unwatched = ()
        self.written = ()
        self.readings = None
        self.scaling = None


class Tape:
    """Knows which entry made each live tensor of one thread."""

    __slots__ = (
        "_bytes",
        "_calls",
        "_constants",
        "_generation",
        "_graph",
        "_pop_taped",
        "_prune_at",
        "_senders",
        "_taped",
    )

    def __init__(self) -> None:
        self._taped: dict[int, TapedTensor] = {}  # by the id of the tensor
        self._pop_taped = self._taped.pop
        self._senders: dict[int, Sender] = {}  # by the id of the tensor
        self._constants: list[weakref.ref[Entry]] = []  # the entries whose results need no gradient
        self._graph: list[weakref.ref[Entry]] = []  # the other entries
        self._generation = 0  # how many backward calls there have been
        self._prune_at = _MAX_ENTRIES  # the length of `_graph`
        # These count what has been added since the last sweep.
        self._calls = 0
        self._bytes = 0

    def taped_tensor_of(self, tensor: Tensor) -> TapedTensor | None:
        """Return what stands for the tensor, if an entry made it and nothing has written to it since."""
        taped = self._taped.get(id(tensor))
        if taped is None or taped.version == tensors.version(tensor):
            return taped
        if not tensors.has_memory(tensor):  # a pipeline frees what it has sent on, and the version goes with the memory
            return taped
        return None

    def has_made(self, tensor: Tensor) -> bool:
        """Return whether an entry on this tape made the tensor. Any thread may ask."""
        return id(tensor) in self._taped

    def note_received(self, tensor: Tensor, rank: int | None) -> None:
        """Note that a collective writes values from that rank to the tensor. None stands for several ranks.

        The ranks of a stage may each receive a part, and then gather the parts. The whole is still from the first
        sender, so None does not replace a known sender.
        """
        key = id(tensor)
        senders = self._senders
        if rank is None and key in senders:
            return
        self.before_write(tensor)
        ref = weakref.ref(tensor, lambda _: senders.pop(key, None))
        senders[key] = Sender(rank, ref)

    def sender_of(self, tensor: Tensor) -> Sender | None:
        """Return where the tensor's values came from, if a collective wrote them."""
        return self._senders.get(id(tensor))

    def before_write(self, tensor: Tensor) -> None:
        """Forget where the tensor came from, as it is about to be overwritten. Not every write raises its version."""
        self._senders.pop(id(tensor), None)
        taped = self._taped.pop(id(tensor), None)
        if taped is not None:
            taped.version = _OVERWRITTEN

    def source_of(self, tensor: Tensor) -> Source:
        """Return the source that stands for the tensor when it is used as an argument."""
        taped = self.taped_tensor_of(tensor)
        if taped is None or taped.state_name is not None:
            if not tensor.persistable:
                self._bytes += size_of(tensor)
            return ExternalTensor(tensor)
        if taped.value is None:
            self._keep_value(taped, tensor, even_if_large=taped.entry.is_call)
        return taped

    def _keep_value(self, taped: TapedTensor, tensor: Tensor, even_if_large: bool) -> None:
        """Keep the tensor's value if it is small, or if `even_if_large` is true and it takes no gradient.

        To keep a large tensor that takes gradients would hold an activation past its last use.
        """
        size = size_of(tensor)
        if not size:
            return
        if size <= _SMALL_BYTES or (even_if_large and not taped.is_differentiable):
            taped.value = tensors.detach(tensor)
            self._bytes += size

    def value_of(self, source: Source, tensor: Tensor) -> Tensor:
        """Return the tensor's values, without the graph that the tensor itself would keep alive."""
        if not isinstance(source, TapedTensor):
            return tensor
        if source.value is None:
            if not tensors.has_memory(tensor):
                return tensor
            source.value = tensors.detach(tensor)
        return source.value

    def begin(
        self,
        spec: OpSpec | None,
        args: tuple,
        kwargs: dict,
        site: Site | None,
        api_call: ApiCall,
        execution_state: ExecutionState,
    ) -> Entry:
        """Make the entry of an op or a call that is about to run."""
        if len(self._constants) > _MAX_ENTRIES or self._calls > _MAX_CALLS // 2 or self._bytes > _MAX_BYTES:
            self._sweep()
        entry = Entry(spec, site, api_call, execution_state, self._generation, user_stack())
        taped_args = self._with_sources(entry, args)
        taped_kwargs = {}
        if kwargs:
            taped_kwargs = self._with_sources(entry, kwargs)
        entry.arguments = (taped_args, taped_kwargs)
        return entry

    def _with_sources(self, entry: Entry, arguments: Any, depth: int = MAX_DEPTH) -> Any:
        """Return a copy of the arguments with a source in place of each tensor, and add the sources to the entry."""

        def replace(argument: Any) -> Source | ExternalArray:
            if isinstance(argument, np.ndarray):
                return ExternalArray(argument)
            source = self.source_of(argument)
            entry.sources.append(source)
            return source

        if entry.spec is None:
            return substitute(arguments, (Tensor, np.ndarray), replace, OBJECT_LEVELS, depth)
        return substitute(arguments, Tensor, replace, 0, depth)

    def finish(self, entry: Entry, outputs: list[Tensor | None]) -> None:
        """Note that the entry has made these tensors.

        They must be in the order in which a replay will find them. None stands for one that is not to be taped.
        """
        entry.is_finished = True
        for index, tensor in enumerate(outputs):
            if tensor is None or tensor.persistable:
                continue
            # No Python code may run when the tensor is freed: an exception from a signal handler would be lost there.
            on_freed = functools.partial(self._pop_taped, id(tensor))
            taped = new_taped_tensor(tensor, entry, index, on_freed)
            self._taped[id(tensor)] = taped
            if taped.is_differentiable:
                entry.is_differentiable = True

        if entry.is_differentiable:
            self._graph.append(weakref.ref(entry))
            if len(self._graph) > self._prune_at:
                self._prune_graph()
        else:
            self._constants.append(weakref.ref(entry))
            if _holds_a_call(entry):
                self._calls += 1

        # Keep the inputs of an entry that a replay can start from, since the entries before it may be released.
        if entry.is_differentiable or entry.is_call:
            for source in entry.sources:
                if type(source) is TapedTensor and source.value is None and source.real_value() is not None:
                    self._keep_value(source, source(), even_if_large=True)

    def alive(self) -> list[tuple[Tensor, TapedTensor]]:
        """List the taped tensors that the program still holds, newest first."""
        all_taped = self._taped.copy().values()  # a copy, since a tensor may be freed at any moment
        found = []
        for taped in sorted(all_taped, key=attrgetter("entry.time"), reverse=True):
            tensor = taped()
            if tensor is not None:
                found.append((tensor, taped))
        return found

    def after_backward(self, spent: Iterable[Entry]) -> None:
        """Release the entries that a backward has used up."""
        self._generation += 1
        for entry in spent:
            entry.release()
        if self._bytes > _MAX_BYTES_BETWEEN_STEPS:
            self._sweep(_MAX_BYTES_BETWEEN_STEPS)

    def _sweep(self, byte_limit: int = _MAX_BYTES) -> None:
        """Release the oldest work that needs no gradient, until the rest fits the limits.

        The largest tensor does not count, since it may be the whole data set.
        """
        constants = _unreleased(self._constants)
        seen: set[int] = set()
        calls = 0
        total_bytes = 0
        largest_bytes = 0
        for count, entry in enumerate(reversed(constants)):
            for tensor in _tensors_kept_by(entry):
                if id(tensor) not in seen:
                    seen.add(id(tensor))
                    size = size_of(tensor)
                    total_bytes += size
                    largest_bytes = max(largest_bytes, size)
            if _holds_a_call(entry):
                calls += 1
            if count > _MAX_ENTRIES // 2 or calls > _MAX_CALLS // 2 or total_bytes - largest_bytes > byte_limit:
                entry.release()
        self._constants = [weakref.ref(entry) for entry in constants if not entry.is_released]
        self._calls = 0
        self._bytes = 0

    def _prune_graph(self) -> None:
        """Release the differentiable entries that no backward has used for a long time, and drop the dead ones."""
        for entry in _unreleased(self._graph):
            if entry.generation < self._generation - _MAX_AGE:
                entry.release()
        self._graph = [weakref.ref(entry) for entry in _unreleased(self._graph)]
        self._prune_at = max(_MAX_ENTRIES, 2 * len(self._graph))

    def clear(self) -> None:
        """Forget all entries."""
        self._taped.clear()
        self._constants = []
        self._graph = []


def new_taped_tensor(
    tensor: Tensor, entry: Entry, index: int, on_freed: Callable[[TapedTensor], Any] | None = None
) -> TapedTensor:
    """Make what stands for output `index` of the entry."""
    taped = TapedTensor(tensor, on_freed)
    taped.entry = entry
    taped.index = index
    taped.value = None
    taped.state_name = None
    taped.is_differentiable = not tensor.stop_gradient
    taped.version = tensors.version(tensor)
    return taped


def _unreleased(refs: Iterable[weakref.ref[Entry]]) -> list[Entry]:
    entries = map(weakref.ref.__call__, refs)
    return [entry for entry in entries if entry is not None and not entry.is_released]


def _holds_a_call(entry: Entry) -> bool:
    """Return whether the entry may keep a batch alive. A call holds its own, and a detached result the calls before."""
    for source in entry.sources:
        if type(source) is TapedTensor and source.is_differentiable and not source.entry.is_released:
            return True
    return entry.is_call


def _tensors_kept_by(entry: Entry) -> Iterator[Tensor]:
    """Yield the tensors that the entry keeps alive, except for weights."""
    for source in entry.sources:
        if isinstance(source, TapedTensor):
            kept = [source.value]
        else:
            kept = [source.tensor, source.content]
        for tensor in kept:
            if tensor is not None and not tensor.persistable:
                yield tensor


def ancestors(sources: Iterable[Source], entries: Iterable[Entry] = (), through_gradients: bool = False) -> list[Entry]:
    """List the given entries, and all entries that they and `sources` descend from, oldest first.

    With `through_gradients`, follow only the tensors that take gradients.
    """
    found = set(entries)
    pending = list(sources)
    for entry in found:
        pending += entry.sources
    while pending:
        source = pending.pop()
        if type(source) is not TapedTensor or source.entry in found:
            continue
        if through_gradients and not source.is_differentiable:
            continue
        found.add(source.entry)
        pending += source.entry.sources
    return sorted(found, key=_time_of)


def external_tensors(entries: Iterable[Entry]) -> list[Tensor]:
    """List the tensors that these entries took from outside the tape."""
    found = []
    for entry in entries:
        for source in entry.sources:
            if type(source) is ExternalTensor:
                found.append(source.tensor)
    return found


# For native/tape.c
native.share(
    ExternalTensor=ExternalTensor,
    TapedTensor=TapedTensor,
    Entry=Entry,
    Tape=Tape,
    clock=clock,
    partial=functools.partial,
    blank_entry=Entry(None, None, NO_API_CALL, ExecutionState(None, False, None), 0),
    immutable_types=ATOMS.union(DTYPE_CLASSES, PLACE_CLASSES),
)
native.use_twin_methods(Tape)
