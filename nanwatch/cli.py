"""The `nanwatch` command."""

from __future__ import annotations

import argparse
import io
import os
import sys
from typing import Sequence

from .commands import compare, doctor, replay, report, run, scan
from .commands.output import UNUSABLE
from .report.wording import inert
from .version import __version__

_COMMANDS = {
    "run": (run, "run a training script under watch, with no edit to it"),
    "report": (report, "the post-mortem of the newest run"),
    "replay": (replay, "run a bundle's op again on this machine"),
    "scan": (scan, "find poisoned checkpoints, and the newest clean one"),
    "compare": (compare, "compare a recorded step with this machine"),
    "doctor": (doctor, "check the installation and its kernels"),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nanwatch",
        description="A NaN/Inf sentinel for PaddlePaddle training.",
        epilog="Exit status: 0 nothing wrong, 1 something found, 2 bad usage or an unreadable file."
        " run exits as its script does.",
    )
    parser.add_argument("--version", action="version", version=f"nanwatch {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (module, summary) in _COMMANDS.items():
        module.configure(commands.add_parser(name, help=summary, description=summary, allow_abbrev=False))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return int(_COMMANDS[args.command][0].main(args))
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return UNUSABLE
    except (ValueError, OSError) as error:
        print(f"nanwatch {args.command}: {inert(error)}", file=sys.stderr)
        return UNUSABLE
    except KeyboardInterrupt:
        return 130
