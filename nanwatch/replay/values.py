"""Follows tensors through a trace, and decides which of their values are worth their memory."""

from __future__ import annotations

import enum
import weakref
from typing import Iterator, NamedTuple

from ..core import traits
from ..framework import tensors
from ..framework.execution_state import ExecutionState
from ..framework.ops import OpSpec
from ..framework.tensors import Tensor
from ..messages import say
from ..scan.choose import scanner_for
from ..scan.scanner import Scanner
from .graph import NAN, Op, Pass, Value, kinds_in, kinds_of

_VIEW_WRITE = OpSpec("view_write", "python", "view_write", None)
_NON_FINITE_BYTES = 64 << 20  # a trace of a step that may be healthy holds no more


class Keep(enum.Enum):
    """Which values a trace holds on to. One that may lie beside the culprit is kept in all but the first."""

    NON_FINITE = "non-finite values and what the same ops took and gave, within a limit; no gradients"
    NEEDED = "small values, and large ones that backward holds anyway"
    FORWARD = "also every result of forward"
    ALL = "also every gradient"


class _Known(NamedTuple):
    ref: weakref.ref[Tensor]
    value: Value
    version: int


class Values:
    """The Value of each tensor in a trace. Unless the trace `is_live`, what ops write to older tensors is undone."""

    def __init__(self, clock: Iterator[int], is_live: bool, keep: Keep) -> None:
        self._clock, self._is_live, self._keep = clock, is_live, keep
        self._keeps_forward = keep in (Keep.FORWARD, Keep.ALL)
        self.leaves: list[Value] = []
        self.has_gaps = False
        self._known: dict[int, _Known] = {}
        self._aliases: dict[int, Tensor] = {}
        self._by_storage: dict[int, list[Value]] = {}
        self._last_writes: dict[int, list[Value]] = {}
        self._overwritten: list[tuple[Tensor, Tensor]] = []
        self._all: list[Value] = []
        self._scanner: Scanner | None = None
        self._room = _NON_FINITE_BYTES

    def close(self) -> None:
        """Undo what a replay wrote, and free the memory now: the graph's cycles would wait for the collector."""
        for tensor, earlier in reversed(self._overwritten):
            tensors.overwrite(tensor, earlier)
        for value in self._all:
            value.kept = value.original = None
        if self._scanner:
            self._scanner.close()
        self._overwritten, self._all, self._aliases, self._scanner = [], [], {}, None

    def alias(self, original: Tensor, content: Tensor | None = None, opaque: str | None = None) -> Tensor:
        """A leaf with the values of `original`, or of `content`, through which no gradient reaches the user's graph."""
        alias = tensors.detach(original if content is None else content)
        alias.stop_gradient, alias.persistable = original.stop_gradient, original.persistable
        self._aliases[id(alias)] = alias
        value = self._new_leaf(alias)
        value.original, value.opaque = original, opaque
        return alias

    def is_alias(self, tensor: Tensor) -> bool:
        return id(tensor) in self._aliases

    def alive(self) -> Iterator[Tensor]:
        """The traced tensors that the program still holds, newest first."""
        ordered = sorted(self._known.values(), key=lambda known: -known.value.time)
        return (tensor for tensor in (known.ref() for known in ordered) if tensor is not None)

    def was_made_non_finite(self, tensor: Tensor) -> bool:
        """By an op of this trace."""
        known = self._known.get(id(tensor))
        return known is not None and known.ref() is tensor and bool(known.value.bad and known.value.producer)

    def knows(self, tensor: Tensor) -> bool:
        return id(tensor) in self._known or tensors.storage(tensor) in self._by_storage

    def copy_kept(self, tensor: Tensor) -> dict[Value, Tensor]:
        """Copies of the kept values that share its memory."""
        return {value: tensors.copy_of(value.kept) for value in self._by_storage.get(tensors.storage(tensor), ())}

    def start_afresh(self, tensor: Tensor, earlier: dict[Value, Tensor]) -> None:
        """It has changed since `copy_kept`, by no op of this trace. Its next reader meets a new leaf."""
        storage = tensors.storage(tensor)
        self._known.pop(id(tensor), None)
        self._last_writes.pop(storage, None)
        self._by_storage.pop(storage, None)
        for value, copy in earlier.items():
            value.kept = copy

    def bind(self, tensor: Tensor, value: Value) -> None:
        self._known[id(tensor)] = _Known(weakref.ref(tensor), value, tensors.version(tensor))

    def of(self, tensor: Tensor, inside: Op | None = None, in_backward: bool = False) -> Value:
        known = self._known.get(id(tensor))
        if known and known.ref() is tensor:
            if known.version == tensors.version(tensor) and not self._was_written_since(tensor, known.value):
                return known.value
            return self._written_through_a_view(tensor, known.value)
        value = self._same_memory(tensor)
        if value:
            self.bind(tensor, value)
            return value
        value = self._new_leaf(tensor)
        value.inside = None if tensor.persistable else inside
        if not tensor.is_leaf or (in_backward and not tensor.persistable):
            value.opaque = say("unknown.unseen")
            self.has_gaps |= not tensor.is_leaf
        return value

    def _was_written_since(self, tensor: Tensor, value: Value) -> bool:
        """Whether an op has written to its memory through another tensor. `out=` and `copy_` may raise no version."""
        if not self._last_writes:
            return False
        writes = self._last_writes.get(tensors.storage(tensor))
        return bool(writes and writes[-1].time > value.time)

    def _new(self, tensor: Tensor) -> Value:
        bad, peak = 0, 0.0
        if tensors.has_memory(tensor) and tensors.is_float(tensor):
            self._scanner = self._scanner or scanner_for(tensors.dense_part(tensor))
            self._scanner.add(tensor)
            readings = self._scanner.read()
            bad, peak = kinds_in(readings.bad.get(0)), readings.peaks[0]
        value = Value(next(self._clock), tensor, bad, peak)
        self._all.append(value)
        return value

    def _new_leaf(self, tensor: Tensor) -> Value:
        value = self._new(tensor)
        value.original = tensor
        self.leaves.append(value)
        self.keep(value, tensor)
        self.bind(tensor, value)
        return value

    def _same_memory(self, tensor: Tensor) -> Value | None:
        """Paddle hands out new Python objects for old tensors, as `ctx.saved_tensor()` does."""
        for value in reversed(self._by_storage.get(tensors.storage(tensor), ())):
            kept = value.kept
            starts_a_graph = tensor.is_leaf and not tensor.stop_gradient and not value.gradient_of
            if kept is not None and _view_of(kept) == _view_of(tensor) and not starts_a_graph:
                return value
        return None

    def _written_through_a_view(self, tensor: Tensor, earlier: Value) -> Value:
        writes = self._last_writes.get(tensors.storage(tensor))
        if not writes:
            value = self._new_leaf(tensor)
            value.opaque = None if tensor.is_leaf and earlier.producer is None else say("unknown.unseen")
            return value
        op = Op(next(self._clock), _VIEW_WRITE, None, None, ExecutionState(None, False, None))
        op.inputs = [*writes[::-1], earlier]
        op.needs_gradient = [False] * len(op.inputs)
        value = self._new(tensor)
        value.producer, op.outputs = op, [value]
        self.bind(tensor, value)
        return value

    def keep(self, value: Value, tensor: Tensor) -> None:
        if self._keep is not Keep.NON_FINITE:
            self._hold(value, tensor)
        elif value.bad:
            self._hold_within_limit(value, tensor)

    def _hold_within_limit(self, value: Value, tensor: Tensor) -> None:
        size = tensors.size_of(tensor)
        if value.kept is None and size <= self._room:
            self._room -= size
            self._hold(value, tensor)

    def _hold(self, value: Value, tensor: Tensor) -> None:
        if value.kept is None and value.defined:
            value.kept = tensors.detach(tensor)
            storage = tensors.storage(tensor)
            if storage:
                self._by_storage.setdefault(storage, []).append(value)

    def keep_inputs(self, op: Op, given: list[Tensor], written: list[Tensor]) -> None:
        sources = {value.source for value in op.inputs if value.bad}
        if self._keeps_forward or written or op.name not in traits.LIGHT or len(sources) > 1:
            for value, tensor in zip(op.inputs, given):
                self.keep(value, tensor)
        for tensor in written:
            for value in self._by_storage.pop(tensors.storage(tensor), ()):
                shared, value.kept = value.kept, tensors.copy_of(value.kept)
                if value.producer is None and not self._is_live:
                    self._overwritten.append((shared, value.kept))

    def add_outputs(self, op: Op, given: list[Tensor], written: list[Tensor], results: list[Tensor]) -> None:
        sources = {value.source for value in op.inputs if value.bad}
        for tensor in results:
            unchanged = [value for value, given_one in zip(op.inputs, given) if given_one is tensor]
            if unchanged and not written and not op.spec.is_composite:
                op.outputs.append(unchanged[0])
                continue
            value = self._new(tensor)
            value.producer = op
            op.outputs.append(value)
            self.bind(tensor, value)
            if len(sources) == 1:
                (value.source,) = sources
            fresh = value.bad and (not sources or not any(source.bad & NAN for source in op.inputs))
            if fresh and (not sources or value.bad & ~kinds_of(op.inputs)):
                for source, given_one in zip(op.inputs, given):
                    self.keep(source, given_one)
            if fresh or value.is_small or self._keeps_forward:
                self.keep(value, tensor)
            if self._keep is Keep.NON_FINITE and value.bad:
                self._hold_within_limit(value, tensor)
                for source, given_one in zip(op.inputs, given):
                    if not any(given_one is target for target in written):
                        self._hold_within_limit(source, given_one)
            for target in written:
                if tensors.storage(target) == tensors.storage(tensor) != 0:
                    self.bind(target, value)
                    value.written_to = weakref.ref(target)
                    self._last_writes.setdefault(tensors.storage(target), []).append(value)

    def add_gradient(self, value: Value, run: Pass, tensor: Tensor) -> Value:
        gradient = value.gradients[run] = self._new(tensor)
        gradient.gradient_of = (value, run)
        inherited = any(seed.bad for op in value.consumers for seed in op.upstream(run).values())
        selected = value.producer is not None and value.producer.name in traits.SELECTORS
        if gradient.bad:
            wanted = selected or not inherited
        else:
            wanted = value.producer is not None
        if wanted or gradient.is_small or self._keep is Keep.ALL:
            # A copy, because backward adds to its buffers in place.
            dense = tensors.dense_part(tensor)
            gradient.kept = tensors.copy_of(tensor if dense is None else dense)
        if self._keep is not Keep.ALL:
            for op in value.consumers:
                _release_upstream(op, run)
        return gradient

    def link_accumulated_gradients(self, run: Pass, hooked: list[tuple[Tensor, int]]) -> None:
        """`recompute` returns the gradients that its nested backward left on its inputs; know them again."""
        for tensor, _ in hooked:
            gradient = None if tensor.persistable else self.of(tensor).gradients.get(run)
            accumulated = tensors.gradient_of(tensor) if gradient else None
            if gradient and accumulated is not None:
                gradient.kept = None
                self.keep(gradient, accumulated)


def _view_of(tensor: Tensor) -> tuple:
    return tensor.data_ptr(), tensor.shape, tensor.dtype, tensor.get_strides()


def _release_upstream(op: Op, run: Pass) -> None:
    """An op that has given all its inputs finite gradients is innocent; what entered it is no longer needed."""
    given = [value.gradients.get(run) for value, needs in zip(op.inputs, op.needs_gradient) if needs]
    if not op.spec.is_composite and all(gradient is not None and not gradient.bad for gradient in given):
        for gradient in op.upstream(run).values():
            if not gradient.is_small and not gradient.bad:
                gradient.kept = None
