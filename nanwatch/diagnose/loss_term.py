"""Finds the term of the loss that a fault belongs to, and the program's name for it.

The loss is taken apart from its end, through the ops that add up and weigh scalars. The parts that the culprit has a
share in give one way from the whole loss down to a term, and the names of the values on that way are the candidates.
"""

from __future__ import annotations

from typing import Sequence

from ..capture.tape import TapedTensor
from ..core import traits
from ..core.assignments import assigned_name
from ..framework.tensors import Tensor
from ..replay.graph import Op, Value
from ..replay.scalar_names import ScalarNames
from ..replay.tracer import Tracer
from .blame.culprit import Culprit
from .incident import Incident

_WHOLE_LOSS = "loss"  # the key under which the toolkits' models return the sum


def find_term(culprit: Culprit, incident: Incident, tracer: Tracer) -> str | None:
    """Name the term that the value reached first. If no term is non-finite, name the only one that the op feeds."""
    starts = []
    if culprit.result is not None:
        starts = culprit.result.op.outputs
    elif culprit.datum is not None:
        starts = [culprit.datum]
    reached = _descendants(starts, tracer.ops)
    roots = [tracer.value_for(root) for root in incident.record.roots if isinstance(root, TapedTensor)]
    wholes = _take_apart([root for root in roots if root is not None and root.is_scalar and root in reached], reached)

    is_backward = culprit.result is not None and culprit.result.run is not None
    bad_parts = [part for part in wholes if part.bad]
    if bad_parts and not is_backward:
        way = _way_to(min(bad_parts, key=lambda part: part.time), wholes)
    else:
        way = _shared_way(wholes)
    if not way:
        return None

    def value_of(tensor: Tensor) -> Value | None:
        taped = incident.record.tape.taped_tensor_of(tensor)
        if taped is None:
            return None
        return tracer.value_for(taped)

    tracer.scalar_names.note_variables(incident.frames, value_of)
    return _name_on(way, tracer.scalar_names)


def _descendants(starts: Sequence[Value], ops: Sequence[Op]) -> set[Value]:
    found = set(starts)
    for op in ops:
        if not found.isdisjoint([*op.inputs, *op.inner.values()]):
            found.update(op.outputs)
    return found


def _take_apart(roots: list[Value], reached: set[Value]) -> dict[Value, Value | None]:
    """Map each part of the loss that is in `reached` to the value that it goes into, and each root to None."""
    wholes: dict[Value, Value | None] = dict.fromkeys(roots)
    pending = list(roots)
    for whole in pending:
        for part in _parts_of(whole):
            if part in reached and part not in wholes:
                wholes[part] = whole
                pending.append(part)
    return wholes


def _parts_of(value: Value) -> list[Value]:
    op = value.producer
    if op is None or op.name not in traits.LOSS_ARITHMETIC:
        return []
    inputs = op.inputs
    if op.name == "divide":
        inputs = inputs[:1]
    return [part for part in inputs if part.is_scalar or _is_list_of_scalars(part)]


def _is_list_of_scalars(value: Value) -> bool:
    """Return whether the value is a stack of scalars, or such a stack times its weights."""
    op = value.producer
    if op is None:
        return False
    if op.name in ("stack", "concat"):
        return all(each.is_scalar for each in op.inputs)
    factors = [each for each in op.inputs if each.producer is not None and each.producer.name in ("stack", "concat")]
    return op.name == "multiply" and any(map(_is_list_of_scalars, factors))


def _way_to(part: Value, wholes: dict[Value, Value | None]) -> list[Value]:
    """List the values from the whole loss down to a part."""
    way = []
    value: Value | None = part
    while value is not None:
        way.append(value)
        value = wholes[value]
    return way[::-1]


def _shared_way(wholes: dict[Value, Value | None]) -> list[Value]:
    """List the values from the whole loss down to where the culprit has a share in more than one part."""
    way: list[Value] = []
    parts = [part for part, whole in wholes.items() if whole is None]
    while len(parts) == 1:
        way.append(parts[0])
        parts = [part for part in _parts_of(parts[0]) if part in wholes]
    return way


def _name_on(way: list[Value], names: ScalarNames) -> str | None:
    """Choose the name of the smallest term on the way. A key of a dict goes before a variable."""
    levels: list[list[Value]] = [[]]  # each holds one sum or term, with and without its weights
    for value in way:
        levels[-1].append(value)
        if _adds_terms(value):
            levels.append([])
    whole_loss = levels[0]
    terms = [value for level in reversed(levels[1:]) for value in level]
    candidates = terms
    if len(levels) == 1:  # the loss has only one term
        candidates = whole_loss
    for value in candidates:
        key = names.keys.get(value)
        if key is not None and key != _WHOLE_LOSS:
            return key

    # In `total = total + term`, the sums so far have the name of the whole loss.
    names_of_whole = {_variable_of(value, names) for value in whole_loss}
    for value in terms:
        name = _variable_of(value, names)
        if name is not None and name not in names_of_whole:
            return name
    return None


def _adds_terms(value: Value) -> bool:
    op = value.producer
    return op is not None and op.name in traits.LOSS_SUMS and len(_parts_of(value)) > 1


def _variable_of(value: Value, names: ScalarNames) -> str | None:
    """Name a value by the line that stored it, or else by a variable that still holds it, which may be a loop's."""
    op = value.producer
    # If the same call goes on to use the value, the line has stored a later result.
    if op is not None and all(later.stack != op.stack for later in value.consumers):
        name = assigned_name(op.stack)
        if name is not None:
            return name
    return names.variables.get(value)
