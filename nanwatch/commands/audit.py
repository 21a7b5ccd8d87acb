"""`nanwatch audit` runs an exported model op by op, and finds what overflows or becomes non-finite."""

from __future__ import annotations

import argparse
from pathlib import Path

from ..auditing.data import LARGEST
from ..core.plain import from_plain
from ..errors import UnreadableFile
from ..storage.exported import find_model
from . import output, worker
from .audit_report import ModelAudit


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", type=Path, help="an exported model: its .json, .pdmodel or .pdiparams file, prefix or folder"
    )
    parser.add_argument(
        "--input", type=Path, required=True, metavar="FILE", help="a .npy file, or a .npz file with the inputs by name"
    )
    parser.add_argument(
        "--dtype", choices=list(LARGEST), default="float16", help="float32 finds only NaN and Inf (default: float16)"
    )
    output.add_json_flag(parser)
    output.add_html_flag(parser)


def main(args: argparse.Namespace) -> int:
    paths = find_model(args.model)
    weights = None
    if paths.weights is not None:
        weights = str(paths.weights)
    answer = worker.ask("commands.audit_worker:audit_file", str(paths.program), weights, str(args.input), args.dtype)
    if not answer.messages:
        raise UnreadableFile(f"{paths.program}: Paddle {answer.failure} on this model. Its files may be damaged")
    result = from_plain(ModelAudit, answer.messages[0])
    if args.html:
        result.to_html(args.html)
    if args.json:
        output.print_json(result.to_dict())
    else:
        result.show()
    if result.audit.is_safe:
        return output.NOTHING_WRONG
    return output.FOUND
