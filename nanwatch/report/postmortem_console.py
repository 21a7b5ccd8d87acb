"""The post-mortem for a terminal."""

from __future__ import annotations

import contextlib
import sys
from pathlib import Path

import numpy as np

from . import wording
from .console import Screen
from .journal import History
from .postmortem import Postmortem, advice, other_ranks, read_run

_RECENT_STEPS, _FURTHER_FAULTS = 5, 5


def _largest(peaks: np.ndarray, layers: list[str]) -> str:
    index = int(np.argmax(peaks)) if len(peaks) else None
    return "-" if index is None or not peaks[index] > 0 else f"{peaks[index]:.3g} ({layers[index] or 'model'})"


def _recent_steps(screen: Screen, history: History) -> None:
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
        screen.table(("step", "loss", "rate", "scale", "largest output", "largest gradient"), rows, range(4))
        screen.line()


def show_postmortem(screen: Screen, run: Postmortem) -> None:
    many = len(run.ranks) > 1
    if run.faults:
        screen.fault(run.faults[0], many)
        for fault in run.faults[1 : 1 + _FURTHER_FAULTS]:
            screen.line(f"Later: {wording.headline(fault, many)}")
        if len(run.faults) > 1 + _FURTHER_FAULTS:
            screen.line(f"... and {len(run.faults) - 1 - _FURTHER_FAULTS} more; --json lists them all")
        screen.line()
    if run.ranks:
        first = run.ranks[0]
        screen.title(
            f"{f'Rank {first.rank}' if many else 'The run'} {first.describe()}", "bold red" if first.died else "bold"
        )
        screen.line(first.site, "cyan")
        if run.history:
            _recent_steps(screen, run.history)
        for line in [f"Lead-up: {line}." for line in first.lead_up if not run.faults] + other_ranks(run.ranks[1:]):
            screen.line(line)
        checkpoint = next((rank.last_checkpoint for rank in run.ranks if rank.last_checkpoint), None)
        screen.line(checkpoint and f"Last checkpoint saved clean: {wording.short_path(checkpoint)}")
        screen.line(f"Files: {wording.short_path(str(run.path))}", "dim")
    for problem in run.unreadable[:5]:
        screen.line(f"Unreadable: {problem}", "yellow")
    if run.ranks and run.ranks[0].died and not any(fault.action == "raise" for fault in run.faults):
        screen.line(f"Next: {advice(run.ranks[0])}", "bold green")


def announce_postmortem(folder: Path) -> None:
    """Print it for a run that has just died. Nothing that goes wrong here may add to the user's trouble."""
    with contextlib.suppress(OSError, ValueError):
        run, screen = read_run(folder), Screen(sys.stderr)
        screen.line()
        screen.title("nanwatch post-mortem", "dim")
        show_postmortem(screen, run)
