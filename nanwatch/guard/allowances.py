"""Which non-finite values one model may hold, and why."""

from __future__ import annotations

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

_TRACES_FOR_A_SIGHTING, _MAX_SIGHTINGS = 4, 4


class Allowances:
    """A value is allowed if the user says so, if it was there from the start, or if it has been seen to do no harm."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = patterns
        self._from_the_start: dict[str, Counts] = {}  # by the name of a weight or buffer
        self._harmless_outputs: dict[str, int] = {}  # the kinds of value, by the output's key
        self._sightings: Counter[LayerInfo] = Counter()  # of NaN in a healthy step
        self.masks: set[Hashable] = set()  # the signatures of the evaluations whose infinities are meant
        self.meant_infinities: set[float] = set()  # the signs that a traced call wrote on purpose
        self._suspected_masks: Counter[Hashable] = Counter()
        self._traced_calls: set[Hashable] = set()
        self.usual_layers: set[LayerInfo] = set()  # non-finite in a healthy step: masks, missing data
        self.reported: dict[str, Harm] = {}  # let through under "warn"
        self.stopped_for: set[str] = set()  # the names of the tensors that were non-finite at a stop, until mended
        self.expects_bad_update = False  # because bad gradients were let through; until the next clean backward
        self.traces_due = 0  # steps to trace, to see where a harmless NaN goes

    @property
    def is_empty(self) -> bool:
        """Whether a scan that finds nothing would change nothing here."""
        return not (self._from_the_start or self.reported or self.expects_bad_update)

    @property
    def is_ruined(self) -> bool:
        """Every later step is non-finite, and there is nothing more to learn from them."""
        return any(_is_trained(harm) for harm in self.reported.values())

    def names_layer(self, layer: LayerInfo | None) -> bool:
        """Whether `allow` names the layer, or one that holds it."""
        parts = layer.name.split(".") if layer is not None and layer.name else []
        return self._names_any(".".join(parts[: end + 1]) for end in range(len(parts)))

    def names_buffer(self, harm: Harm) -> bool:
        slot = harm.slot
        if slot is None or harm.role is TensorRole.OPTIMIZER or not (slot.is_buffer or slot.is_state):
            return False
        return self._names_any([slot.name]) or self.names_layer(slot.layer)

    def _names_any(self, names: Iterable[str]) -> bool:
        return any(fnmatchcase(name, pattern) for name in names for pattern in self._patterns)

    def covers_output(self, path: str, counts: Counts) -> bool:
        """`path` is as in "['metrics']['iou']"."""
        parts = _parts_of(path)
        if self._names_any([".".join(parts), *parts]):
            return True
        return not kinds_in(counts) & ~self._harmless_outputs.get(_key_of(path), 0)

    def covers_state(self, harm: Harm, is_start: bool) -> bool:
        """`is_start`: the program has built, loaded or set the tensor so, and no step or update has made it so."""
        if harm.name in self.reported or self.names_buffer(harm):
            return True
        usual = self._from_the_start.get(harm.name, Counts())
        if all(count <= limit for count, limit in zip(harm.counts, usual)) or (is_start and may_start_so(harm)):
            self.accept(harm)
            return True
        return False

    def covers_saved(self, harm: Harm) -> bool:
        return self.names_buffer(harm) or (harm.name not in self.reported and may_start_so(harm))

    def wants_trace(self, layer: LayerInfo, site: Site | None) -> bool:
        """Whether to trace this evaluation call as it runs. That is so once for each layer and line."""
        if (layer, site) in self._traced_calls:
            return False
        self._traced_calls.add((layer, site))
        return True

    def learn_infinities(self, signs: set[float]) -> None:
        self.meant_infinities |= signs

    def confirm_mask(self, signature: Hashable) -> None:
        self.masks.add(signature)

    def suspect_mask(self, signature: Hashable) -> None:
        """Have the next call traced, to make sure. After a few such tries it is taken for a mask."""
        self._suspected_masks[signature] += 1
        if self._suspected_masks[signature] > _MAX_SIGHTINGS:
            self.confirm_mask(signature)
        else:
            self._traced_calls.clear()

    def began_bad(self, name: str) -> bool:
        return name in self._from_the_start

    def accept(self, harm: Harm) -> None:
        self._from_the_start[harm.name] = harm.counts

    def forget_mended(self, group: ScanGroup, readings: Readings) -> None:
        """Forget the tensors that are finite again. The names of moments are slow to work out, and none starts bad."""
        may_have_started_bad = bool(self._from_the_start) and group.role is not TensorRole.OPTIMIZER
        if may_have_started_bad or self.reported or self.stopped_for:
            for index in set(range(len(group.tensors))) - set(readings.bad):
                if not has_memory(group.tensors[index]):  # sharding has emptied it, so the scan says nothing of it
                    continue
                self._from_the_start.pop(group.name_at(index), None)
                self.reported.pop(group.name_at(index), None)
                self.stopped_for.discard(group.name_at(index))

    def learn_from_healthy(self, entry: Entry, was_trained_on: bool, was_traced: bool) -> None:
        """What a call gave out did no harm. Whether a NaN was masked or swallowed, the next calls will show."""
        assert entry.readings is not None
        paths = dict(enumerate(entry.output_paths, entry.first_output))
        for index, counts in entry.readings.readings.bad.items():
            layer = entry.readings.layers[index]
            self.usual_layers.add(layer)
            if was_trained_on and index in paths:
                key = _key_of(paths[index])
                self._harmless_outputs[key] = self._harmless_outputs.get(key, 0) | kinds_in(counts)
            if counts.nan and was_traced:
                self._sightings[layer], self.traces_due = _MAX_SIGHTINGS, 0
            elif counts.nan and self._sightings[layer] < _MAX_SIGHTINGS and not self.names_layer(layer):
                self._sightings[layer] += 1
                self.traces_due = _TRACES_FOR_A_SIGHTING


def _is_trained(harm: Harm) -> bool:
    return harm.slot is not None and not harm.slot.is_buffer and not harm.tensor.stop_gradient


def may_start_so(harm: Harm) -> bool:
    """Whether a program may mean a tensor to hold these values. No moment or running statistic holds a mask."""
    if harm.role is TensorRole.OPTIMIZER or (harm.slot is not None and harm.slot.is_running_statistic):
        return False
    is_buffer = harm.slot is not None and harm.slot.is_buffer
    return is_accepted_start(harm.counts, prod(harm.tensor.shape), is_buffer)


def _parts_of(path: str) -> list[str]:
    return re.findall(r"""[^][.'"]+""", path)


def _key_of(path: str) -> str:
    """A model may return the same named output elsewhere in its result when it evaluates."""
    parts = _parts_of(path)
    return parts[-1] if parts and not parts[-1].isdigit() else path
