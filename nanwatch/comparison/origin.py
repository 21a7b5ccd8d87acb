"""Writes the bundle and the `repro.py` of the op at which a difference starts."""

from __future__ import annotations

import functools
import secrets
import time

from ..fault import Fault, Rerun, summarise
from ..options import Options
from ..report import repro
from ..report.notices import warn
from ..storage.bundle import Contents, write_bundle
from .data import ComparedOp
from .measurement import WorstResult
from .recording import Recording
from .rounding import magnitude

_MAX_INPUTS_SUMMARISED = 12


def write_origin(
    origin: ComparedOp, worst_result: WorstResult, recording: Recording, out_dir: str | None
) -> str | None:
    """Write the bundle of an op that is wrong, and return its folder. If it cannot be written, only warn."""
    call, target, actual = worst_result
    fault = _fault_for(origin, worst_result, recording.device)
    tolerance = origin.allowed
    size = magnitude(actual)
    if size:
        tolerance *= size
    script = functools.partial(repro.script, call, target, fault, tolerance)
    contents = Contents(call, target, None, {}, recording.environment, script)

    options = Options(out_dir=out_dir)
    name = f"compare-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
    try:
        write_bundle(options.folder(), name, fault, contents, options.bundle_limit)
    except OSError as error:
        warn(f"cannot write the origin's repro.py to {options.folder()} ({error.strerror or error}).")
    return fault.path


def _fault_for(origin: ComparedOp, worst_result: WorstResult, device: str) -> Fault:
    """Describe a wrong result as a Fault, which is what a bundle holds."""
    inputs = worst_result.call.inputs[:_MAX_INPUTS_SUMMARISED]
    return Fault(
        step=0,
        phase=origin.phase,
        layer=origin.layer,
        op=origin.op,
        file=origin.file,
        line=origin.line,
        source=origin.source,
        kind="Disagreement",
        inputs=[summarise(array) for array in inputs if array is not None],
        output=summarise(worst_result.actual),
        verdict="device",
        device=device,
        action="warn",
        time=time.time(),
        reruns=[Rerun(device, "differs")],
    )
