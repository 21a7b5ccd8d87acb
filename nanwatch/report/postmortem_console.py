"""The post-mortem for a terminal."""

from __future__ import annotations

import contextlib
import logging
import sys
from pathlib import Path

import numpy as np

from ..messages import say
from ..storage.journal import SavedJournal
from . import wording
from .console import Screen
from .notices import log
from .postmortem import Postmortem, other_ranks, read_run

_RECENT_STEPS, _FURTHER_FAULTS = 5, 5


def _largest(peaks: np.ndarray, layers: list[str]) -> str:
    index = int(np.argmax(peaks)) if len(peaks) else None
    return (
        "-"
        if index is None or not peaks[index] > 0
        else say("peak_in", peak=float(peaks[index]), layer=layers[index] or say("the_model"))
    )


def _recent_steps(screen: Screen, history: SavedJournal) -> None:
    layers = history.meta.layers
    rows = [
        (
            str(row["step"]),
            f"{row['loss']:.4g}",
            *("-" if np.isnan(row[name]) else f"{row[name]:.3g}" for name in ("learning_rate", "loss_scale")),
            _largest(row["peaks"][: len(layers)], layers),
            _largest(row["peaks"][len(layers) :], layers),
        )
        for row in history.rows[-_RECENT_STEPS:]
    ]
    if rows:
        screen.line()
        names = ("step", "loss", "rate", "scale", "largest_output", "largest_gradient")
        screen.table([say(f"column.{name}") for name in names], rows, range(4))
        screen.line()


def show_postmortem(screen: Screen, run: Postmortem) -> None:
    many, main = len(run.ranks) > 1, run.main_fault
    if main:
        screen.fault(main, many)
        screen.line()
    if run.ranks:
        first = run.ranks[0]
        screen.title(first.headline(many), "bold red" if first.died else "bold")
        screen.line(first.site, "cyan")
        if run.journal:
            _recent_steps(screen, run.journal)
    others = run.other_faults
    for fault in others[:_FURTHER_FAULTS]:
        is_later = main is not None and fault.step >= main.step
        screen.line(say("fault.later" if is_later else "fault.earlier", headline=wording.headline(fault, many)))
    screen.line(say("fault.more", count=len(others) - _FURTHER_FAULTS) if len(others) > _FURTHER_FAULTS else None)
    for line in other_ranks(run.ranks[1:]) + run.facts() + run.rescue_lines():
        screen.line(line)
    screen.line(say("files_at", path=wording.short_path(str(run.path))) if run.ranks else None, "dim")
    for problem in run.unreadable[:5]:
        screen.line(say("unreadable", problem=problem), "yellow")
    screen.line(run.next_step(), "bold green")


def announce_postmortem(folder: Path, is_own: bool = False) -> None:
    """Print it for a run that has just died. Nothing that goes wrong here may add to the user's trouble."""
    with contextlib.suppress(OSError, ValueError):
        run, screen = read_run(folder), Screen(sys.stderr)
        if is_own:  # this process tells its totals and its rescue itself
            run.rescues, run.skipped, run.passed = [], 0, 0
        screen.line()
        screen.title(say("title.post_mortem"), "dim")
        show_postmortem(screen, run)
        main = run.main_fault
        log(logging.ERROR, wording.message(main) if main else wording.inert(run.ranks[0].headline(len(run.ranks) > 1)))
