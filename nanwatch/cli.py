"""Parses the `nanwatch` command line, and runs the command that it names."""

from __future__ import annotations

import argparse
import io
import os
import sys
from types import ModuleType
from typing import NamedTuple, Sequence

from .commands import audit, compare, doctor, replay, report, run, scan
from .commands.output import INTERRUPTED, UNUSABLE
from .report.wording import escape_controls
from .version import __version__


class _Command(NamedTuple):
    module: ModuleType  # has `configure(parser)` and `main(args)`
    summary: str


_COMMANDS = {
    "run": _Command(run, "watch a script that trains or predicts, with no edit to it"),
    "report": _Command(report, "show how the newest run ended, and how to resume"),
    "replay": _Command(replay, "run a fault's op again on this machine"),
    "scan": _Command(scan, "find poisoned checkpoints, and the newest clean one"),
    "compare": _Command(compare, "compare a recorded step with this machine"),
    "audit": _Command(audit, "find overflows, NaN and Inf in an exported model"),
    "doctor": _Command(doctor, "check the installation and its kernels"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    args, unknown = _build_parser().parse_known_args(argv)
    if unknown:  # `parse_args` would show the usage of `nanwatch`, and not that of the command
        args.parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    command = _COMMANDS[args.command]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # its encoding may lack a character of the report
    try:
        return command.module.main(args)
    except BrokenPipeError:  # the reader has gone, as with `| head`
        _discard_stdout()
        return UNUSABLE
    except (ValueError, OSError) as error:
        print(f"nanwatch {args.command}: {escape_controls(error)}", file=sys.stderr)
        return UNUSABLE
    except KeyboardInterrupt:
        return INTERRUPTED


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nanwatch",
        description="A NaN/Inf sentinel for PaddlePaddle training.",
        epilog="Exit status: 0 nothing wrong, 1 something found, 2 bad usage or an unreadable file."
        " run exits as its script does.",
    )
    parser.add_argument("--version", action="version", version=f"nanwatch {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        subparser = subparsers.add_parser(name, help=command.summary, description=command.summary, allow_abbrev=False)
        subparser.set_defaults(parser=subparser)
        command.module.configure(subparser)
    return parser


def _discard_stdout() -> None:
    """Send stdout to the null device, so that Python's flush at exit does not fail on a broken pipe."""
    null_device = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null_device, sys.stdout.fileno())
