"""Finds a run's folder, and merges the journals and reports of its ranks so that what happened first comes first."""

from __future__ import annotations

import dataclasses
import os
import signal
import socket
from collections import Counter
from pathlib import Path
from typing import Callable, NamedTuple, TypeVar

from ..core import plain
from ..core.processes import is_running
from ..errors import UnreadableFile
from ..fault import Fault
from ..messages import say
from ..storage import fault_list, rescue
from ..storage.bundle import REPORT, read_report
from ..storage.journal import SavedJournal, read_journal
from . import lead_up, stack_file
from .onset import rise_at_end
from .ranks import Rank
from .saved_run import SavedRun
from .trend import points_in

T = TypeVar("T")

BATCH_SUFFIX = ".batch.npz"  # beside a journal: the inputs of the step that raised
EXIT_SUFFIX = ".exit"  # beside a journal: the name of the signal that `nanwatch run` saw its process die of

_MAX_TEXT_BYTES = 4 << 20
_PROBLEMS_IN_ERROR = 3


class _Process(NamedTuple):
    rank: Rank
    journal_path: Path


class _Ending(NamedTuple):
    name: str  # as in `Rank.ending`
    time: float
    site: str | None


def find_run(path: Path) -> Path:
    """Return `path` if it is a run or a bundle, and otherwise the newest run in it."""
    if not path.exists():
        raise UnreadableFile("no such folder")
    if not path.is_dir():
        raise UnreadableFile("not a folder of nanwatch runs")
    if _is_run(path):
        return path
    runs = [folder for folder in path.iterdir() if folder.is_dir() and _is_run(folder)]
    if not runs:
        raise UnreadableFile("it holds no nanwatch run (a healthy run that ends normally leaves nothing)")
    return max(runs, key=lambda folder: folder.stat().st_mtime_ns)


def _is_run(folder: Path) -> bool:
    return any(folder.glob("*.journal")) or any(folder.glob(f"*/{REPORT}")) or (folder / REPORT).is_file()


def read_run(folder: Path) -> SavedRun:
    """Read all files of a run or a bundle. Files that cannot be read are listed in the result."""
    files = _RunFiles(folder)
    faults = files.read_faults()
    processes = files.read_processes()
    if not faults and not processes:
        if files.unreadable:
            raise UnreadableFile("; ".join(files.unreadable[:_PROBLEMS_IN_ERROR]))
        raise UnreadableFile("it holds no nanwatch run")

    stopping_rank = _rank_of_first_stop(faults)
    processes.sort(key=lambda process: (process.rank.rank != stopping_rank, process.rank.sort_key()))
    ranks = [process.rank for process in processes]
    journal = None
    if processes:
        # It is read a second time, since the journals of a thousand ranks are too large to keep.
        journal = read_journal(processes[0].journal_path)
        ranks[0] = dataclasses.replace(ranks[0], lead_up=_lead_up_in(journal))

    actions = files.count_listed_faults()
    return SavedRun(
        path=folder,
        faults=faults,
        ranks=ranks,
        journal=journal,
        skipped=actions["skip"],
        passed=actions["warn"],
        rollbacks=actions["rollback"],
        rescues=files.read_rescue_notes(),
        unreadable=files.unreadable,
    )


def _lead_up_in(journal: SavedJournal) -> list[str]:
    """Describe the growth at the end of a journal. Its note has the onset of a blow-up, however long ago that was."""
    lines = []
    if journal.note.onset is not None:
        lines.append(say("blow_up.began", step=journal.note.onset))
    excursion = rise_at_end(points_in(journal.rows), is_divergence=False)
    if excursion is not None:
        lines += lead_up.growth(excursion, journal.meta.layers)
    return lines


def _rank_of_first_stop(faults: list[Fault]) -> int | None:
    for fault in faults:
        if fault.action == "raise":
            return fault.rank
    return None


