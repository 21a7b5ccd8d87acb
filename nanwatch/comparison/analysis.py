"""Runs a recording's ops on the reference, and tells the error that each makes from the error that it inherits."""

from __future__ import annotations

import dataclasses
import functools
import math
import secrets
import time
from pathlib import Path
from typing import Any, Iterator

import numpy as np

from ..core.arrays import Array
from ..core.calls import OpCall, Outcome, Target
from ..doctor.installation import environment
from ..fault import Fault, Rerun, summarise
from ..framework import tensors
from ..options import Options
from ..replay.rerun import CannotRerun, rerun, rerun_wide
from ..report import repro
from ..report.console import progress
from ..report.notices import warn
from ..storage.bundle import Contents, write_bundle
from . import rounding
from .data import ComparedOp, LayerError
from .op_error import ErrorMeter
from .recording import RecordedOp, Recording, load_recording
from .result import Comparison
from .rounding import distance, magnitude

# An amplifier makes the difference that it inherits this many times larger, and large enough to notice.
_GAIN, _NOTICEABLE = 50.0, 1e-3
_SWELL = 1000.0


def checked_reference(against: str) -> str:
    return against if against == "float64" else tensors.checked_device(against)


class _Reference:
    """The same step on the reference: each op runs on the reference's own earlier results."""

    def __init__(self, against: str) -> None:
        self._against = against
        self.values: dict[int, Array] = {}
        self.gradient_shifts: dict[int, np.ndarray] = {}  # the reference's gradient less the recorded one

    def call(self, op: RecordedOp, backward: bool) -> OpCall:
        """Where an op was not run, because it is random say, the recorded value serves both sides."""
        assert op.call is not None
        inputs = [self._or(self.values.get(number), array) for number, array in zip(op.node.inputs, op.call.inputs)]
        seeds = {}
        for index, seed in op.call.seeds.items() if backward else ():
            shift = self.gradient_shifts.get(op.node.outputs[index])
            if shift is not None and shift.shape == seed.data.shape:
                shifted = np.asarray(rounding.wide(seed) + shift)
                seed = Array(shifted, shifted.dtype.name).astype(
                    shifted.dtype.name if self._against == "float64" else seed.dtype
                )
            seeds[index] = seed
        return dataclasses.replace(op.call, inputs=inputs, seeds=seeds)

    @staticmethod
    def _or(own: Array | None, recorded: Array | None) -> Array | None:
        return own if rounding.comparable(own, recorded) else recorded

    def run(self, call: OpCall) -> Outcome:
        return rerun_wide(call) if self._against == "float64" else rerun(call, self._against)

    def keep(self, op: RecordedOp, outcome: Outcome, backward: bool) -> None:
        if not backward:
            self.values.update(
                {number: new for number, new, old in zip(op.node.outputs, outcome.outputs, op.outputs) if new and old}
            )
            return
        for number, theirs, ours in zip(op.node.inputs, outcome.gradients, op.gradients):
            if theirs and ours and rounding.comparable(theirs, ours):
                with np.errstate(all="ignore"):
                    shift = np.nan_to_num(rounding.wide(theirs) - rounding.wide(ours), nan=0, posinf=0, neginf=0)
                self.gradient_shifts[number] = self.gradient_shifts.get(number, 0) + shift


class _Analysis:
    def __init__(self, recording: Recording, against: str) -> None:
        self.recording, self.against = recording, against
        self.reference = _Reference(against)
        self.evidence: dict[int, tuple[RecordedOp, Target]] = {}

    def row(self, op: RecordedOp, backward: bool) -> ComparedOp:
        node = op.node
        row = ComparedOp(
            node.name, node.layer, node.file, node.line, "backward" if backward else "forward", node.source
        )
        row.skipped = node.skipped
        if op.call is not None:
            try:
                self._measure(row, op, op.call if backward else dataclasses.replace(op.call, seeds={}), backward)
            except CannotRerun as error:
                row.skipped = f"it could not be run here ({error})"
        return row

    def _measure(self, row: ComparedOp, op: RecordedOp, call: OpCall, backward: bool) -> None:
        drifted = self.reference.call(op, backward)
        outcome = self.reference.run(drifted)
        self.reference.keep(op, outcome, backward)
        pairs = [*zip(drifted.inputs, call.inputs), *zip(drifted.seeds.values(), call.seeds.values())]
        row.inherited = max((distance(theirs, ours) for theirs, ours in pairs if theirs is not ours), default=0.0)
        judge = ErrorMeter(call, self.recording.device, self.against)
        for index, found in enumerate(op.gradients if backward else op.outputs):
            target = Target(backward, index)
            theirs = target.of(outcome)
            if found is None or not rounding.comparable(found, theirs):
                continue
            made = judge.made(target, found)
            if row.cause is None and (made.cause or made.error >= row.made):
                row.made, row.allowed, row.cause = made
                self.evidence[id(row)] = (op, target)
            absolute = distance(found, theirs)
            if absolute > row.absolute:
                row.absolute, row.relative = absolute, absolute / (magnitude(theirs) or 1)
            # A sum of n terms grows by the root of n, and amplifies nothing.
            spread = math.sqrt(rounding.terms(call, found, index if backward else None))
            entered = max(map(magnitude, call.seeds.values()), default=0.0)
            row.swell = max(row.swell, magnitude(found) / spread / entered if entered else 0.0)
            if 0 < row.inherited < math.inf and absolute > _NOTICEABLE * min(1, magnitude(theirs)):
                passed_on = absolute - distance(found, target.of(judge.exact)) - made.allowed * magnitude(theirs)
                row.gain = max(row.gain, passed_on / spread / row.inherited if math.isfinite(passed_on) else 0.0)


