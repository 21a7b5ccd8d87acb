"""Merges the journals and reports of a run's ranks, and puts what happened first at the top."""

from __future__ import annotations

import os
import re
import signal
import socket
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Callable, Iterator, TypeVar

import numpy as np

from ..core import plain
from ..core.processes import is_running
from ..errors import UnreadableFile
from ..fault import Fault
from ..messages import say, say_if_known
from ..storage import ledger, rescue
from ..storage.bundle import REPORT, read_report
from ..storage.journal import SavedJournal, read_journal
from ..storage.rescue import RescueNote
from . import wording
from .growth import lead_up

T = TypeVar("T")
VERSION = 1
_RESCUE_LINES = 8
BATCH_SUFFIX = ".batch.npz"  # beside a journal: the inputs of the step that raised
EXIT_SUFFIX = ".exit"  # beside a journal: the name of the signal that `nanwatch run` saw its process die of

_FAULTHANDLER_NAMES = {
    "Floating": "SIGFPE", "Segmentation": "SIGSEGV", "Aborted": "SIGABRT", "Bus": "SIGBUS", "Illegal": "SIGILL",
}  # fmt: skip
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_LIBRARY = re.compile(
    r"(-packages|/python)/(paddle/|decorator[/.])|/nanwatch/(framework|guard|capture|replay|diagnose|scan|integrations)/"
    r"|/lib/python[\d.]+/(?!\w+-packages)|/Lib/(?!site-packages)|<decorator-gen"
)


@dataclass
class Rank:
    rank: int
    # "finished", "running", "stopped", "exception", "killed", "a signal", or a signal's or a Windows exception's name
    ending: str
    step: int
    running: str
    layer_stack: list[str]
    model: str = ""
    host: str = ""
    exception: str | None = None
    site: str | None = None
    last_checkpoint: str | None = None
    time: float = 0.0
    lead_up: list[str] = field(default_factory=list)
    position: dict[str, int] = field(default_factory=dict)
    loader_exception: str | None = None
    thread_exception: str | None = None
    thread: str | None = None
    batch: str | None = None  # the file that holds the inputs of the step that raised

    @property
    def died(self) -> bool:
        return self.ending not in ("finished", "running", "stopped")

    def describe(self) -> str:
        if self.ending in ("finished", "stopped"):
            return say(f"ending.{self.ending}")
        died = say("ending.signal", signal=say("ending.some_signal") if self.ending == "a signal" else self.ending)
        is_unseen = self.ending == "killed" and self.host not in ("", socket.gethostname())
        id = "ending.elsewhere" if is_unseen else f"ending.{self.ending}"
        what = say_if_known(id, died, exception=self.exception, host=self.host)
        during = say_if_known(f"pass.{self.running}", self.running)
        if self.layer_stack:
            during = say("pass.of", during=during, layers=" > ".join(self.layer_stack))
        return say("ending.at", what=what, when=wording.when(self.step, self.position), during=during)

    def headline(self, many: bool) -> str:
        return say("ending.of_rank" if many else "ending.of_run", rank=self.rank, ending=self.describe())


