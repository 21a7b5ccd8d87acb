"""Prints reports. Colour appears only on a terminal, and the user's text is never read as markup.

rich is imported where it is used, so that a healthy run never holds it in memory.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import random
import sys
from typing import IO, TYPE_CHECKING, Iterable, Iterator, Sequence, TypeVar

from ..fault import Fault
from . import fault_report, wording

if TYPE_CHECKING:
    from rich.console import Console

T = TypeVar("T")

_PIPED_WIDTH = 200
_INDENT = 2


class Screen:
    """Prints lines, tables and fault reports to a stream, which is stdout by default."""

    def __init__(self, stream: IO[str] | None = None, has_colour: bool = True) -> None:
        if stream is None:
            stream = sys.stdout
        self.console = _new_console(stream)
        if not (has_colour and self.console.is_terminal):
            self.console = _new_console(stream, width=_PIPED_WIDTH, is_terminal=False)

    def line(self, text: str | None = "", style: str = "", indent: int = _INDENT) -> None:
        """Print an indented line in one of rich's styles. "" prints an empty line, and None prints nothing."""
        from rich.text import Text

        if text is None:
            return
        line = wording.printable(text)
        if text:
            line = " " * indent + line
        self.console.print(Text(line, style=style), soft_wrap=True)

    def title(self, text: str, style: str = "bold") -> None:
        """Print a line that is not indented."""
        self.line(text, style, indent=0)

    def table(self, header: Sequence[str], rows: Iterable[Sequence[str]], numeric: range = range(0)) -> None:
        """Print an indented table. The columns whose indices are in `numeric` are aligned to the right."""
        from rich.padding import Padding
        from rich.table import Table
        from rich.text import Text

        table = Table(box=None, pad_edge=False, header_style="dim")
        for index, name in enumerate(header):
            if index in numeric:
                table.add_column(wording.printable(name), justify="right", overflow="fold")
            else:
                table.add_column(wording.printable(name), justify="left", overflow="fold")
        for row in rows:
            cells = [Text(wording.printable(cell)) for cell in row]
            table.add_row(*cells)

        # rich fills every line with spaces up to the table's width. Capture its output to remove them.
        with self.console.capture() as captured:
            self.console.print(Padding(table, (0, 0, 0, _INDENT), expand=False))
        lines = [line.rstrip() + "\n" for line in captured.get().splitlines()]
        self.console.file.write("".join(lines))

    def fault(self, fault: Fault, ranks: bool = False) -> None:
        """Print a fault's report. `ranks` says that the job has several ranks, so that the rank is named."""
        self.title(wording.headline(fault, ranks), "bold red")
        place, *others = fault_report.paragraphs(fault)
        self._parts(place)
        for paragraph in others:
            if paragraph:
                self.line()
                self._parts(paragraph)

    def _parts(self, parts: Sequence[fault_report.Part]) -> None:
        for part in parts:
            if isinstance(part, fault_report.Line):
                self.line(part.text, part.style)
            else:
                self.table(part.header, part.rows, part.numeric)


def _new_console(stream: IO[str], width: int | None = None, is_terminal: bool | None = None) -> Console:
    """Make a console. With `is_terminal` None, rich finds that out from the stream and the environment."""
    _import_rich()
    from rich.console import Console

    return Console(
        file=stream,
        width=width,
        force_terminal=is_terminal,
        force_jupyter=False,
        highlight=False,
        markup=False,
        emoji=False,
    )


@functools.lru_cache(maxsize=None)
def _import_rich() -> None:
    """Import rich, and keep the program's random stream. The import draws a number from Python's `random`."""
    state = random.getstate()
    try:
        importlib.import_module("rich.console")
    finally:
        random.setstate(state)


def announce(fault: Fault, ranks: bool) -> None:
    """Print a fault's report on stderr, from inside a run. A closed stream must not end that run."""
    with contextlib.suppress(OSError, ValueError):
        screen = Screen(sys.stderr)
        screen.line()
        screen.fault(fault, ranks)
        screen.line()


def progress(items: Sequence[T], description: str) -> Iterator[T]:
    """Iterate over the items, with a progress bar if stderr is a terminal."""
    _import_rich()
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    if console.is_terminal:
        yield from track(items, description, console=console, transient=True)
    else:
        yield from items