def analyse(recording: Recording, against: str, out_dir: str | None = None) -> Comparison:
    analysis = _Analysis(recording, against)
    work = [(op, False) for op in recording.ops] + [(op, True) for op in reversed(recording.ops) if any(op.gradients)]
    rows = [analysis.row(op, backward) for op, backward in progress(work, "Comparing")]
    result = Comparison(
        recording.device, against, rows, [row for row in rows if row.cause], _amplifiers(rows), _layers(rows)
    )
    here = environment("cpu" if against == "float64" else against)
    names = sorted(
        name for name in {*here, *recording.environment} if here.get(name) != recording.environment.get(name)
    )
    result.environment = {name: [recording.environment.get(name), here.get(name)] for name in names}
    if result.origin:
        result.path = _write_origin(result, result.origin, analysis, out_dir)
    return result


def _amplifiers(rows: list[ComparedOp]) -> list[ComparedOp]:
    """Forward ones first: a large gain in backward mostly echoes a difference that forward has already made."""
    strong = sorted((row for row in rows if row.gain >= _GAIN), key=lambda row: (row.phase != "forward", -row.gain))
    if not strong:
        # With forward the same on both sides, huge gradients still make plain rounding look like whole units.
        last = max((index for index, row in enumerate(rows) if row.absolute > _NOTICEABLE), default=-1)
        strong = sorted((row for row in rows[: last + 1] if row.swell >= _SWELL), key=lambda row: -row.swell)
    places: dict[tuple, ComparedOp] = {}
    for row in strong:
        places.setdefault((row.op, row.layer, row.file, row.line), row)
    return list(places.values())


def _layers(rows: list[ComparedOp]) -> list[LayerError]:
    layers: dict[str | None, LayerError] = {}
    for row in rows:
        layer = layers.setdefault(row.layer, LayerError(row.layer))
        if row.phase == "forward":
            layer.absolute, layer.relative = max(layer.absolute, row.absolute), max(layer.relative, row.relative)
        else:
            layer.gradient_absolute = max(layer.gradient_absolute, row.absolute)
            layer.gradient_relative = max(layer.gradient_relative, row.relative)
    return list(layers.values())


def _write_origin(result: Comparison, origin: ComparedOp, analysis: _Analysis, out_dir: str | None) -> str | None:
    op, target = analysis.evidence[id(origin)]
    assert op.call is not None
    call = op.call if target.backward else dataclasses.replace(op.call, seeds={})
    found = (op.gradients if target.backward else op.outputs)[target.index]
    assert found is not None
    fault = Fault(
        0, origin.phase, origin.layer, origin.op, origin.file, origin.line, source=origin.source, kind="Disagreement"
    )
    fault.inputs, fault.output = [summarise(array) for array in call.inputs[:12] if array], summarise(found)
    fault.verdict, fault.device, fault.action, fault.time = "device", result.device, "warn", time.time()
    fault.reruns = [Rerun(result.device, "differs")]
    script = functools.partial(repro.script, call, target, fault, origin.allowed * (magnitude(found) or 1))
    contents = Contents(call, target, {}, analysis.recording.environment, script)
    options = Options(out_dir=out_dir)
    name = f"compare-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
    try:
        write_bundle(options.folder(), name, fault, contents, options.bundle_limit)
    except OSError as error:
        warn(f"cannot write the origin's repro.py to {options.folder()} ({error.strerror or error}).")
    return fault.path


def compare_file(path: str, against: str, out_dir: str | None) -> Iterator[Any]:
    """What `nanwatch compare` runs in its worker."""
    yield analyse(load_recording(Path(path)), checked_reference(against), out_dir)
