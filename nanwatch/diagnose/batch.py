"""Copies the batch of a failing step to the host, for its bundle."""

from __future__ import annotations

from math import prod
from typing import Iterator, NamedTuple

from ..capture.tape import Entry, ExternalTensor, Source, TapedTensor, tensor_of
from ..core.arrays import Array
from ..framework import tensors
from ..framework.tensors import Tensor
from ..replay.tracer import named_arguments
from .incident import Incident
from .variables import variable_holding

_MAX_ELEMENTS = 64 << 20  # a larger tensor is the data set, not the batch
_MAX_TENSORS = 64


class _Input(NamedTuple):
    """A tensor that an entry of the tape was given."""

    name: str  # as an argument of a layer, or else empty
    tensor: Tensor
    content: Tensor  # its values at that time


def copy_batch(incident: Incident) -> dict[str, Array]:
    """Copy the models' arguments, and the other tensors that entered the step from outside."""
    batch: dict[str, Array] = {}
    for index, given in enumerate(_inputs_from_outside(incident)):
        if not tensors.has_memory(given.content) or prod(given.content.shape) > _MAX_ELEMENTS:
            continue
        name = given.name or variable_holding(given.tensor, incident.frames) or "tensor"
        if name in batch:
            name = f"{name}#{index}"
        batch[name] = tensors.to_host(given.content)
    return batch


def _inputs_from_outside(incident: Incident) -> list[_Input]:
    """List the first few tensors that are neither computed by the step nor part of a model, each only once."""
    inputs: dict[int, _Input] = {}
    for entry in incident.entries():
        for given in _inputs_of(entry):
            tensor = given.tensor
            if tensor.is_leaf and not tensor.persistable and incident.registry.slot_of(tensor) is None:
                inputs.setdefault(id(tensor), given)
            if len(inputs) == _MAX_TENSORS:
                return list(inputs.values())
    return list(inputs.values())


def _inputs_of(entry: Entry) -> Iterator[_Input]:
    for name, source in _named_sources(entry):
        if isinstance(source, TapedTensor):
            tensor = source.real_value()
        else:
            tensor = tensor_of(source)
        if tensor is None:
            continue
        content = tensor
        if isinstance(source, ExternalTensor) and source.content is not None:
            content = source.content
        yield _Input(name, tensor, content)


def _named_sources(entry: Entry) -> list[tuple[str, Source]]:
    """List the arguments of a layer's call by name, and then all the entry's tensors from outside with no name."""
    named: list[tuple[str, Source]] = []
    if entry.layer is not None:
        layer = entry.layer()
        if layer is not None:
            named.extend(named_arguments(layer, *entry.arguments, kind=(ExternalTensor, TapedTensor)))
    named.extend(("", source) for source in entry.sources if isinstance(source, ExternalTensor))
    return named
