"""Runs taped entries again under a tracer."""

from __future__ import annotations

import contextlib
import sys
from typing import Any, Iterator, Sequence

import numpy as np
import paddle

from ..framework import ambient, tensors
from ..framework.lane import unobserved
from ..framework.tensors import Tensor
from ..trees import leaves, substitute
from .graph import Value
from .tape import Entry, Held, Link
from .trace import Tracer
from .values import UNSEEN


class Replay:
    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self.layer_outputs: dict[Entry, list[tuple[Any, list[Value]]]] = {}
        self._outputs: dict[Entry, list[Any]] = {}
        self._leaves: dict[tuple[int, int], Any] = {}
        self._rewound: set[Any] = set()

    def run(self, entries: Sequence[Entry]) -> None:
        with self._traced():
            for entry in entries:
                first = len(self.tracer.layer_outputs)
                try:
                    self._run_entry(entry)
                except Exception:
                    if entry.finished:
                        raise  # an unfinished call raised in the real step too, and its trace so far is the evidence
                self.layer_outputs[entry] = self.tracer.layer_outputs[first:]

    def backward(self, roots: Sequence[Held | Link], seeds: Sequence[Any]) -> None:
        self.tracer.site = self.tracer.layer = None
        with self._traced():
            paddle.autograd.backward([self.resolve(root) for root in roots], list(seeds) or None)

    @contextlib.contextmanager
    def _traced(self) -> Iterator[None]:
        self.tracer.boundary = sys._getframe(2)
        with unobserved(replaying=True, **self.tracer.handlers()), ambient.fresh_names():
            yield
        if self.tracer.broken:
            raise self.tracer.broken

    def _run_entry(self, entry: Entry) -> None:
        args, kwargs = substitute(entry.arguments, (Held, Link), self.resolve)
        for snapshot in entry.snapshots:
            snapshot.rewind_attributes()
            if snapshot.owner not in self._rewound:
                self._rewound.add(snapshot.owner)
                snapshot.rewind_state()
        self.tracer.site = entry.site
        self.tracer.layer = self.tracer.names.get(id(entry.site.code)) if entry.site else None
        layer = entry.layer() if entry.layer else None
        if layer is not None and layer.training != entry.training:
            layer.train() if entry.training else layer.eval()
        with entry.ambient.resumed():
            if entry.spec is not None:
                result = self.tracer.on_op(entry.spec, args, kwargs)
            elif layer is not None:
                result = layer(*args, **kwargs)
            else:
                raise ReferenceError("a model that took part in this step no longer exists")
        self._outputs[entry] = leaves(
            args[0] if result is None and entry.spec and entry.spec.writes else result, Tensor
        )

    def resolve(self, source: Held | Link) -> Any:
        """The replay's counterpart of a tensor of the real step."""
        if isinstance(source, Link):
            return self._outputs[source.entry][source.index]
        key = (id(source.tensor), source.version)
        if key not in self._leaves:
            with unobserved():
                self._leaves[key] = self._leaf(source)
        return self._leaves[key]

    def _leaf(self, held: Held) -> Any:
        tensor, values = held.tensor, self.tracer.values
        if tensor.persistable or not tensors.has_memory(tensor) or not tensor.is_dense():
            return tensor
        if held.content is not None:
            return values.alias(tensor, tensors.copy_of(held.content))
        if held.changed:
            return values.alias(
                tensor, tensors.copy_of(tensor), "the step overwrote its own input, so it cannot be replayed"
            )
        if tensor.is_leaf:
            return values.alias(tensor)
        twin = self._twin(tensor)
        return twin if twin is not None else values.alias(tensor, opaque=UNSEEN)

    def _twin(self, tensor: Any) -> Any:
        """A model can hand out a result through an attribute or a hook. The replay has then handed out an equal one."""
        wanted = tensors.to_host(tensor).data
        for candidate in self.tracer.values.alive():
            if candidate.stop_gradient or candidate.is_leaf or candidate.shape != tensor.shape:
                continue
            if candidate.dtype == tensor.dtype and np.allclose(tensors.to_host(candidate).data, wanted, 1e-4, 0, True):
                return candidate
        return None
