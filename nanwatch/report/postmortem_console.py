"""Prints the post-mortem of a run in a terminal."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import sys
from pathlib import Path
from typing import Any

import numpy as np

from ..messages import say
from ..storage.journal import SavedJournal
from . import fault_report, wording
from .console import Screen
from .notices import log
from .postmortem import read_run
from .ranks import Rank
from .saved_run import SavedRun

_STEPS_SHOWN = 5
_OTHER_FAULTS_SHOWN = 5
_UNREADABLE_FILES_SHOWN = 5

_STEP_COLUMNS = ("step", "loss", "rate", "scale", "largest_output", "largest_gradient")
_NUMERIC_STEP_COLUMNS = range(4)


def announce_postmortem(folder: Path, is_own: bool = False) -> None:
    """Print and log the post-mortem of a run that has just died. `is_own` says that the run is this process.

    An unreadable file or a closed stream raises nothing here, since the user has one failure to deal with already.
    """
    with contextlib.suppress(OSError, ValueError):
        run = read_run(folder)
        if is_own:  # this process prints its totals and its rescue by itself
            run = dataclasses.replace(run, rescues=[], skipped=0, passed=0, rollbacks=0)
        screen = Screen(sys.stderr)
        screen.line()
        screen.title(say("title.post_mortem"), "dim")
        show_postmortem(screen, run)
        if run.main_fault is not None:
            log(logging.ERROR, fault_report.log_text(run.main_fault))
        else:
            log(logging.ERROR, wording.escape_controls(run.ranks[0].headline(run.has_many_ranks)))


def show_postmortem(screen: Screen, run: SavedRun) -> None:
    """Print the main fault, how the first rank ended, and then the rest in brief."""
    if run.main_fault is not None:
        screen.fault(run.main_fault, run.has_many_ranks)
        screen.line()
    if run.first_rank is not None:
        _show_ending(screen, run.first_rank, run.has_many_ranks)
    if run.journal is not None:
        _show_recent_steps(screen, run.journal)
    _show_other_faults(screen, run)
    for line in run.other_rank_lines() + run.facts() + run.rescue_lines():
        screen.line(line)
    if run.ranks:
        screen.line(say("files_at", path=wording.short_path(str(run.path))), "dim")
    for problem in run.unreadable[:_UNREADABLE_FILES_SHOWN]:
        screen.line(say("unreadable", problem=problem), "yellow")
    screen.line(run.next_step(), "bold green")


def _show_ending(screen: Screen, rank: Rank, many_ranks: bool) -> None:
    if rank.died:
        screen.title(rank.headline(many_ranks), "bold red")
    else:
        screen.title(rank.headline(many_ranks), "bold")
    screen.line(rank.site, "cyan")


def _show_recent_steps(screen: Screen, journal: SavedJournal) -> None:
    rows = [_step_cells(row, journal.meta.layers) for row in journal.rows[-_STEPS_SHOWN:]]
    if not rows:
        return
    header = [say(f"column.{name}") for name in _STEP_COLUMNS]
    screen.line()
    screen.table(header, rows, _NUMERIC_STEP_COLUMNS)
    screen.line()


def _step_cells(row: Any, layers: list[str]) -> list[str]:
    """Return the text for each of `_STEP_COLUMNS`, from a row of the journal."""
    outputs = row["peaks"][: len(layers)]
    gradients = row["peaks"][len(layers) :]
    return [
        str(row["step"]),
        f"{row['loss']:.4g}",
        _number_if_known(row["learning_rate"]),
        _number_if_known(row["loss_scale"]),
        _describe_largest(outputs, layers),
        _describe_largest(gradients, layers),
    ]


def _number_if_known(value: float) -> str:
    if np.isnan(value):
        return "-"
    return wording.number(value)


def _describe_largest(peaks: np.ndarray, layers: list[str]) -> str:
    """Return the largest peak and its layer, or "-" if none was measured."""
    if not len(peaks):
        return "-"
    index = int(np.argmax(peaks))
    peak = float(peaks[index])
    if peak > 0:
        return say("peak_in", peak=peak, layer=layers[index] or say("the_model"))
    return "-"


def _show_other_faults(screen: Screen, run: SavedRun) -> None:
    main_fault = run.main_fault
    faults = run.other_faults
    for fault in faults[:_OTHER_FAULTS_SHOWN]:
        headline = wording.headline(fault, run.has_many_ranks)
        if main_fault is not None and fault.step >= main_fault.step:
            screen.line(say("fault.later", headline=headline))
        else:
            screen.line(say("fault.earlier", headline=headline))
    if len(faults) > _OTHER_FAULTS_SHOWN:
        screen.line(say("fault.more", count=len(faults) - _OTHER_FAULTS_SHOWN))
