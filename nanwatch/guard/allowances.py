"""Says which non-finite values one model may hold, and why."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from fnmatch import fnmatchcase
from math import prod
from typing import Hashable, Iterable, Sequence

from ..capture.inventory import LayerInfo
from ..capture.record import ScanGroup, TensorRole
from ..capture.tape import Entry
from ..core.arrays import Counts, is_accepted_start
from ..core.sites import Site
from ..diagnose.incident import Harm
from ..framework.tensors import has_memory
from ..replay.graph import kinds_in
from ..scan.readings import Readings

_TRACES_FOR_A_SIGHTING = 4
_MAX_SIGHTINGS = 4


class Allowances:
    """The non-finite values that are no fault in one model.

    A value is allowed if the user says so, if it was there from the start, if it has been seen to do no harm, or if it
    has been reported and the policy let it pass.
    """

    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = patterns
        self._from_the_start: dict[str, Counts] = {}  # by the name of a weight or buffer

        # What healthy steps have shown.
        self._harmless_outputs: dict[str, int] = {}  # the kinds of value, by the output's key
        self._usual_layers: set[LayerInfo] = set()  # their outputs were non-finite: masks, or missing data
        self._sightings: Counter[LayerInfo] = Counter()  # of NaN in such an output
        self._traces_due = 0  # steps to trace, to see where a harmless NaN goes

        # What evaluation calls have shown. `masks.signature_of` makes the signatures.
        self._masks: set[Hashable] = set()
        self._suspected_masks: Counter[Hashable] = Counter()
        self._meant_infinities: set[float] = set()  # the signs that a traced call wrote on purpose
        self._traced_calls: set[Hashable] = set()
        self._may_mask_nan: bool | None = None  # None until a call has been traced

        # What has been reported.
        self._passed: dict[str, Harm] = {}  # let pass under "warn"
        self._stopped_for: set[str] = set()  # the names of the tensors that were non-finite at a stop
        self._expects_bad_update = False

    @property
    def is_empty(self) -> bool:
        """Whether a scan that finds nothing would change nothing here."""
        return not (self._from_the_start or self._passed or self._expects_bad_update)

    # What the user's `allow` names.

    def names_layer(self, layer: LayerInfo | None) -> bool:
        """Return whether `allow` names the layer, or one that holds it."""
        if layer is None or not layer.name:
            return False
        parts = layer.name.split(".")
        return self._names_any(".".join(parts[: end + 1]) for end in range(len(parts)))

    def names_buffer(self, harm: Harm) -> bool:
        """Return whether the harmed tensor is a buffer or a statistic that `allow` names."""
        slot = harm.slot
        if slot is None or harm.role is TensorRole.OPTIMIZER:
            return False
        if not (slot.is_buffer or slot.is_state):
            return False
        return self._names_any([slot.name]) or self.names_layer(slot.layer)

    def _names_any(self, names: Iterable[str]) -> bool:
        return any(fnmatchcase(name, pattern) for name, pattern in itertools.product(names, self._patterns))

    # Outputs and state.

    def covers_output(self, path: str, counts: Counts) -> bool:
        """Return whether an output may hold these values. Its `path` is as in "['metrics']['iou']"."""
        parts = _parts_of(path)
        if self._names_any([".".join(parts), *parts]):
            return True
        harmless_kinds = self._harmless_outputs.get(_key_of(path), 0)
        return not kinds_in(counts) & ~harmless_kinds

    def covers_state(self, harm: Harm, is_start: bool) -> bool:
        """Return whether a weight or buffer may hold these values, and remember them if so.

        `is_start` says that the program has built, loaded or set the tensor so, and that no step or update has.
        """
        if harm.name in self._passed or self.names_buffer(harm):
            return True
        usual = self._from_the_start.get(harm.name, Counts())
        is_as_usual = all(count <= limit for count, limit in zip(harm.counts, usual))
        if is_as_usual or (is_start and may_start_so(harm)):
            self.accept(harm)
            return True
        return False

    def covers_saved(self, harm: Harm) -> bool:
        """Return whether a checkpoint may hold these values."""
        if self.names_buffer(harm):
            return True
        return harm.name not in self._passed and may_start_so(harm)

    def began_bad(self, name: str) -> bool:
        return name in self._from_the_start

    def accept(self, harm: Harm) -> None:
        """Take the non-finite values of a weight or buffer as meant."""
        self._from_the_start[harm.name] = harm.counts

    def forget_finite(self, group: ScanGroup, readings: Readings) -> None:
        """Forget what was allowed in the tensors that are finite again."""
        # The names of moments are slow to work out, and no moment is allowed to start bad.
        may_have_started_bad = bool(self._from_the_start) and group.role is not TensorRole.OPTIMIZER
        if not (may_have_started_bad or self._passed or self._stopped_for):
            return
        for index, tensor in enumerate(group.tensors):
            # Sharding empties a tensor, and its scan then says nothing.
            if index in readings.bad or not has_memory(tensor):
                continue
            name = group.name_at(index)
            self._from_the_start.pop(name, None)
            self._passed.pop(name, None)
            self._stopped_for.discard(name)

    # Harm that has been reported.

    @property
    def has_passed_harm(self) -> bool:
        """Whether the state holds harm that the policy let pass."""
        return bool(self._passed)

    @property
    def is_ruined(self) -> bool:
        """Whether trained weights hold such harm. Every later step is then non-finite, and teaches nothing new."""
        return any(_is_trained(harm) for harm in self._passed.values())

    @property
    def expects_bad_update(self) -> bool:
        """Whether bad gradients have been let pass since the last clean backward."""
        return self._expects_bad_update

    def let_pass(self, harm: Harm) -> None:
        """Note harm that the run goes on with, so that it and what follows from it are not reported again."""
        if harm.role is TensorRole.GRADIENT:
            self.expect_bad_update()
        elif harm.role not in (TensorRole.LOSS, TensorRole.OUTPUT):
            self._passed[harm.name] = harm

    def expect_bad_update(self) -> None:
        self._expects_bad_update = True

    def note_clean_backward(self) -> None:
        """Note that the run has gone on in health, so that any harm from here on is news."""
        self._expects_bad_update = False
        self._stopped_for.clear()

    def note_stop(self, names: Iterable[str]) -> None:
        """Note the tensors that were non-finite at a stop, until they are finite again or training goes on."""
        self._stopped_for.update(names)

    def has_stopped_for(self, name: str) -> bool:
        return name in self._stopped_for

    # Masks in evaluation.

    def wants_trace(self, layer: LayerInfo, site: Site | None) -> bool:
        """Return whether to trace this evaluation call as it runs. That is so once for each layer and line."""
        if (layer, site) in self._traced_calls:
            return False
        self._traced_calls.add((layer, site))
        return True

    @property
    def meant_infinities(self) -> set[float]:
        return self._meant_infinities

    def learn_infinities(self, signs: set[float]) -> None:
        self._meant_infinities |= signs

    def learn_masking(self, may_mask_nan: bool) -> None:
        self._may_mask_nan = self._may_mask_nan or may_mask_nan

    def is_lost_by_accident(self, layer: LayerInfo) -> bool:
        """Return whether a NaN in this layer's output is news, in a model whose traced calls never looked for NaN."""
        return self._may_mask_nan is False and not self.names_layer(layer) and layer not in self._usual_layers

    def stop_following(self, layer: LayerInfo) -> None:
        """Ask for no trace on account of a NaN in this layer's output."""
        self._sightings[layer] = _MAX_SIGHTINGS

    def is_mask(self, signature: Hashable) -> bool:
        return signature in self._masks

    def confirm_mask(self, signature: Hashable) -> None:
        self._masks.add(signature)

    def suspect_mask(self, signature: Hashable) -> None:
        """Have the next call traced, to make sure. After a few such tries it is taken for a mask."""
        self._suspected_masks[signature] += 1
        if self._suspected_masks[signature] > _MAX_SIGHTINGS:
            self.confirm_mask(signature)
        else:
            self._traced_calls.clear()

    # Layer outputs in healthy steps.

    def is_usually_non_finite(self, layer: LayerInfo) -> bool:
        return layer in self._usual_layers

    @property
    def needs_traces(self) -> bool:
        """Whether the next steps should be traced, to see where a harmless NaN goes."""
        return self._traces_due > 0

    def count_trace(self) -> None:
        self._traces_due = max(0, self._traces_due - 1)

    def learn_from_healthy(self, call: Entry, was_trained_on: bool, was_traced: bool) -> None:
        """Note that the non-finite layer outputs of a call did no harm."""
        assert call.readings is not None
        paths = dict(enumerate(call.output_paths, call.first_output))
        for index, counts in call.readings.readings.bad.items():
            layer = call.readings.layers[index]
            self._usual_layers.add(layer)
            if was_trained_on and index in paths:
                key = _key_of(paths[index])
                self._harmless_outputs[key] = self._harmless_outputs.get(key, 0) | kinds_in(counts)
            if counts.nan:
                self._note_harmless_nan(layer, was_traced)

    def _note_harmless_nan(self, layer: LayerInfo, was_traced: bool) -> None:
        """Ask for traces, which show whether the NaN was masked on purpose or swallowed by accident."""
        if was_traced:
            self._sightings[layer] = _MAX_SIGHTINGS
            self._traces_due = 0
        elif self._sightings[layer] < _MAX_SIGHTINGS and not self.names_layer(layer):
            self._sightings[layer] += 1
            self._traces_due = _TRACES_FOR_A_SIGHTING


def may_start_so(harm: Harm) -> bool:
    """Return whether a program may mean a tensor to hold these values. No moment or running statistic holds a mask."""
    if harm.role is TensorRole.OPTIMIZER:
        return False
    if harm.slot is not None and harm.slot.is_running_statistic:
        return False
    is_buffer = harm.slot is not None and harm.slot.is_buffer
    return is_accepted_start(harm.counts, prod(harm.tensor.shape), is_buffer)


def _is_trained(harm: Harm) -> bool:
    return harm.slot is not None and not harm.slot.is_buffer and not harm.tensor.stop_gradient


def _parts_of(path: str) -> list[str]:
    return re.findall(r"""[^][.'"]+""", path)


def _key_of(path: str) -> str:
    """Return the last name in an output's path. A model may put the same output elsewhere when it evaluates."""
    parts = _parts_of(path)
    if parts and not parts[-1].isdigit():
        return parts[-1]
    return path
