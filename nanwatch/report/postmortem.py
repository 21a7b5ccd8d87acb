"""Merges the journals and reports of a run's ranks, and puts what happened first at the top."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import socket
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from .. import plain
from ..errors import UnreadableFile
from ..fault import Fault
from . import wording
from .bundle import REPORT, read_report
from .growth import lead_up
from .journal import History, read_journal

VERSION = 1
EXIT_SUFFIX = ".exit"  # beside a journal: the name of the signal that `nanwatch run` saw its process die of

_FAULTHANDLER_NAMES = {
    "Floating": "SIGFPE", "Segmentation": "SIGSEGV", "Aborted": "SIGABRT", "Bus": "SIGBUS", "Illegal": "SIGILL",
}  # fmt: skip
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_LIBRARY = re.compile(
    r"/(paddle|decorator|nanwatch/(framework|live|diagnose|scan|integrations|commands))[/.]"
    r"|/lib/python[\d.]+/(?!\w+-packages)|<decorator-gen"
)


@dataclass
class Rank:
    rank: int
    ending: str  # "finished", "running", "stopped", "exception", "killed", "a signal", or a signal's name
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

    @property
    def died(self) -> bool:
        return self.ending not in ("finished", "running", "stopped")

    def describe(self) -> str:
        what = {
            "finished": "finished",
            "running": "is still running",
            "stopped": "was stopped by nanwatch",
            "exception": f"raised {self.exception}",
            "killed": "ended without a word (SIGKILL, out of memory, or a lost machine)",
        }.get(self.ending, f"died of {self.ending}")
        layer = f" of {' > '.join(self.layer_stack)}" if self.layer_stack else ""
        during = (
            ""
            if self.ending in ("finished", "stopped")
            else f", {'in ' * ('between' not in self.running)}{self.running}{layer}"
        )
        return f"{what} at step {self.step}{during}" if during else what


@dataclass
class Postmortem:
    path: Path
    faults: list[Fault]
    ranks: list[Rank]  # the likeliest cause first
    history: History | None  # of the first rank
    unreadable: list[str]

    @property
    def found_something(self) -> bool:
        return bool(self.faults) or any(rank.died or rank.ending == "stopped" for rank in self.ranks)

    def to_dict(self) -> dict[str, Any]:
        rows = self.history.rows if self.history else []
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
            "environment": self.history.meta.environment if self.history else {},
            "unreadable": self.unreadable,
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


def _is_alive(history: History) -> bool:
    if history.meta.host != socket.gethostname() or sys.platform == "win32" or not 0 < history.meta.pid < 1 << 31:
        return False
    try:
        os.kill(history.meta.pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    with contextlib.suppress(OSError):
        return Path(f"/proc/{history.meta.pid}/stat").read_text().rpartition(") ")[2][:1] != "Z"
    return True


def _text_of(path: Path) -> str:
    try:
        return plain.read_bytes(path, 4 << 20).decode(errors="replace")
    except (UnreadableFile, ValueError):
        return ""


def _read_signal(rank: Rank, folder: Path, history: History) -> None:
    """faulthandler names a fatal signal. For SIGTERM it writes the stack alone."""
    path = folder / os.path.basename(history.note.stack_file or "")
    text = _text_of(path)
    if not text:
        rank.ending = "killed" if history.note.sees_crashes else "a signal"
        return
    fatal = re.search(r"Fatal Python error: (\w+)", text)
    rank.ending = _FAULTHANDLER_NAMES.get(fatal.group(1), "SIGABRT") if fatal else "SIGTERM"
    rank.time = path.stat().st_mtime
    frames = _FRAME.findall(text.rpartition("Current thread")[2].split("\n\n")[0]) or _FRAME.findall(text)
    user = next((frame for frame in frames if not _LIBRARY.search(frame[0].replace("\\", "/"))), None)
    rank.site = f"{wording.short_path(user[0])}:{user[1]} in {user[2]}" if user else None


def _rank(path: Path, history: History) -> Rank:
    meta, note = history.meta, history.note
    parts = history.layer.split(".") if history.layer else []
    names = [".".join(parts[: end + 1]) for end in range(len(parts))]
    stack = [] if history.layer is None else [meta.model or "model", *(name for name in names if name in meta.layers)]
    rank = Rank(meta.rank, note.ended or "killed", history.step, history.running, stack, meta.model, meta.host)
    rank.exception, rank.site, rank.last_checkpoint = note.exception, note.site, note.last_checkpoint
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
    faults, unreadable = [], []
    ranks: dict[tuple[int, str, int], tuple[Rank, Path]] = {}
    for report in [*folder.glob(REPORT), *sorted(folder.glob(f"*/{REPORT}"))]:
        try:
            faults.append(read_report(report.parent))
        except UnreadableFile as error:
            unreadable.append(f"{report.relative_to(folder)}: {error}")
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
    return Postmortem(folder, faults, [rank for rank, _ in ordered], first, unreadable)


def advice(rank: Rank) -> str:
    if rank.lead_up:
        return "training was diverging before it ended: lower the learning rate or clip the gradients."
    if rank.ending == "exception":
        return "read the traceback: nanwatch saw no harmful NaN or Inf in that step."
    if rank.ending in ("killed", "SIGKILL", "SIGTERM"):
        return "the process was ended from outside: check the scheduler's log and the machine's memory (dmesg)."
    return "a kernel crashed: look for an empty or odd input on that line, and run nanwatch doctor."


def other_ranks(ranks: list[Rank]) -> list[str]:
    """One line for each group of ranks that ended alike."""
    groups: dict[tuple[str, int], list[Rank]] = {}
    for rank in ranks:
        groups.setdefault((rank.ending, rank.step), []).append(rank)
    lines = []
    for group in list(groups.values())[:8]:
        numbers = sorted(rank.rank for rank in group)
        more = f" and {len(numbers) - 6} more" if len(numbers) > 6 else ""
        lines.append(f"Rank{'s' * (len(group) > 1)} {', '.join(map(str, numbers[:6]))}{more}: {group[0].describe()}")
    return lines + ([f"... and {len(groups) - 8} more groups; --json lists every rank"] if len(groups) > 8 else [])
