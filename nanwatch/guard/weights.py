"""What has written to a model's weights, and what to say when it has left them non-finite."""

from __future__ import annotations

import enum
import math
from typing import TYPE_CHECKING, Callable, NamedTuple, Sequence

from ..capture.inventory import Inventory, TensorSlot
from ..capture.provenance import Provenance
from ..capture.record import ScanGroup, TensorRole
from ..capture.registry import Registry
from ..core.arrays import FLOAT_TYPES
from ..core.sites import Site
from ..diagnose.account import set_cause
from ..diagnose.describe import locate, show_harm
from ..diagnose.finding import Finding, Kind, found
from ..diagnose.incident import Diagnosis, Harm, RunHistory
from ..fault import Fault
from ..framework import optimizers, tensors
from ..framework.optimizers import Optimizer, StateTensor
from ..messages import say
from ..report.wording import short_path, short_site

if TYPE_CHECKING:
    from .model import WatchedModel

_SQUARE_OVERFLOWS = 1e19


class WriteKind(enum.Enum):
    BUILT = "as the model was when the watch began"
    LOADED = "by set_state_dict"
    WRITTEN = "by the program, and not from gradients"
    UNSEEN = "by nothing that nanwatch saw; a scan at a fixed point has found the value"
    REPORTED = "not at all, since a stop that they caused"
    UPDATED = "by an optimizer, or by hand from gradients"


class WeightWrite(NamedTuple):
    """What last wrote to the weights."""

    kind: WriteKind
    step: int
    site: Site | None = None
    optimizer: str | None = None
    learning_rate: float | None = None
    epsilon: float | None = None

    @classmethod
    def by(cls, optimizer: Optimizer, step: int, site: Site | None) -> WeightWrite:
        rate, epsilon = optimizers.learning_rate(optimizer), optimizers.epsilon(optimizer)
        return cls(WriteKind.UPDATED, step, site, type(optimizer).__name__, rate, epsilon)

    @property
    def is_by_the_program(self) -> bool:
        return self.site is not None and self.optimizer is None


class _StateNames(Sequence[str]):
    """Worked out only for a tensor that turns out to be bad."""

    def __init__(self, state: list[StateTensor], inventory: Inventory) -> None:
        self._state, self._inventory = state, inventory
        self._parameter_behind: Callable[[str], TensorSlot | None] | None = None

    def __len__(self) -> int:
        return len(self._state)

    def __getitem__(self, index: int) -> str:  # type: ignore[override]
        kind, owner, _ = self._state[index]
        self._parameter_behind = self._parameter_behind or parameter_finder(self._inventory)
        slot = self._parameter_behind(owner)
        return say("optimizer_state", kind=kind, name=slot.name if slot else owner)


def state_group(state: list[StateTensor], inventory: Inventory, role: TensorRole = TensorRole.OPTIMIZER) -> ScanGroup:
    """Make a group to scan of an optimizer's state."""
    return ScanGroup(role, [each.tensor for each in state], inventory, names=_StateNames(state, inventory))


def parameter_finder(inventory: Inventory) -> Callable[[str], TensorSlot | None]:
    """An optimizer's keys begin with Paddle's own name for the parameter."""
    named = {slot.fetch().name: slot for slot in inventory.parameters if slot.fetch() is not None}

    def parameter_behind(key: str) -> TensorSlot | None:
        ends = [len(key), *(end for end in range(len(key) - 1, 0, -1) if key[end] == "_")]
        return next((named[key[:end]] for end in ends if key[:end] in named), None)

    return parameter_behind


