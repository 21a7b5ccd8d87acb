"""What the commands share."""

from __future__ import annotations

import argparse
import contextlib
import json
from pathlib import Path
from typing import Any, Iterator

from ..core.plain import to_plain
from ..errors import UnreadableFile

NOTHING_WRONG, FOUND, UNUSABLE = 0, 1, 2


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, for programs")


def add_html(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write one self-contained page")


def print_json(data: Any) -> None:
    print(json.dumps(to_plain(data), indent=1))


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Puts the file's name before the reason why it cannot be read."""
    try:
        yield
    except UnreadableFile as error:
        raise UnreadableFile(f"{path}: {error}") from None
