"""`nanwatch run`: runs a script under watch, and reports if it dies."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from .. import settings
from ..errors import UnreadableFile
from ..messages import say
from ..options import TEXT_OPTIONS, Declaration, Options, Switch
from ..report.notices import tell
from ..report.postmortem import EXIT_SUFFIX
from ..report.postmortem_console import announce_postmortem
from ..storage import folder
from ..storage.journal import read_journal
from .supervisor import exit_like, supervise


class _Notice(NamedTuple):
    pid: int
    event: str
    detail: str


def configure(parser: argparse.ArgumentParser) -> None:
    for declaration in TEXT_OPTIONS.values():
        _add_flag(parser, declaration)
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")


def _add_flag(parser: argparse.ArgumentParser, declaration: Declaration) -> None:
    """Add the flag for an option. A flag that is left out has the value None, and sets nothing."""
    words = declaration.name.replace("_", "-")
    if isinstance(declaration.kind, Switch):
        flag = f"--no-{words}"
    else:
        flag = f"--{words}"
    arguments = declaration.kind.flag_arguments()
    parser.add_argument(flag, dest=declaration.name, default=None, help=declaration.flag_help, **arguments)


def main(args: argparse.Namespace) -> int:
    keywords = {name: getattr(args, name) for name in TEXT_OPTIONS if getattr(args, name) is not None}
    Options(**keywords)
    script = args.script[1:] if args.script[:1] == ["--"] and not args.module else args.script
    if not args.module and not script:
        raise ValueError("name the script to run")
    if not args.module and not os.path.exists(script[0]):
        raise UnreadableFile(f"{script[0]}: no such file")
    command = [sys.executable, *(["-m", *args.module] if args.module else []), *script]
    if settings.keywords_for({}) is None:
        return exit_like(supervise(command, dict(os.environ)).returncode)

    with tempfile.TemporaryDirectory(prefix="nanwatch-") as scratch:
        notify = Path(scratch, "journals")
        notify.touch()
        paths = [str(Path(__file__).with_name("bootstrap")), *filter(None, [os.environ.get("PYTHONPATH")])]
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), settings.FLAGS_VARIABLE: json.dumps(keywords)}
        env.update({folder.NOTIFY_VARIABLE: str(notify), folder.JOB_VARIABLE: folder.job_name() or ""})
        env[folder.START_VARIABLE] = os.getcwd()
        child = supervise(command, env)
        notices = [_Notice(*json.loads(line)) for line in notify.read_text(encoding="ascii").split("\n")[:-1]]
    _report_deaths(notices, child)
    _say_what_was_not_watched({notice.event for notice in notices}, child)
    return exit_like(child.returncode)


def _report_deaths(notices: list[_Notice], child: subprocess.Popen) -> None:
    """A process that ended through Python has printed its own report."""
    runs: dict[Path, None] = {}
    for pid, path in [(notice.pid, Path(notice.detail)) for notice in notices if notice.event == "journal"]:
        with contextlib.suppress(UnreadableFile, OSError, ValueError):
            if read_journal(path).note.ended is not None:
                continue
            if child.returncode:
                runs[path.parent] = None
            if child.returncode < 0 and pid == child.pid:
                path.with_suffix(EXIT_SUFFIX).write_text(signal.Signals(-child.returncode).name)
    for run in runs:
        announce_postmortem(run)


def _say_what_was_not_watched(events: set[str], child: subprocess.Popen) -> None:
    """A silent end must mean a healthy run, and not one that nobody looked at."""
    if "static" in events:
        tell(say("run.static"))
    elif not events & {"watch", "off"} and child.returncode >= 0:
        tell(say("run.nothing"))
