"""`nanwatch report` shows the post-mortem of the newest run."""

from __future__ import annotations

import argparse
from pathlib import Path

from ..report.console import Screen
from ..report.postmortem import find_run, read_run
from ..report.postmortem_console import show_postmortem
from ..report.postmortem_page import postmortem_page
from ..storage.folder import default_out_dir
from . import output


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "dir",
        nargs="?",
        type=Path,
        help="the folder of all runs, of one run, or of one fault (default: $NANWATCH_DIR or ./nanwatch_runs)",
    )
    output.add_json_flag(parser)
    output.add_html_flag(parser)


def main(args: argparse.Namespace) -> int:
    path = args.dir
    if path is None:
        path = default_out_dir()
    with output.reading(path):
        run = read_run(find_run(path))
    if args.html:
        args.html.write_text(postmortem_page(run), encoding="utf-8")
    if args.json:
        output.print_json(run.to_dict())
    else:
        show_postmortem(Screen(), run)

    if run.found_something:
        return output.FOUND
    if run.unreadable:
        return output.UNUSABLE
    return output.NOTHING_WRONG
