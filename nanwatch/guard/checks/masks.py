"""Tells an infinity that the program means from an overflow, in an evaluation's output or in a buffer.

Such a step may be healthy, so its code must not run a second time to find out. The first evaluation call from each line
is traced as it runs, and later calls are judged by what is known of the model.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Hashable, Sequence

import numpy as np

from ...capture.inventory import LayerInfo
from ...capture.record import TensorRole
from ...capture.tape import tensor_of
from ...core.arrays import FLOAT_TYPES
from ...diagnose import intent
from ...diagnose.incident import Harm
from ...framework import layers, tensors
from ...framework.exported import loaded
from ...scan.choose import scan_now
from ..allowances import may_start_so
from .check import Check, CheckResult


def are_meant(result: CheckResult, harms: Sequence[Harm], signature: Hashable) -> bool:
    """Return whether the harms are, or may well be, infinities that the program wrote on purpose."""
    if any(harm.counts.nan for harm in harms):
        return False
    check = result.check
    allowances = check.models[0].allowances
    trace = check.record.trace
    unknown = list(harms)
    if trace is not None:
        allowances.learn_infinities(intent.meant_infinities(trace))
        answers = [intent.is_meant(harm, trace, check.record.tape, check.program.registry) for harm in harms]
        if False in answers:
            return False
        unknown = [harm for harm, answer in zip(harms, answers) if answer is None]
    if not all(_may_be_meant(result, harm) for harm in unknown):
        return False
    if unknown:
        allowances.suspect_mask(signature)
    else:
        allowances.confirm_mask(signature)
    return True


def by_sign(harms: Sequence[Harm]) -> list[Harm]:
    """Split each output that holds both infinities in two. One may be a mask, and the other an overflow."""
    split = []
    for harm in harms:
        if harm.role is TensorRole.OUTPUT and len(_signs_in(harm)) == 2 and not harm.counts.nan:
            values = tensors.to_host(harm.tensor).data
            split.append(dataclasses.replace(harm, mask=values == math.inf))
            split.append(dataclasses.replace(harm, mask=values == -math.inf))
        else:
            split.append(harm)
    return split


def signature_of(check: Check, harms: Sequence[Harm]) -> Hashable:
    """Make a key that is the same for each batch in which the same outputs are masked."""
    outputs = []
    for harm in harms:
        kinds = tuple(count > 0 for count in harm.counts)
        outputs.append((harm.name, kinds, _is_near_overflow(harm)))
    return check.site, tuple(outputs), frozenset(_flagged_in_last_call(check))


def begins_in_allowed_layer(check: Check) -> bool:
    """Return whether `allow` names the first layer whose output was non-finite."""
    flagged = _flagged_in_last_call(check)
    return bool(flagged) and check.models[0].allowances.names_layer(flagged[0])


def _flagged_in_last_call(check: Check) -> list[LayerInfo]:
    """List the layers whose outputs were non-finite, in the order of their calls."""
    calls = check.record.calls
    if not calls or calls[-1].readings is None:
        return []
    return [layer for layer, _ in calls[-1].readings.flagged()]


def _may_be_meant(result: CheckResult, harm: Harm) -> bool:
    check = result.check
    signs = _signs_in(harm)
    written: set[float] = set()
    for entry in [*check.own_entries(result.harms), *check.record.calls]:
        written |= entry.infinities
    if harm.role is TensorRole.STATE:
        return may_start_so(harm) and _is_a_reset_or_a_mask(harm, is_written=signs <= written)
    if _is_call_of_loaded_model(check) or _began_in_a_kernel(check) or _is_near_overflow(harm):
        return False
    known = written | check.models[0].allowances.meant_infinities
    if signs <= known:
        return True
    return signs <= known | _signs_of_given_masks(check)


def _is_near_overflow(harm: Harm) -> bool:
    """Return whether its finite values are so large that their squares overflow. One may then hide in a mask."""
    largest = FLOAT_TYPES[tensors.name_of_dtype(harm.tensor.dtype)][1]
    return harm.peak > math.sqrt(largest)


def _signs_in(harm: Harm) -> set[float]:
    signs = set()
    if harm.counts.posinf:
        signs.add(math.inf)
    if harm.counts.neginf:
        signs.add(-math.inf)
    return signs


def _is_a_reset_or_a_mask(harm: Harm, is_written: bool) -> bool:
    """Return whether a buffer looks like a constant. An overflow leaves many different values beside its infinities."""
    array = tensors.to_host(harm.tensor)
    levels = np.unique(array.data[~array.bad()])[:2].tolist()
    if is_written:
        return len(levels) <= 1
    return harm.counts.only_neginf and levels == [0]


def _is_call_of_loaded_model(check: Check) -> bool:
    """Return whether the call ran only an exported program. A replay of that runs none of the user's code."""
    calls = check.record.calls
    return bool(calls) and calls[-1].layer is not None and loaded.is_loaded(calls[-1].layer())


def _began_in_a_kernel(check: Check) -> bool:
    """Return whether the first layer to turn non-finite, and not for a known reason, is one such as Linear."""
    allowances = check.models[0].allowances
    for info in _flagged_in_last_call(check):
        layer = info.ref()
        if layer is not None and not allowances.is_usually_non_finite(info):
            if loaded.is_loaded(layer):
                return not loaded.may_write_infinity(layer)
            return layers.is_builtin(layer) and bool(layers.parameters_of(layer))
    return False


def _signs_of_given_masks(check: Check) -> set[float]:
    """Look among the call's arguments for one whose only non-finite value is -Inf, or one of +Inf and zeros."""
    signs: set[float] = set()
    if not check.record.calls:
        return signs
    arguments = [tensor_of(source) for source in check.record.calls[-1].sources]
    readings = scan_now([tensor for tensor in arguments if tensor is not None])
    for index, counts in readings.bad.items():
        if counts.only_neginf:
            signs.add(-math.inf)
        elif not (counts.nan or counts.neginf or readings.peaks[index]):
            signs.add(math.inf)
    return signs
