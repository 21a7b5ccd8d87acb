"""`nanwatch compare` compares a recorded step with the same step on this machine."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from ..comparison.recording import check_recording
from ..comparison.result import Comparison
from ..core.plain import from_plain
from ..errors import UnreadableFile
from . import output, worker


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, help="a file that nanwatch.record wrote")
    parser.add_argument(
        "--against",
        default="cpu",
        help="a device of this machine, or float64 (default: cpu); for float16, see run --audit",
    )
    parser.add_argument(
        "--out-dir", help="where the wrong op's repro.py goes (default: $NANWATCH_DIR or ./nanwatch_runs)"
    )
    output.add_json_flag(parser)
    output.add_html_flag(parser)


def main(args: argparse.Namespace) -> int:
    with output.reading(args.path):
        check_recording(args.path)
        message = _compare_in_worker(args.path, args.against, args.out_dir)
    comparison = from_plain(Comparison, message)
    if args.html:
        comparison.to_html(args.html)
    if args.json:
        output.print_json(comparison.to_dict())
    else:
        comparison.show()
    return _exit_status(comparison)


def _compare_in_worker(path: Path, against: str, out_dir: str | None) -> Any:
    """Run the recorded ops in a worker process, and return the Comparison as JSON data."""
    answer = worker.ask("comparison.analysis:compare_file", str(path), against, out_dir, shows_progress=True)
    if not answer.messages:
        raise UnreadableFile(
            f"Paddle {answer.failure} while running the ops: the recording may be incompatible with this version"
        )
    return answer.messages[0]


def _exit_status(comparison: Comparison) -> int:
    if comparison.origin:
        return output.FOUND
    if all(op.skipped is not None for op in comparison.ops):
        return output.UNUSABLE  # nothing was compared
    return output.NOTHING_WRONG
