"""Replays the failing step with each change that its cause suggests. Only a change that worked is recommended."""

from __future__ import annotations

import time
from typing import Callable, NamedTuple, Sequence

import numpy as np

from ..capture.record import TensorRole, Trigger
from ..capture.tape import Entry, Source
from ..core import traits
from ..core.arrays import HALF_TYPES
from ..fault import Fault, Trial
from ..framework import tensors
from ..framework.observers import ReplayRefused
from ..messages import say
from ..replay.changes import Change, FiniteMasks, Nudge, StableForm, WiderType, WithoutSamples
from ..replay.graph import Op
from ..replay.playback import Playback, Unreplayable, replayed
from ..replay.values import Keep
from ..scan.choose import scan_now
from .cause.explanation import CauseKind, Explanation, described
from .cause.failing_input import FailingInput, FailureMode
from .incident import Incident

_NEAR = 1e-4  # to the edge of a domain
_NEED_NO_TRIAL = (CauseKind.WEIGHTS, CauseKind.KERNEL)  # their advice stands whatever the trials show


class Plan(NamedTuple):
    """One trial. `ways` are tried in turn until one can run; `words` gives its name and its advice afterwards."""

    ways: Sequence[Change]
    words: Callable[[Change], tuple[str, str | None]]


def plans_for(
    finding: Explanation, culprit: Op | None, failing: FailingInput | None, without: Plan | None, ops: Sequence[Op]
) -> list[Plan]:
    """The best remedy first. A formula that leaves its op's domain gets none: each would hide the mistake."""
    plans: list[Plan | None] = []
    if finding.kind is CauseKind.BATCH:
        plans.append(without)
    if culprit is not None and failing is not None:
        region = [*filter(None, [finding.op]), *finding.path, culprit]
        if finding.kind in (CauseKind.ROUNDING, CauseKind.BATCH, CauseKind.KERNEL):
            plans.append(_stable_form(region))
        is_half_overflow = failing.mode is FailureMode.HUGE and culprit.outputs[0].dtype == "float16"
        if finding.kind in (CauseKind.ROUNDING, CauseKind.KERNEL) or (
            is_half_overflow and finding.kind is not CauseKind.DIVERGENCE
        ):
            plans.append(_wider_type(region, failing))
        if finding.kind in (
            CauseKind.ROUNDING,
            CauseKind.BATCH,
            CauseKind.FORMULA,
            CauseKind.WEIGHTS,
            CauseKind.TOO_FEW,
        ):
            plans.append(_off_the_edge(culprit, failing, finding))
        if (
            finding.kind in (CauseKind.KERNEL, CauseKind.BATCH, CauseKind.FORMULA)
            and np.isneginf(failing.elements).any()
        ):
            plans.append(_finite_masks(culprit, failing, ops))
    if finding.kind is CauseKind.ROUNDING and without is not None:
        plans.append(without._replace(words=lambda change: (without.words(change)[0], None)))
    return list(filter(None, plans))


def without_samples(positions: list[int], size: int, batch: set[int], ops: Sequence[Op]) -> Plan | None:
    if not positions or len(positions) >= size:
        return None
    ways = [WithoutSamples(positions, size, batch, keeps_size, ops) for keeps_size in (False, True)]

    def words(change: Change) -> tuple[str, str]:
        id = "trial.without" if change is ways[0] else "trial.replaced"
        return say(id if len(positions) > 1 else f"{id}_one", count=len(positions)), say("advice.samples")

    return Plan(ways, words)


def _stable_form(region: list[Op]) -> Plan | None:
    sources = [op for op in region if op.name in ("sigmoid", "softmax", "exp")]
    change = StableForm({op.place for op in sources})

    def words(_: Change) -> tuple[str, str]:
        forms = list(dict.fromkeys(change.forms))
        form = "log_sigmoid_of_minus" if "log_sigmoid_of_minus" in forms else forms[0]
        return say(f"trial.{form}"), say(f"advice.{form}")

    return Plan([change], words) if sources else None


def _wider_type(region: list[Op], failing: FailingInput) -> Plan | None:
    culprit = region[-1]
    narrowest = min((value.dtype for op in region for value in op.outputs[:1]), key=lambda name: name not in HALF_TYPES)
    if narrowest == "float64":
        return None
    change = WiderType({op.place for op in region}, narrowest)
    first, last = region[0].api or region[0].name, culprit.api or culprit.name
    if culprit.execution_state.amp and culprit.name != "cast":
        names = dict.fromkeys(name for op in region for name in traits.AMP_NAMES.get(op.name, [op.name]))
        advice = say("advice.black_list", op=last, names=", ".join(f'"{name}"' for name in names))
    elif culprit.name == "cast":
        advice = say("advice.no_cast", op=described(culprit), dtype=narrowest)
    else:
        advice = say(
            "advice.wider_op" if len(set(region)) == 1 else "advice.wider", op=described(region[0]), dtype=change.dtype
        )
    id = "trial.wider_op" if first == last else "trial.wider"
    return Plan([change], lambda _: (say(id, first=first, last=last, dtype=change.dtype), advice))


