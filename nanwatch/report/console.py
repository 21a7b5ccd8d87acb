"""Reports for a terminal. Colour appears only on a terminal; user text is never read as markup.

rich is imported where it is used, so that a healthy run never holds it in memory.
"""

from __future__ import annotations

import contextlib
import sys
from typing import IO, Iterable, Iterator, Sequence, TypeVar

from ..fault import Fault
from ..messages import say
from . import wording

T = TypeVar("T")
_PIPED_WIDTH = 200
_INPUTS_SHOWN = 4


class Screen:
    def __init__(self, stream: IO[str] | None = None) -> None:
        from rich.console import Console

        self.console = Console(
            file=stream or sys.stdout, highlight=False, markup=False, emoji=False, force_jupyter=False
        )
        if not self.console.is_terminal:
            self.console.width = _PIPED_WIDTH

    def line(self, text: str | None = "", style: str = "", indent: int = 2) -> None:
        from rich.text import Text

        if text is not None:
            self.console.print(Text(" " * indent * bool(text) + wording.printable(text), style=style), soft_wrap=True)

    def title(self, text: str, style: str = "bold") -> None:
        self.line(text, style, indent=0)

    def table(self, header: Sequence[str], rows: Iterable[Sequence[str]], numeric: range = range(0)) -> None:
        from rich.padding import Padding
        from rich.table import Table
        from rich.text import Text

        table = Table(box=None, pad_edge=False, header_style="dim")
        for index, name in enumerate(header):
            table.add_column(wording.printable(name), justify="right" if index in numeric else "left", overflow="fold")
        for row in rows:
            table.add_row(*(Text(wording.printable(cell)) for cell in row))
        with self.console.capture() as captured:
            self.console.print(Padding(table, (0, 0, 0, 2), expand=False))
        self.console.file.write("".join(line.rstrip() + "\n" for line in captured.get().splitlines()))

    def fault(self, fault: Fault, ranks: bool = False) -> None:
        self.title(wording.headline(fault, ranks), "bold red")
        self.line(wording.location(fault), "cyan")
        self.line(wording.origin(fault))
        rows = wording.range_rows(fault, _INPUTS_SHOWN)
        if rows:
            self.line()
            self.table(wording.range_columns(), rows, range(3, 9))
        self.line()
        self.line(wording.verdict(fault))
        for line in wording.explanation(fault):
            self.line(line, "bold")
        for detail in wording.details(fault):
            self.line(detail)
        self.line(fault.path and say("report_at", path=wording.short_path(fault.path)), "dim")
        self.line(wording.next_step(fault), "bold green")


def announce(fault: Fault, ranks: bool) -> None:
    """Print a report from inside a run, which a closed stream must not end."""
    with contextlib.suppress(OSError, ValueError):
        screen = Screen(sys.stderr)
        screen.line()
        screen.fault(fault, ranks)
        screen.line()


def progress(items: Sequence[T], description: str) -> Iterator[T]:
    """Iterate with a progress bar, if stderr is a terminal."""
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    yield from track(items, description, console=console, transient=True) if console.is_terminal else items
