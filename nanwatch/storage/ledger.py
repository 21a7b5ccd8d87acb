"""The list of the faults that a run went on after, with their samples: one line of JSON for each."""

# The dataclass's annotations are evaluated when a ledger is read, so they keep to what Python 3.8 can evaluate.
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
class Line:
    step: int
    action: str  # "skip" or "warn"
    rank: int = 0  # where the value was made
    training: bool = True
    position: Dict[str, int] = field(default_factory=dict)
    op: Optional[str] = None
    file: Optional[str] = None
    line: Optional[int] = None
    samples: List[Sample] = field(default_factory=list)


class Ledger:
    """Its file is made with the first line, and is open only while one is written."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self.path: Optional[Path] = None

    def add(self, line: Line) -> None:
        if self.path is None:
            self.path, header = self._folder.create(SUFFIX)
            with header:
                header.write(json.dumps({"format": "nanwatch-faults", "version": VERSION}).encode() + b"\n")
        with self.path.open("a", encoding="ascii") as file:
            file.write(json.dumps(plain.to_plain(line)) + "\n")


def read_fault_list(path: Path) -> List[Line]:
    """A last line that a kill has cut short is left out."""
    header, _, rest = plain.read_bytes(path, _MAX_BYTES).partition(b"\n")
    plain.loads("faults", VERSION, dict, header)
    return [plain.from_plain(Line, plain.parse_json(line)) for line in rest.split(b"\n")[:-1]]