@dataclass
class Postmortem:
    path: Path
    faults: list[Fault]
    ranks: list[Rank]  # the likeliest cause first
    journal: SavedJournal | None  # of the first rank
    unreadable: list[str]
    skipped: int = 0
    passed: int = 0  # the other faults that the run went on after
    rescues: list[RescueNote] = field(default_factory=list)

    @property
    def main_fault(self) -> Fault | None:
        """The one that ended the run. One that the run went on after comes first only if the run then ended well."""
        stop = next((fault for fault in self.faults if fault.action == "raise"), None)
        has_died = bool(self.ranks) and self.ranks[0].died
        return stop or (None if has_died else next(iter(self.faults), None))

    @property
    def other_faults(self) -> list[Fault]:
        main = self.main_fault
        return [fault for fault in self.faults if fault is not main]

    def facts(self) -> list[str]:
        """What else its reader needs, beside the faults and how it ended."""
        first = self.ranks[0] if self.ranks else None
        lines = [say("loader_exception", error=first.loader_exception)] if first and first.loader_exception else []
        if first and first.thread_exception:
            lines.append(say("thread_exception", thread=first.thread, error=first.thread_exception))
        lines += [say("lead_up", line=line) for line in first.lead_up] if first and not self.main_fault else []
        lines += wording.totals(self.skipped, self.passed, max((rank.step for rank in self.ranks), default=0))
        lines += [say("crashed_batch", path=wording.short_path(first.batch))] if first and first.batch else []
        checkpoint = next((rank.last_checkpoint for rank in self.ranks if rank.last_checkpoint), None)
        return lines + ([say("last_checkpoint", path=wording.short_path(checkpoint))] if checkpoint else [])

    def rescue_lines(self) -> list[str]:
        return list(dict.fromkeys(line for note in self.rescues for line in note.lines))[:_RESCUE_LINES]

    def next_step(self) -> str | None:
        """It follows how the run ended. Growth before that is shown, but it is no evidence of why."""
        if self.main_fault or not self.ranks or not self.ranks[0].died:
            return None
        ending = self.ranks[0].ending
        if self.ranks[0].loader_exception:
            id = "loader"
        elif ending in ("killed", "SIGKILL", "SIGTERM"):
            id = "from_outside"
        else:
            id = {"exception": "exception", "a signal": "some_signal"}.get(ending, "native_crash")
        return say("next", advice=say(f"advice.{id}"))

    @property
    def found_something(self) -> bool:
        return bool(self.faults) or any(rank.died or rank.ending == "stopped" for rank in self.ranks)

    def to_dict(self) -> dict[str, Any]:
        rows = self.journal.rows if self.journal else []
        names = ("step", "loss", "learning_rate", "loss_scale")
        steps = [{name: row[name].item() for name in names} for row in rows]
        for step in steps:
            step.update({name: None for name in names[2:] if np.isnan(step[name])})
        return {
            "format": "nanwatch-postmortem",
            "version": VERSION,
            "path": str(self.path),
            "faults": [fault.to_dict() for fault in self.faults],
            "ranks": plain.to_plain(self.ranks),
            "steps": plain.to_plain(steps),
            "environment": self.journal.meta.environment if self.journal else {},
            "unreadable": self.unreadable,
            "skipped": self.skipped,
            "passed": self.passed,
            "rescues": plain.to_plain(self.rescues),
        }


def _is_run(folder: Path) -> bool:
    return any(folder.glob("*.journal")) or any(folder.glob(f"*/{REPORT}")) or (folder / REPORT).is_file()


def find_run(path: Path) -> Path:
    """`path` if it is a run or a bundle, else the newest run in it."""
    if not path.is_dir():
        raise UnreadableFile("no such folder" if not path.exists() else "not a folder of nanwatch runs")
    if _is_run(path):
        return path
    runs = [folder for folder in path.iterdir() if folder.is_dir() and _is_run(folder)]
    if not runs:
        raise UnreadableFile("it holds no nanwatch run (a healthy run that ends normally leaves nothing)")
    return max(runs, key=lambda folder: folder.stat().st_mtime_ns)


def _is_alive(history: SavedJournal) -> bool:
    return history.meta.host == socket.gethostname() and is_running(history.meta.pid)


def _text_of(path: Path) -> str:
    try:
        return plain.read_bytes(path, 4 << 20).decode(errors="replace").replace("\r\n", "\n")
    except (UnreadableFile, ValueError):
        return ""


def _read_signal(rank: Rank, folder: Path, history: SavedJournal) -> None:
    """faulthandler names a fatal signal. For SIGTERM it writes the stack alone."""
    path = folder / os.path.basename(history.note.stack_file or "")
    text = _text_of(path)
    if not text:
        rank.ending = "killed" if history.note.sees_crashes else "a signal"
        return
    fatal = re.search(r"Fatal Python error: (\w+)", text)
    rank.ending = _FAULTHANDLER_NAMES.get(fatal.group(1), "SIGABRT") if fatal else "SIGTERM"
    on_windows = re.findall(r"Windows fatal exception: ([\w ]{1,60})", text)
    if on_windows and not fatal:
        rank.ending = on_windows[-1]
    rank.time = path.stat().st_mtime
    frames = _FRAME.findall(text.rpartition("Current thread")[2].split("\n\n")[0]) or _FRAME.findall(text)
    user = next((frame for frame in frames if not _LIBRARY.search(frame[0].replace("\\", "/"))), None)
    rank.site = f"{wording.short_path(user[0])}:{user[1]} in {user[2]}" if user else None


