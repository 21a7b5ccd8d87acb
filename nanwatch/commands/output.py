"""Provides the exit statuses, output flags and error messages that the commands share."""

from __future__ import annotations

import argparse
import contextlib
import json
from pathlib import Path
from typing import Any, Iterator

from ..core.plain import to_plain
from ..errors import UnreadableFile

# Exit statuses
NOTHING_WRONG = 0
FOUND = 1
UNUSABLE = 2  # bad usage, or input that cannot be read
INTERRUPTED = 130  # what a shell reports after Ctrl-C


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, for programs")


def add_html_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write one self-contained HTML page")


def print_json(data: Any) -> None:
    """Print data, which may hold dataclasses and NaN, as strict JSON."""
    print(json.dumps(to_plain(data), indent=1))


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Put `path` at the start of the message of an UnreadableFile that the block raises."""
    try:
        yield
    except UnreadableFile as error:
        raise UnreadableFile(f"{path}: {error}") from None