def describe_weights(harms: Sequence[Harm], change: WeightWrite, step: int, model: WatchedModel) -> Diagnosis:
    """Describe non-finite weights or optimizer state for which no op is to blame."""
    harm = harms[0]
    is_update = change.kind is WriteKind.UPDATED
    fault = Fault(change.step if is_update else step, "optimizer" if is_update else "parameter", subject=harm.name)
    locate(fault, change.site, harm.slot and harm.slot.layer)
    show_harm(fault, harm)
    if len(harms) > 1:
        fault.notes.append(say("note.more_tensors", count=len(harms) - 1))
    if is_update:
        gradient = model.history.last_gradient(harm.slot and harm.slot.layer)
        fault.reason = say("unknown.update")
        fault.notes += _circumstances(change, gradient)
        set_cause(fault, _cause_in_update(harm, change, gradient))
    else:
        fault.verdict = "data"
        if change.kind in (WriteKind.BUILT, WriteKind.LOADED) or not model.trained_steps:
            id = "loaded_moments" if harm.role is TensorRole.OPTIMIZER else "non_finite_table"
            set_cause(fault, found(Kind.INITIAL, id, None, harm.name))
        elif change.kind is WriteKind.UNSEEN:
            fault.notes.append(say("note.unseen_write"))
    return Diagnosis(fault, harm.slot and harm.slot.layer, datum=harm.slot and harm.slot.fetch())


def _cause_in_update(harm: Harm, change: WeightWrite, gradient: float | None) -> Finding:
    """The gradients were finite, or the step would have been stopped before."""
    rate = change.learning_rate
    if change.optimizer is None:
        return Finding(Kind.UNKNOWN, subject=harm.name)
    if rate is not None and not math.isfinite(rate):
        id = "rate_not_finite"
    elif change.epsilon == 0:
        id = "epsilon_zero"
    elif change.epsilon is not None and (harm.role is TensorRole.OPTIMIZER or (gradient or 0) > _SQUARE_OVERFLOWS):
        id = "square_overflows" if (gradient or 0) > _SQUARE_OVERFLOWS else "update"
    else:
        largest = FLOAT_TYPES[tensors.name_of_dtype(harm.tensor.dtype)][1]
        id = "step_overflows" if abs(rate or 0) * (gradient or 0) > largest else "update"
    return found(Kind.OPTIMIZER, id, None, harm.name, optimizer=change.optimizer, rate=rate, gradient=gradient)


def explain_state(diagnosis: Diagnosis, provenance: Provenance, past: RunHistory, registry: Registry) -> None:
    """Adds what only the watch as a whole knows: growth before an update, and where a first value came from."""
    fault, cause = diagnosis.fault, diagnosis.fault.cause
    is_overflow = getattr(cause.why, "id", None) in ("why.square_overflows", "why.step_overflows", "why.update")
    if is_overflow and past.is_growing_steadily:
        set_cause(fault, found(Kind.DIVERGENCE, "diverging_update", None, cause.subject))
    if cause.kind != Kind.INITIAL or diagnosis.datum is None:
        return
    origin, slot = provenance.of(diagnosis.datum), registry.slot_of(diagnosis.datum)
    if origin is not None and origin.site is not None:
        id = "loaded_from" if origin.file else origin.way.value
        set_cause(
            fault,
            found(
                Kind.INITIAL,
                id,
                None,
                cause.subject,
                site=short_site(origin.site),
                file=origin.file and short_path(origin.file),
            ),
        )
        fault.cause.file, fault.cause.line = origin.site.file, origin.site.line
    elif slot is not None and provenance.raw_write_at is not None:
        if provenance.raw_write_at > past.first_call_at:  # a call may have used it while it was still finite
            set_cause(fault, Finding(Kind.UNKNOWN, subject=cause.subject))
    elif slot is not None:
        is_built = slot.is_buffer and not slot.is_state  # a buffer that no checkpoint holds cannot have been loaded
        set_cause(fault, found(Kind.INITIAL, "built_somewhere" if is_built else "built_or_loaded", None, cause.subject))


def _circumstances(change: WeightWrite, gradient: float | None) -> list[str]:
    rate = change.learning_rate
    if change.optimizer is None:
        notes = [say("note.by_hand")]
    else:
        notes = [] if rate is None else [say("note.optimizer", optimizer=change.optimizer, rate=rate)]
    if gradient is not None:
        notes.append(say("note.largest_gradient", peak=gradient))
    return notes