def _rank(path: Path, history: SavedJournal) -> Rank:
    meta, note = history.meta, history.note
    parts = history.layer.split(".") if history.layer else []
    names = [".".join(parts[: end + 1]) for end in range(len(parts))]
    stack = [] if history.layer is None else [meta.model or "model", *(name for name in names if name in meta.layers)]
    rank = Rank(meta.rank, note.ended or "killed", history.step, history.running, stack, meta.model, meta.host)
    rank.exception, rank.site, rank.last_checkpoint = note.exception, note.site, note.last_checkpoint
    rank.position, rank.loader_exception = note.position, note.loader_exception
    rank.thread_exception = note.thread_exception
    rank.thread = note.thread
    rank.batch = str(path.with_suffix(BATCH_SUFFIX)) if path.with_suffix(BATCH_SUFFIX).is_file() else None
    rank.time = note.ended_at or (float(history.rows["time"][-1]) if len(history.rows) else meta.started)
    if note.ended is None:
        if _is_alive(history):
            rank.ending = "running"
        else:
            _read_signal(rank, path.parent, history)
            seen = _text_of(path.with_suffix(EXIT_SUFFIX)).strip()
            rank.ending = seen if seen in signal.Signals.__members__ else rank.ending
    return rank


def _urgency(rank: Rank) -> tuple:
    """When one rank dies the launcher terminates the others, or they abort in a collective later."""
    order = {"SIGTERM": 1, "stopped": 2, "running": 3, "finished": 4}.get(rank.ending, 0)
    return (order, rank.running == "between passes" and not rank.layer_stack and order > 0, rank.time, rank.rank)


def read_run(folder: Path) -> Postmortem:
    unreadable: list[str] = []
    faults = [
        fault
        for pattern in (REPORT, f"*/{REPORT}")
        for fault in _read_each(folder, pattern, lambda path: read_report(path.parent), unreadable)
    ]
    ranks: dict[tuple[int, str, int], tuple[Rank, Path]] = {}
    for path in sorted(folder.glob("*.journal")):
        try:
            history = read_journal(path)
        except UnreadableFile as error:
            unreadable.append(f"{path.name}: {error}")
            continue
        rank, process = _rank(path, history), (history.meta.rank, history.meta.host, history.meta.pid)
        if process not in ranks or (rank.layer_stack and not ranks[process][0].layer_stack):
            ranks[process] = (rank, path)  # of a process's several models, the one that was running
    if not faults and not ranks:
        raise UnreadableFile("; ".join(unreadable[:3]) or "it holds no nanwatch run")

    faults.sort(key=lambda fault: (fault.step, fault.time, fault.rank))
    culprit = next((fault.rank for fault in faults if fault.action == "raise"), None)
    ordered = sorted(ranks.values(), key=lambda pair: (pair[0].rank != culprit, _urgency(pair[0])))
    first = read_journal(ordered[0][1]) if ordered else None
    if first:
        ordered[0][0].lead_up = lead_up(first.rows, first.meta.layers)
    run = Postmortem(folder, faults, [rank for rank, _ in ordered], first, unreadable)
    for lines in _read_each(folder, f"*{ledger.SUFFIX}", ledger.read_fault_list, unreadable):
        run.skipped += sum(line.action == "skip" for line in lines)
        run.passed += sum(line.action != "skip" for line in lines)
    run.rescues = list(_read_each(folder, f"*{rescue.SUFFIX}", rescue.read_note, unreadable))
    return run


def _read_each(folder: Path, pattern: str, read: Callable[[Path], T], unreadable: list[str]) -> Iterator[T]:
    for path in sorted(folder.glob(pattern)):
        try:
            yield read(path)
        except UnreadableFile as error:
            unreadable.append(f"{path.relative_to(folder)}: {error}")


def other_ranks(ranks: list[Rank]) -> list[str]:
    """One line for each group of ranks that ended alike."""
    groups: dict[tuple[str, int], list[Rank]] = {}
    for rank in ranks:
        groups.setdefault((rank.ending, rank.step), []).append(rank)
    lines = []
    for group in list(groups.values())[:8]:
        numbers = sorted(rank.rank for rank in group)
        id = "ranks.one" if len(numbers) == 1 else "ranks.many" if len(numbers) > 6 else "ranks.some"
        lines.append(say(id, numbers=numbers[:6], more=len(numbers) - 6, ending=group[0].describe()))
    return lines + ([say("ranks.more", count=len(groups) - 8)] if len(groups) > 8 else [])
