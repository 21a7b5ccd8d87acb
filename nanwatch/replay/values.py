"""Follows tensors through a trace, and decides which of their values are worth their memory."""

from __future__ import annotations

import enum
import weakref
from typing import Callable, Iterable, Iterator, NamedTuple

from ..core import traits
from ..framework import tensors
from ..framework.tensors import Tensor
from ..messages import say
from ..scan.choose import scanner_for
from ..scan.scanner import Scanner
from .graph import NAN, Op, Pass, Value, kinds_in, kinds_of

_NON_FINITE_BYTES = 64 << 20  # the most that the trace of a step that may be healthy keeps


class Keep(enum.Enum):
    """Says which values a trace keeps. All but the first also keep any value that may be next to the culprit op."""

    NON_FINITE = "non-finite values and what the same ops took and gave, within a limit; no gradients"
    NEEDED = "small values, and large ones that backward holds anyway"
    FORWARD = "also every result of forward"
    ALL = "also every gradient"


class _Binding(NamedTuple):
    """Says which value a tensor had at one in-place version."""

    ref: weakref.ref[Tensor]
    value: Value
    version: int


class Values:
    """Knows the Value of each tensor in a trace.

    Unless the trace `is_live`, closing it undoes what its ops wrote to tensors that are older than the trace.
    """

    def __init__(self, clock: Iterator[int], is_live: bool, keep: Keep) -> None:
        self.leaves: list[Value] = []
        self.has_gaps = False  # whether an op read the result of an op that the trace did not see

        self._clock = clock
        self._is_live = is_live
        self._keep = keep
        self._keeps_forward = keep in (Keep.FORWARD, Keep.ALL)
        self._bytes_left = _NON_FINITE_BYTES
        self._scanner: Scanner | None = None

        self._all: list[Value] = []
        self._bindings: dict[int, _Binding] = {}  # by the id of the tensor
        self._aliases: dict[int, Tensor] = {}  # by their own id
        self._kept_by_storage: dict[int, list[Value]] = {}  # values whose contents share memory with the program
        self._writes_by_storage: dict[int, list[Value]] = {}  # the results of in-place ops, oldest first
        self._overwritten: list[tuple[Tensor, Tensor]] = []  # older tensors, each with a copy from before the write
        self._overwritten_storages: set[int] = set()
        self._version_restores: list[Callable[[], None]] = []

    def close(self) -> None:
        """Undo what a replay wrote, and free the memory.

        The graph has reference cycles, so its tensors would otherwise wait for the garbage collector.
        """
        for tensor, earlier in reversed(self._overwritten):
            tensors.overwrite(tensor, earlier)
        while self._version_restores:
            restore = self._version_restores.pop()
            restore()
        for value in self._all:
            value.drop_tensors()
        if self._scanner is not None:
            self._scanner.close()
        self._overwritten = []
        self._all = []
        self._aliases = {}
        self._scanner = None

    # Finding the value of a tensor

    def of(self, tensor: Tensor, inside: Op | None = None, in_backward: bool = False) -> Value:
        """Return the present value of a tensor. One that is new to the trace becomes a leaf.

        `inside` is the PyLayer that is running, and `in_backward` says whether a backward pass is.
        """
        binding = self._binding_of(tensor)
        if binding is not None:
            has_same_version = binding.version == tensors.version(tensor)
            if has_same_version and not self._was_written_since(tensor, binding.value):
                return binding.value
            return self._value_after_indirect_write(tensor, binding.value)

        value = self._value_in_same_memory(tensor)
        if value is not None:
            self.bind(tensor, value)
            return value

        if tensor.persistable:
            inside = None
        opaque = None
        if not tensor.is_leaf or (in_backward and not tensor.persistable):
            opaque = say("unknown.unseen")
        value = self._new_leaf(tensor, original=tensor, inside=inside, opaque=opaque)
        if not tensor.is_leaf:
            self.has_gaps = True
        return value

    def bind(self, tensor: Tensor, value: Value) -> None:
        """Record that the tensor has this value until something writes to it."""
        self._bindings[id(tensor)] = _Binding(weakref.ref(tensor), value, tensors.version(tensor))

    def knows(self, tensor: Tensor) -> bool:
        """Return whether the trace has seen the tensor, or keeps a value in its memory."""
        return id(tensor) in self._bindings or tensors.storage(tensor) in self._kept_by_storage

    def has_overwritten(self, tensor: Tensor) -> bool:
        """Return whether a replay's op has written to this memory of the program. Its version does not show that."""
        return tensors.storage(tensor) in self._overwritten_storages

    def last_value_of(self, tensor: Tensor | None) -> Value | None:
        """Return the value that the trace last saw in a tensor. Unlike `of`, this adds nothing to the trace."""
        if tensor is None:
            return None
        binding = self._binding_of(tensor)
        if binding is None:
            return None
        return binding.value

    def was_made_non_finite(self, tensor: Tensor) -> bool:
        """Return whether an op of this trace gave the tensor a non-finite value."""
        binding = self._binding_of(tensor)
        if binding is None:
            return False
        return bool(binding.value.bad) and binding.value.producer is not None

    def alive(self) -> Iterator[Tensor]:
        """Yield the traced tensors that the program still holds, newest first."""
        for binding in sorted(self._bindings.values(), key=lambda binding: -binding.value.time):
            tensor = binding.ref()
            if tensor is not None:
                yield tensor

    def alias(self, original: Tensor, content: Tensor | None = None, opaque: str | None = None) -> Tensor:
        """Return a new leaf tensor that stands for `original`. No gradient reaches the user's graph through it.

        It shares the memory of `content` if that is given, and otherwise that of `original`.
        """
        if content is None:
            content = original
        alias = tensors.detach(content)
        alias.stop_gradient = original.stop_gradient
        alias.persistable = original.persistable
        self._aliases[id(alias)] = alias
        self._new_leaf(alias, original=original, opaque=opaque)
        return alias

    def is_alias(self, tensor: Tensor) -> bool:
        return id(tensor) in self._aliases

    def _binding_of(self, tensor: Tensor) -> _Binding | None:
        """Return the tensor's binding. One under the same id may be that of a tensor that no longer exists."""
        binding = self._bindings.get(id(tensor))
        if binding is not None and binding.ref() is tensor:
            return binding
        return None

    def _was_written_since(self, tensor: Tensor, value: Value) -> bool:
        """Return whether an op has written to the tensor's memory through another tensor since it had this value.

        The version is not enough to tell, because `out=` and `copy_` may leave it unchanged.
        """
        if not self._writes_by_storage:
            return False
        writes = self._writes_by_storage.get(tensors.storage(tensor))
        if not writes:
            return False
        return writes[-1].time > value.time

    def _value_in_same_memory(self, tensor: Tensor) -> Value | None:
        """Find the newest kept value that is this tensor under another Python object.

        Paddle gives out new objects for old tensors, as `ctx.saved_tensor()` does.
        """
        for value in reversed(self._kept_by_storage.get(tensors.storage(tensor), ())):
            if value.kept is None or _layout_of(value.kept) != _layout_of(tensor):
                continue
            starts_a_graph = tensor.is_leaf and not tensor.stop_gradient and value.gradient_of is None
            if not starts_a_graph:
                return value
        return None

    def _value_after_indirect_write(self, tensor: Tensor, earlier: Value) -> Value:
        """Make the new value of a tensor that was written through a view, or by code that the trace did not see."""
        writes = self._writes_by_storage.get(tensors.storage(tensor))
        if not writes:
            opaque = None
            if not tensor.is_leaf or earlier.producer is not None:
                opaque = say("unknown.unseen")
            return self._new_leaf(tensor, original=tensor, opaque=opaque)
        op = Op.view_write(next(self._clock), [*reversed(writes), earlier])
        value = self._new_value(tensor)
        op.add_output(value)
        self.bind(tensor, value)
        return value

    def _new_value(self, tensor: Tensor) -> Value:
        """Scan a tensor, and make a value of its present state."""
        bad = 0
        peak = 0.0
        if tensors.has_memory(tensor) and tensors.is_float(tensor):
            if self._scanner is None:
                self._scanner = scanner_for(tensors.dense_part(tensor))
            self._scanner.add(tensor)
            readings = self._scanner.read()
            bad = kinds_in(readings.bad.get(0))
            peak = readings.peaks[0]
        value = Value(next(self._clock), tensor, bad, peak)
        self._all.append(value)
        return value

    def _new_leaf(self, tensor: Tensor, original: Tensor, inside: Op | None = None, opaque: str | None = None) -> Value:
        value = self._new_value(tensor)
        value.mark_as_leaf(original, inside, opaque)
        self.leaves.append(value)
        self.keep(value, tensor)
        self.bind(tensor, value)
        return value

    # Writes that are not part of the trace

    def copy_kept(self, tensor: Tensor) -> dict[Value, Tensor]:
        """Copy the kept values that share the tensor's memory, before something other than an op writes to it."""
        sharing = self._kept_by_storage.get(tensors.storage(tensor), ())
        return {value: tensors.copy_of(value.kept) for value in sharing}

    def forget(self, tensor: Tensor, copies: dict[Value, Tensor]) -> None:
        """Forget a tensor that has changed since `copy_kept` returned `copies`. Its next reader gets a new leaf."""
        storage = tensors.storage(tensor)
        self._bindings.pop(id(tensor), None)
        self._writes_by_storage.pop(storage, None)
        self._kept_by_storage.pop(storage, None)
        for value, copy in copies.items():
            value.keep_contents(copy)

    # Keeping contents

    def keep(self, value: Value, tensor: Tensor) -> None:
        """Keep the contents of a value, as far as the trace's `Keep` allows."""
        if self._keep is not Keep.NON_FINITE:
            self._keep_always(value, tensor)
        elif value.bad:
            self._keep_within_limit(value, tensor)

    def _keep_within_limit(self, value: Value, tensor: Tensor) -> None:
        size = tensors.size_of(tensor)
        if value.kept is None and size <= self._bytes_left:
            self._bytes_left -= size
            self._keep_always(value, tensor)

    def _keep_always(self, value: Value, tensor: Tensor) -> None:
        """Keep the contents by sharing the tensor's memory. They are copied only when an op is about to write there."""
        if value.kept is not None or not value.defined:
            return
        value.keep_contents(tensors.detach(tensor))
        storage = tensors.storage(tensor)
        if storage:
            self._kept_by_storage.setdefault(storage, []).append(value)

    # Ops. `inputs` are the tensors of `op.inputs`, and `written` are those that the op writes to.

    def keep_inputs(self, op: Op, inputs: list[Tensor], written: list[Tensor]) -> None:
        """Keep the inputs of an op that is about to run, and copy the kept values that it will overwrite."""
        has_several_sources = len(_bad_sources_of(op)) > 1
        if self._keeps_forward or written or op.name not in traits.BACKWARD_NEEDS_NO_INPUTS or has_several_sources:
            self._keep_each_input(op, inputs)
        for tensor in written:
            for value in self._kept_by_storage.pop(tensors.storage(tensor), ()):
                shared = value.kept
                copy = tensors.copy_of(shared)
                value.keep_contents(copy)
                if value.producer is None and not self._is_live:
                    value.mark_as_overwritten()
                    self._overwritten.append((shared, copy))
                    self._overwritten_storages.add(tensors.storage(tensor))
            self._protect_version(tensor)

    def _protect_version(self, tensor: Tensor) -> None:
        """Keep a write from raising the version of the program's memory. The program may have a backward still to run.

        A tensor at version 0 needs nothing: the same write did not raise its version in the real step.
        """
        if tensors.storage(tensor) in self._overwritten_storages and tensors.version(tensor):
            self._version_restores.append(tensors.separate_version(tensor))

    def add_outputs(self, op: Op, inputs: list[Tensor], written: list[Tensor], results: list[Tensor]) -> None:
        """Give an op that has run a value for each of its results."""
        sources = _bad_sources_of(op)
        only_source = None
        if len(sources) == 1:
            (only_source,) = sources
        may_return_an_input = not written and not op.spec.is_composite

        for tensor in results:
            input_value = _input_value(op, inputs, tensor)
            if may_return_an_input and input_value is not None:
                op.add_unchanged_output(input_value)
                continue
            value = self._new_value(tensor)
            op.add_output(value, only_source)
            self.bind(tensor, value)
            self._keep_result(op, inputs, value, tensor)
            if self._keep is Keep.NON_FINITE and value.bad:
                self._keep_within_limit(value, tensor)
                self._keep_unwritten_inputs(op, inputs, written)
            self._record_writes(value, tensor, written)

    def _keep_each_input(self, op: Op, inputs: list[Tensor]) -> None:
        for value, tensor in zip(op.inputs, inputs):
            self.keep(value, tensor)

    def _keep_result(self, op: Op, inputs: list[Tensor], value: Value, tensor: Tensor) -> None:
        """Keep a result if it is cheap or may be the start of the fault. If the op made a new kind, keep its inputs."""
        is_suspect = False
        if value.bad:
            input_kinds = kinds_of(op.inputs)
            is_suspect = not input_kinds & NAN
            has_new_kind = value.bad & ~input_kinds
            if is_suspect and has_new_kind:
                self._keep_each_input(op, inputs)
        if is_suspect or value.is_small or self._keeps_forward:
            self.keep(value, tensor)

    def _keep_unwritten_inputs(self, op: Op, inputs: list[Tensor], written: list[Tensor]) -> None:
        for value, tensor in zip(op.inputs, inputs):
            if not any(tensor is target for target in written):
                self._keep_within_limit(value, tensor)

    def _record_writes(self, value: Value, result: Tensor, written: list[Tensor]) -> None:
        """Give the value of a result to each written tensor that shares its memory."""
        for target in written:
            storage = tensors.storage(target)
            if storage and storage == tensors.storage(result):
                self.bind(target, value)
                value.mark_as_written_to(target)
                self._writes_by_storage.setdefault(storage, []).append(value)

    # Gradients

    def add_gradient(self, value: Value, run: Pass, tensor: Tensor) -> Value:
        """Record that `tensor` is the gradient of `value` in a backward pass, and return the gradient's own value."""
        gradient = self._new_value(tensor)
        value.add_gradient(run, gradient)
        if self._keep is Keep.ALL or gradient.is_small or _blame_may_need(gradient, value, run):
            dense = tensors.dense_part(tensor)
            if dense is None:
                dense = tensor
            # It must be a copy, because backward adds to its buffers in place.
            gradient.keep_contents(tensors.copy_of(dense))
        if self._keep is not Keep.ALL:
            for op in value.consumers:
                _drop_upstream_if_cleared(op, run)
        return gradient

    def keep_accumulated_gradients(self, run: Pass, leaf_tensors: Iterable[Tensor]) -> None:
        """Keep the gradients that a nested backward pass left on these tensors, in place of the copies.

        `recompute` returns these very tensors. The trace recognises them later by their memory.
        """
        for tensor in leaf_tensors:
            if tensor.persistable:
                continue
            gradient = self.of(tensor).gradients.get(run)
            if gradient is None:
                continue
            accumulated = tensors.gradient_of(tensor)
            if accumulated is not None:
                gradient.drop_contents()
                self.keep(gradient, accumulated)


