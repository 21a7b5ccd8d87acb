"""`nanwatch replay` finds a bundle's verdict on this machine. It runs one Paddle op, never the bundle's repro.py."""

from __future__ import annotations

import argparse
import dataclasses
from pathlib import Path
from typing import Any, Iterator

from ..core.plain import from_plain
from ..errors import NoSuchDevice, UnreadableFile
from ..fault import Fault
from ..messages import say, table
from ..report import fault_report, wording
from ..report.console import Screen
from ..storage.bundle import Bundle, plain_report, read_bundle
from . import output, worker

_BUNDLE_FILES = ("report.json", "bundle.json", "repro.py")  # the user may name one of these in place of the folder


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=Path, help="a fault's folder, such as nanwatch_runs/RUN/step119-rank0")
    parser.add_argument(
        "--device",
        help="cpu, gpu, gpu:N or a plug-in (default: the bundle's device if it is here, else Paddle's default)",
    )
    output.add_json_flag(parser)


def main(args: argparse.Namespace) -> int:
    folder = args.bundle
    if folder.name in _BUNDLE_FILES:
        folder = folder.parent
    with output.reading(folder):
        bundle = read_bundle(folder)
        if bundle.call is None:
            fault = _fault_without_replay(bundle)
        else:
            fault = _replay_in_worker(folder, args.device)

    if args.json:
        output.print_json(
            {
                "format": "nanwatch-replay",
                "version": 1,
                **fault.to_dict(),
                "recorded_verdict": bundle.fault.verdict,
            }
        )
    else:
        _show(fault)

    if fault.verdict == "transient":
        return output.NOTHING_WRONG
    if fault.verdict == "unknown":
        return output.UNUSABLE
    return output.FOUND


def _show(fault: Fault) -> None:
    """Print the report, and the verdict even where a report leaves it out: it is this command's answer."""
    screen = Screen()
    screen.fault(fault)
    if fault_report.telling_verdict(fault) is None:
        screen.line(wording.verdict(fault))


def _fault_without_replay(bundle: Bundle) -> Fault:
    """Return the fault of a bundle that has no op to run. Only the verdict "data" holds without one."""
    if bundle.fault.verdict == "data":
        return bundle.fault
    reason = say("unknown.no_call", reason=bundle.manifest.no_call)
    return dataclasses.replace(bundle.fault, verdict="unknown", reruns=[], reason=reason)


def _replay_in_worker(folder: Path, device: str | None) -> Fault:
    answer = worker.ask("commands.replay:replay_bundle", str(folder), device)
    if not answer.messages:
        raise UnreadableFile(
            f"Paddle {answer.failure} while running the op: the bundle may be incompatible with this version"
        )
    return from_plain(Fault, table.with_sentences(answer.messages[0]))


# The rest of this file runs in the worker process, where Paddle may be imported.


def replay_bundle(folder: str, requested_device: str | None) -> Iterator[Any]:
    """Run the bundle's op, and yield one message: the fault with this machine's verdict."""
    from ..diagnose.verdict import find_verdict
    from ..doctor.installation import installation_problems

    recorded, manifest, call, target = read_bundle(Path(folder))
    assert call is not None
    device = _choose_device(requested_device, recorded.device)
    verdict, reruns, reason = find_verdict(call, target, device)

    version = manifest.environment.get("paddle")
    notes = [say("note.recorded", verdict=recorded.verdict, device=recorded.device, version=version)]
    if manifest.synthetic:
        notes.append(say("note.synthetic"))
    if recorded.verdict == "device" and verdict == "transient":
        notes.append(say("note.right_here", device=recorded.device))

    findings = []
    if verdict == "device":
        findings = installation_problems(device)

    fault = dataclasses.replace(
        recorded,
        verdict=verdict,
        reruns=reruns,
        reason=reason,
        notes=notes,
        device=device,
        findings=findings,
        # These two describe the run that wrote the bundle, and say nothing about a replay.
        state="",
        last_checkpoint=None,
    )
    yield plain_report(fault)


def _choose_device(requested_device: str | None, recorded_device: str) -> str:
    """Return the device that the user asked for, else the bundle's if this machine has it, else Paddle's default."""
    import paddle

    from ..framework.tensors import checked_device

    if requested_device:
        return checked_device(requested_device)
    try:
        return checked_device(recorded_device)
    except NoSuchDevice:
        return paddle.get_device()
