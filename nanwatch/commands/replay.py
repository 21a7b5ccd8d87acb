"""`nanwatch replay`: a bundle's verdict on this machine. It runs one Paddle op, and never the bundle's repro.py."""

from __future__ import annotations

import argparse
import dataclasses
from pathlib import Path
from typing import Any, Iterator

from ..core.plain import from_plain
from ..errors import NoSuchDevice, UnreadableFile
from ..fault import Fault
from ..messages import say, table
from ..report.console import Screen
from ..storage.bundle import plain_report, read_bundle
from . import output, worker


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=Path, help="a fault's folder")
    parser.add_argument("--device", help="default: the bundle's device if this machine has it, else Paddle's default")
    output.add_json(parser)


def main(args: argparse.Namespace) -> int:
    folder = args.bundle.parent if args.bundle.name in ("report.json", "bundle.json", "repro.py") else args.bundle
    with output.reading(folder):
        bundle = read_bundle(folder)
        fault = bundle.fault
        if bundle.call is not None:
            answer = worker.ask("commands.replay:judge_here", str(folder), args.device)
            if not answer.messages:
                raise UnreadableFile(
                    f"Paddle {answer.death} while running its op: the bundle may not suit this version"
                )
            fault = from_plain(Fault, table.with_sentences(answer.messages[0]))
        elif fault.verdict != "data":
            fault = dataclasses.replace(
                fault, verdict="unknown", reruns=[], reason=say("unknown.no_call", reason=bundle.manifest.no_call)
            )
    if args.json:
        output.print_json(
            {"format": "nanwatch-replay", "version": 1, **fault.to_dict(), "recorded_verdict": bundle.fault.verdict}
        )
    else:
        Screen().fault(fault)
    return {"transient": output.NOTHING_WRONG, "unknown": output.UNUSABLE}.get(fault.verdict, output.FOUND)


def judge_here(folder: str, device: str | None) -> Iterator[Any]:
    """Runs in the worker."""
    import paddle

    from ..diagnose.verdict import judge
    from ..doctor.installation import instant_findings
    from ..framework.tensors import checked_device

    recorded, manifest, call, target = read_bundle(Path(folder))
    assert call is not None
    try:
        device = checked_device(device or recorded.device)
    except NoSuchDevice:
        if device:
            raise
        device = paddle.get_device()
    verdict, reruns, reason = judge(call, target, device)
    version = manifest.environment.get("paddle")
    notes = [say("note.recorded", verdict=recorded.verdict, device=recorded.device, version=version)]
    if manifest.synthetic:
        notes.append(say("note.synthetic"))
    if recorded.verdict == "device" and verdict == "transient":
        notes.append(say("note.right_here", device=recorded.device))
    fault = dataclasses.replace(recorded, verdict=verdict, reruns=reruns, reason=reason, notes=notes, device=device)
    fault.findings = instant_findings(device) if verdict == "device" else []
    fault.state, fault.last_checkpoint = "", None
    yield plain_report(fault)