def _layout_of(tensor: Tensor) -> tuple:
    return tensor.data_ptr(), tensor.shape, tensor.dtype, tensor.get_strides()


def _bad_sources_of(op: Op) -> set[Value]:
    """Return the values at which the non-finite inputs of an op began."""
    return {value.source for value in op.inputs if value.bad}


def _input_value(op: Op, inputs: list[Tensor], tensor: Tensor) -> Value | None:
    """Return the value with which a tensor entered an op, or None if it is not an input."""
    for value, candidate in zip(op.inputs, inputs):
        if candidate is tensor:
            return value
    return None


def _blame_may_need(gradient: Value, value: Value, run: Pass) -> bool:
    """Return whether finding the culprit may need the contents of `gradient`, which belongs to `value`."""
    if not gradient.bad:
        return value.producer is not None  # it enters the producer's backward, which may still fail
    if value.producer is not None and value.producer.name in traits.SELECTORS:
        return True
    is_inherited = any(kinds_of(op.upstream(run).values()) for op in value.consumers)
    return not is_inherited


def _drop_upstream_if_cleared(op: Op, run: Pass) -> None:
    """Drop the large finite gradients that entered an op, once it has given all its inputs finite gradients.

    Such an op cannot be the culprit, so its backward will not be run again.
    """
    if op.spec.is_composite:
        return
    for value, needs_gradient in zip(op.inputs, op.needs_gradient):
        gradient = value.gradients.get(run)
        if needs_gradient and (gradient is None or gradient.bad):
            return
    for gradient in op.upstream(run).values():
        if not gradient.is_small and not gradient.bad:
            gradient.drop_contents()