def _finite_masks(culprit: Op, failing: FailingInput, ops: Sequence[Op]) -> Plan:
    number = -1e4 if failing.value.dtype in HALF_TYPES else -1e9
    change = FiniteMasks({op.place for op in ops if op.site == culprit.site}, number)
    return Plan(
        [change], lambda _: (say("trial.finite_masks", number=number), say("advice.finite_masks", number=number))
    )


def _off_the_edge(culprit: Op, failing: FailingInput, finding: Explanation) -> Plan | None:
    """Only for an op that the user calls: nobody can put an epsilon inside one of Paddle's functions."""
    edges = np.round(failing.elements)
    is_near = failing.mode is FailureMode.EDGE or finding.kind is CauseKind.ROUNDING
    if not is_near or failing.value not in culprit.inputs or not culprit.is_called_directly:
        return None
    if not np.isfinite(edges).all() or (
        finding.kind is not CauseKind.ROUNDING and np.abs(failing.elements - edges).max() > _NEAR
    ):
        return None
    epsilon = 1e-3 if failing.value.dtype in HALF_TYPES else 1e-6
    fields = {"op": culprit.api or culprit.name, "epsilon": epsilon, "bound": f"{1 - epsilon:.7g}"}
    if not edges.any() and failing.elements.min() >= 0:
        id, move = "epsilon", lambda tensor: tensor + epsilon
    elif not edges.any():
        id, move = "floor", lambda tensor: tensor.clip(min=epsilon)
    elif (np.abs(edges) == 1).all() and failing.value.peak < 1 + _NEAR * 100:
        id, move = "inside_one", lambda tensor: tensor.clip(epsilon - 1, 1 - epsilon)
    else:
        return None
    if culprit.name == "divide" and id == "epsilon":
        id = "epsilon_divisor"
    change = Nudge(culprit.place, culprit.inputs.index(failing.value), move)
    return Plan([change], lambda _: (say(f"trial.{id}", **fields), say(f"advice.{id}", **fields)))


def run_trials(plans: Sequence[Plan], incident: Incident, fault: Fault) -> None:
    """Each trial is begun only if it will end within the time limit."""
    if incident.partners is not None or incident.record.trigger not in (Trigger.BACKWARD, Trigger.EVALUATION):
        return
    advice = []
    for plan in plans:
        for change in plan.ways:
            if time.monotonic() + incident.replay_seconds > incident.deadline:
                break
            is_finite = _try(change, incident)
            if is_finite is not None:
                name, remedy = plan.words(change)
                fault.trials.append(Trial(name, is_finite))
                advice += [remedy] if is_finite and remedy else []
                break
    if len(advice) > 1 and fault.cause.kind == CauseKind.BATCH:
        fault.advice = say("advice.either", first=advice[0], second=advice[1])
    elif advice and fault.cause.kind == CauseKind.KERNEL:
        fault.advice = say("advice.meanwhile", advice=advice[0])
    elif advice:
        fault.advice = advice[0]
    elif fault.trials and not any(trial.finite for trial in fault.trials) and fault.cause.kind not in _NEED_NO_TRIAL:
        fault.advice = say("advice.nothing_worked")


def _try(change: Change, incident: Incident) -> bool | None:
    """None if the step could not run with the change, or the change met nothing to change."""
    try:
        with replayed(
            incident.replayed, incident.registry, Keep.NEEDED, incident.handed_over, change=change
        ) as playback:
            if set(playback.failures) - incident.disbelieved or not change.was_made:
                return None
            return _is_finite(playback, incident)
    except (Unreplayable, ReplayRefused, RuntimeError, ValueError, MemoryError):
        return None


def _is_finite(playback: Playback, incident: Incident) -> bool:
    """A scaled loss may overflow by design, so backward begins at the loss before scaling."""
    record = incident.record
    roots = _unscaled(incident.replayed) or record.roots
    results = [playback.resolve(root) for root in roots]
    if record.trigger is Trigger.EVALUATION:
        may_mask = not any(harm.counts.only_neginf for harm in incident.harms)
        return all(counts.only_neginf and may_mask for counts in scan_now(results).bad.values())
    results += [harm.slot.fetch() for harm in incident.harms if harm.role is TensorRole.STATE and harm.slot]
    if scan_now(results).bad:
        return False
    playback.backward(roots, record.seeds if roots is record.roots else ())
    gradients = tensors.gradients_of([each for each in playback.tracer.stand_ins.values() if each.persistable])
    return not scan_now([each for each in gradients if each is not None]).bad


def _unscaled(entries: Sequence[Entry]) -> list[Source]:
    return [entry.scaling.source for entry in entries if entry.scaling]
