"""Writes and reads the list of faults that a run went on after. After a header, each is one line of JSON."""

# The dataclass's annotations are evaluated when the list is read, so they keep to what Python 3.8 can evaluate.
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Dict, List, Optional

from ..core import plain
from ..fault import Sample
from .folder import RunFolder

VERSION = 1
SUFFIX = ".faults.jsonl"
_MAX_BYTES = 1 << 30


@dataclass
class ListedFault:
    """Describes one fault in the list, with its samples."""

    step: int
    action: str  # "skip", "warn" or "rollback"
    rank: int = 0  # where the value was made
    training: bool = True
    position: Dict[str, int] = field(default_factory=dict)
    op: Optional[str] = None
    file: Optional[str] = None
    line: Optional[int] = None
    samples: List[Sample] = field(default_factory=list)


class FaultList:
    """Appends to one rank's list of faults. The file is made for the first, and is open only while one is written."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self.path: Optional[Path] = None

    def add(self, line: ListedFault) -> None:
        """Append one fault to the list."""
        if self.path is None:
            header = json.dumps({"format": "nanwatch-faults", "version": VERSION})
            self.path, new_file = self._folder.create(SUFFIX)
            with new_file:
                new_file.write(header.encode() + b"\n")
        with self.path.open("a", encoding="ascii") as file:
            file.write(json.dumps(plain.to_plain(line)) + "\n")


def read_fault_list(path: Path) -> List[ListedFault]:
    """Read a list of faults, or raise UnreadableFile. A last line that a kill has cut short is left out."""
    header, _, rest = plain.read_bytes(path, _MAX_BYTES).partition(b"\n")
    plain.loads("faults", VERSION, dict, header)  # checks the format and the version
    whole_lines = rest.split(b"\n")[:-1]
    return [plain.from_plain(ListedFault, plain.parse_json(line)) for line in whole_lines]