class _RunFiles:
    """Reads each kind of file in a run's folder, and keeps a line for each file that cannot be read."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.unreadable: list[str] = []

    def read_faults(self) -> list[Fault]:
        """Return the fault of each bundle, the earliest first. The folder may be a bundle itself."""
        faults = []
        for pattern in (REPORT, f"*/{REPORT}"):
            faults += self._read_each(pattern, lambda path: read_report(path.parent))
        return sorted(faults, key=lambda fault: (fault.step, fault.time, fault.rank))

    def read_processes(self) -> list[_Process]:
        """Return each process once. It has a journal for each model, and the model that was running stands for it."""
        processes: dict[tuple[int, str, int], _Process] = {}
        for path in sorted(self._folder.glob("*.journal")):
            journal = self._read(path, read_journal)
            if journal is None:
                continue
            rank = _read_rank(path, journal)
            key = (journal.meta.rank, journal.meta.host, journal.meta.pid)
            earlier = processes.get(key)
            if earlier is None or (rank.layer_stack and not earlier.rank.layer_stack):
                processes[key] = _Process(rank, path)
        return list(processes.values())

    def count_listed_faults(self) -> Counter[str]:
        """Count the faults that the run went on after, by their action."""
        actions: Counter[str] = Counter()
        for listed in self._read_each(f"*{fault_list.SUFFIX}", fault_list.read_fault_list):
            actions.update(fault.action for fault in listed)
        return actions

    def read_rescue_notes(self) -> list[rescue.RescueNote]:
        return self._read_each(f"*{rescue.SUFFIX}", rescue.read_note)

    def _read_each(self, pattern: str, read: Callable[[Path], T]) -> list[T]:
        contents = [self._read(path, read) for path in sorted(self._folder.glob(pattern))]
        return [content for content in contents if content is not None]

    def _read(self, path: Path, read: Callable[[Path], T]) -> T | None:
        try:
            return read(path)
        except UnreadableFile as error:
            self.unreadable.append(f"{path.relative_to(self._folder)}: {error}")
            return None


def _read_rank(path: Path, journal: SavedJournal) -> Rank:
    """Describe a process from the journal at `path` and the files beside it."""
    ending = _read_ending(path, journal)
    batch = None
    if path.with_suffix(BATCH_SUFFIX).is_file():
        batch = str(path.with_suffix(BATCH_SUFFIX))
    return Rank(
        rank=journal.meta.rank,
        ending=ending.name,
        step=journal.step,
        running=journal.running,
        layer_stack=_layer_stack(journal),
        model=journal.meta.model,
        host=journal.meta.host,
        exception=journal.note.exception,
        site=ending.site,
        last_checkpoint=journal.note.last_checkpoint,
        time=ending.time,
        position=journal.note.position,
        loader_exception=journal.note.loader_exception,
        thread_exception=journal.note.thread_exception,
        thread=journal.note.thread,
        batch=batch,
    )


def _layer_stack(journal: SavedJournal) -> list[str]:
    """Return the model's name, and the names of the layers from it down to the one that was running."""
    if journal.layer is None:
        return []
    stack = [journal.meta.model or "model"]
    if journal.layer:
        words = journal.layer.split(".")
        for count in range(1, len(words) + 1):
            name = ".".join(words[:count])
            if name in journal.meta.layers:
                stack.append(name)
    return stack


def _read_ending(path: Path, journal: SavedJournal) -> _Ending:
    """Find out how, when and where a process ended. After a signal, the journal itself does not say."""
    note = journal.note
    time = _last_seen_at(journal)
    if note.ended is not None:
        return _Ending(note.ended or "killed", time, note.site)
    if journal.meta.host == socket.gethostname() and is_running(journal.meta.pid):
        return _Ending("running", time, note.site)

    stack_path = path.parent / os.path.basename(note.stack_file or "")
    stack = _read_text(stack_path)
    if stack:
        ending = _Ending(stack_file.signal_name(stack), stack_path.stat().st_mtime, stack_file.user_line(stack))
    elif note.sees_crashes:
        ending = _Ending("killed", time, note.site)
    else:
        ending = _Ending("a signal", time, note.site)

    seen_by_parent = _read_text(path.with_suffix(EXIT_SUFFIX)).strip()
    if seen_by_parent in signal.Signals.__members__:
        return ending._replace(name=seen_by_parent)
    return ending


def _last_seen_at(journal: SavedJournal) -> float:
    if journal.note.ended_at:
        return journal.note.ended_at
    if len(journal.rows):
        return float(journal.rows["time"][-1])
    return journal.meta.started


def _read_text(path: Path) -> str:
    """Return a file's text, or "" if it cannot be read."""
    try:
        content = plain.read_bytes(path, _MAX_TEXT_BYTES)
    except (UnreadableFile, ValueError):
        return ""
    return content.decode(errors="replace").replace("\r\n", "\n")
