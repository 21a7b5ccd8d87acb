"""Writes and reads the note beside a journal that says what became of its model's state when the process ended."""

# The dataclass's annotations are evaluated when a note is read, so they keep to what Python 3.8 can evaluate.
from dataclasses import dataclass, field
from pathlib import Path
from typing import List

from ..core import plain
from ..messages import table
from .folder import create_private

VERSION = 1
SUFFIX = ".rescue.json"


@dataclass
class RescueNote:
    """Lists the files of a rescue checkpoint, and the lines that the user was told about it."""

    files: List[str] = field(default_factory=list)  # none if the state could not be saved
    lines: List[str] = field(default_factory=list)


def write_note(journal: Path, note: RescueNote) -> None:
    """Write the note beside this journal, with the table that lets another process translate its lines."""
    fields = {**vars(note), table.KEY: table.table_of(note)}
    with create_private(journal.with_suffix(SUFFIX)) as file:
        file.write(plain.dumps("rescue", VERSION, fields).encode())


def read_note(path: Path) -> RescueNote:
    """Read a note, or raise UnreadableFile."""
    return plain.loads("rescue", VERSION, RescueNote, plain.read_bytes(path))
