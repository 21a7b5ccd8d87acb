"""`nanwatch compare`: a recorded step against this machine."""

from __future__ import annotations

import argparse
from pathlib import Path

from ..comparison.recording import check_recording
from ..comparison.result import Comparison
from ..core.plain import from_plain
from ..errors import UnreadableFile
from . import output, worker


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, help="a file that nanwatch.record wrote")
    parser.add_argument("--against", default="cpu", help="a device of this machine, or float64 (default: cpu)")
    parser.add_argument("--out-dir", help="where the origin's repro.py goes")
    output.add_json(parser)
    output.add_html(parser)


def main(args: argparse.Namespace) -> int:
    with output.reading(args.path):
        check_recording(args.path)
        answer = worker.ask(
            "comparison.analysis:compare_file", str(args.path), args.against, args.out_dir, progress=True
        )
        if not answer.messages:
            raise UnreadableFile(
                f"Paddle {answer.death} while running its ops: the recording may not suit this version"
            )
    result = from_plain(Comparison, answer.messages[0])
    if args.html:
        result.to_html(args.html)
    if args.json:
        output.print_json(result.to_dict())
    else:
        result.show()
    judged = any(op.skipped is None for op in result.ops)
    return output.FOUND if result.origin else output.NOTHING_WRONG if judged else output.UNUSABLE
