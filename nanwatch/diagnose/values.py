"""Follows tensors through a trace, and decides which of their values are worth their memory."""

from __future__ import annotations

import weakref
from typing import Any, Iterator

from .. import opnames
from ..framework import tensors
from ..framework.ambient import Ambient
from ..framework.ops import OpSpec
from ..scan.choose import sheet_for
from ..scan.sheet import Sheet
from .graph import NAN, NEGINF, POSINF, Op, Pass, Value

_VIEW_WRITE = OpSpec("view_write", "python", "view_write", None)
UNSEEN = "it was computed by code that nanwatch did not see"


class Values:
    """Unless `keep_all`, a large value is kept only if backward holds it anyway or it may lie beside the culprit."""

    def __init__(self, clock: Iterator[int], live: bool, keep_all: bool) -> None:
        self._clock, self._live, self._keep_all = clock, live, keep_all
        self.leaves: list[Value] = []
        self.has_gaps = False
        self._known: dict[int, tuple[weakref.ref, Value, int]] = {}
        self._aliases: dict[int, Any] = {}
        self._by_storage: dict[int, list[Value]] = {}
        self._last_writes: dict[int, list[Value]] = {}
        self._overwritten: list[tuple[Any, Any]] = []
        self._all: list[Value] = []
        self._sheet: Sheet | None = None

    def close(self) -> None:
        """Undo what a replay wrote, and free the memory now: the graph's cycles would wait for the collector."""
        for tensor, earlier in reversed(self._overwritten):
            if tensor.shape == earlier.shape:
                tensors.overwrite(tensor, earlier)
        for value in self._all:
            value.kept = value.original = None
        if self._sheet:
            self._sheet.close()
        self._overwritten, self._all, self._aliases, self._sheet = [], [], {}, None

    def alias(self, original: Any, content: Any = None, opaque: str | None = None) -> Any:
        """A leaf with the values of `original`, or of `content`, through which no gradient reaches the user's graph."""
        alias = tensors.detach(original if content is None else content)
        alias.stop_gradient, alias.persistable = original.stop_gradient, original.persistable
        self._aliases[id(alias)] = alias
        value = self._new_leaf(alias)
        value.original, value.opaque = original, opaque
        return alias

    def is_alias(self, tensor: Any) -> bool:
        return id(tensor) in self._aliases

    def alive(self) -> Iterator[Any]:
        """The traced tensors that the program still holds, newest first."""
        ordered = sorted(self._known.values(), key=lambda entry: -entry[1].time)
        return (tensor for tensor in (entry[0]() for entry in ordered) if tensor is not None)

    def bind(self, tensor: Any, value: Value) -> None:
        self._known[id(tensor)] = (weakref.ref(tensor), value, tensors.version(tensor))

    def of(self, tensor: Any, inside: Op | None = None, in_backward: bool = False) -> Value:
        entry = self._known.get(id(tensor))
        if entry and entry[0]() is tensor:
            return entry[1] if entry[2] == tensors.version(tensor) else self._written_through_a_view(tensor, entry[1])
        value = self._same_memory(tensor)
        if value:
            self.bind(tensor, value)
            return value
        value = self._new_leaf(tensor)
        value.inside = None if tensor.persistable else inside
        if not tensor.is_leaf or (in_backward and not tensor.persistable):
            value.opaque = UNSEEN
            self.has_gaps |= not tensor.is_leaf
        return value

    def _new(self, tensor: Any) -> Value:
        bad = 0
        if tensors.has_memory(tensor) and tensors.is_float(tensor):
            self._sheet = self._sheet or sheet_for(tensors.dense_part(tensor))
            self._sheet.add(tensor)
            nan, posinf, neginf = self._sheet.read().bad.get(0, (0, 0, 0))
            bad = NAN * bool(nan) | POSINF * bool(posinf) | NEGINF * bool(neginf)
        value = Value(next(self._clock), tensor, bad)
        self._all.append(value)
        return value

    def _new_leaf(self, tensor: Any) -> Value:
        value = self._new(tensor)
        value.original = tensor
        self.leaves.append(value)
        self.keep(value, tensor)
        self.bind(tensor, value)
        return value

    def _same_memory(self, tensor: Any) -> Value | None:
        """Paddle hands out new Python objects for old tensors, as `ctx.saved_tensor()` does."""
        for value in reversed(self._by_storage.get(tensors.storage(tensor), ())):
            kept = value.kept
            same = (
                kept.data_ptr() == tensor.data_ptr()
                and value.shape == list(tensor.shape)
                and kept.dtype == tensor.dtype
            )
            if (
                same
                and kept.get_strides() == tensor.get_strides()
                and (tensor.stop_gradient or not tensor.is_leaf or value.gradient_of)
            ):
                return value
        return None

    def _written_through_a_view(self, tensor: Any, earlier: Value) -> Value:
        writes = self._last_writes.get(tensors.storage(tensor))
        if not writes:
            value = self._new_leaf(tensor)
            value.opaque = None if tensor.is_leaf and earlier.producer is None else UNSEEN
            return value
        op = Op(next(self._clock), _VIEW_WRITE, None, None, Ambient(None, False, None))
        op.inputs = [*writes[::-1], earlier]
        op.needs_gradient = [False] * len(op.inputs)
        value = self._new(tensor)
        value.producer, op.outputs = op, [value]
        self.bind(tensor, value)
        return value

    def keep(self, value: Value, tensor: Any) -> None:
        if value.kept is None and value.defined:
            value.kept = tensors.detach(tensor)
            storage = tensors.storage(tensor)
            if storage:
                self._by_storage.setdefault(storage, []).append(value)

    def keep_inputs(self, op: Op, given: list[Any], written: list[Any]) -> None:
        sources = {value.source for value in op.inputs if value.bad}
        if self._keep_all or self._live or written or op.name not in opnames.LIGHT or len(sources) > 1:
            for value, tensor in zip(op.inputs, given):
                self.keep(value, tensor)
        for tensor in written:
            for value in (
                self._by_storage.pop(tensors.storage(tensor), ()) if isinstance(tensor, tensors.Tensor) else ()
            ):
                shared, value.kept = value.kept, tensors.copy_of(value.kept)
                if value.producer is None and not self._live:
                    self._overwritten.append((shared, value.kept))

    def add_outputs(self, op: Op, given: list[Any], written: list[Any], results: list[Any]) -> None:
        sources = {value.source for value in op.inputs if value.bad}
        written = [tensor for tensor in written if isinstance(tensor, tensors.Tensor)]
        for tensor in results:
            unchanged = [value for value, given_one in zip(op.inputs, given) if given_one is tensor]
            if unchanged and not written and op.spec.owner != "python":
                op.outputs.append(unchanged[0])
                continue
            value = self._new(tensor)
            value.producer = op
            op.outputs.append(value)
            self.bind(tensor, value)
            if len(sources) == 1:
                (value.source,) = sources
            fresh = value.bad and (not sources or not any(source.bad & NAN for source in op.inputs))
            if fresh and (not sources or value.bad & ~_kinds(op.inputs)):
                for source, given_one in zip(op.inputs, given):
                    self.keep(source, given_one)
            if fresh or value.is_small or self._keep_all or self._live:
                self.keep(value, tensor)
            for target in written:
                if tensors.storage(target) == tensors.storage(tensor) != 0:
                    self.bind(target, value)
                    self._last_writes.setdefault(tensors.storage(target), []).append(value)

    def add_gradient(self, value: Value, run: Pass, tensor: Any) -> Value:
        gradient = value.gradients[run] = self._new(tensor)
        gradient.gradient_of = (value, run)
        inherited = any(seed.bad for op in value.consumers for seed in op.upstream(run).values())
        selected = value.producer is not None and value.producer.name in opnames.SELECTORS
        wanted = (not inherited or selected) if gradient.bad else value.producer is not None
        if wanted or gradient.is_small or self._keep_all:
            # A copy, because backward adds to its buffers in place.
            dense = tensors.dense_part(tensor)
            gradient.kept = tensors.copy_of(tensor if dense is None else dense)
        if not self._keep_all:
            for op in value.consumers:
                _release_upstream(op, run)
        return gradient

    def link_accumulated_gradients(self, run: Pass, hooked: list[tuple[Any, int]]) -> None:
        """`recompute` returns the gradients that its nested backward left on its inputs; know them again."""
        for tensor, _ in hooked:
            gradient = None if tensor.persistable else self.of(tensor).gradients.get(run)
            accumulated = tensors.gradient_of(tensor) if gradient else None
            if gradient and accumulated is not None:
                gradient.kept = None
                self.keep(gradient, accumulated)


def _kinds(values: list[Value]) -> int:
    kinds = 0
    for value in values:
        kinds |= value.bad
    return kinds


def _release_upstream(op: Op, run: Pass) -> None:
    """An op that has given all its inputs finite gradients is innocent; what entered it is no longer needed."""
    given = [value.gradients.get(run) for value, needs in zip(op.inputs, op.needs_gradient) if needs]
    if op.spec.owner != "python" and all(gradient is not None and not gradient.bad for gradient in given):
        for gradient in op.upstream(run).values():
            if not gradient.is_small and not gradient.bad:
                gradient.kept = None
