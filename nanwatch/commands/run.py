"""`nanwatch run` runs a script under watch, and reports if it dies."""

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
from typing import Any, NamedTuple

from .. import settings
from ..auditing.data import LARGEST, LEVELS
from ..auditing.request import Request
from ..errors import UnreadableFile
from ..messages import say
from ..options import TEXT_OPTIONS, Declaration, Options, Switch
from ..report.notices import tell
from ..report.postmortem import EXIT_SUFFIX
from ..report.postmortem_console import announce_postmortem
from ..storage import folder
from ..storage.journal import read_journal
from .supervisor import exit_like, supervise

_BOOTSTRAP_FOLDER = Path(__file__).with_name("bootstrap")


class _Notice(NamedTuple):
    """Holds what a process under this command has sent with `folder.notify`."""

    pid: int
    event: str  # "watch", "off", "static", "audit" or "journal"
    detail: str  # the path, for "journal"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (script | -m module) [arguments ...]"
    for declaration in TEXT_OPTIONS.values():
        _add_flag(parser, declaration)
    parser.add_argument(
        "--audit", choices=list(LARGEST), help="find what would overflow in this type, in the first steps"
    )
    parser.add_argument("--audit-level", choices=LEVELS, help="the level of mixed precision to audit (default: O1)")
    parser.add_argument("--audit-steps", type=int, metavar="N", help="how many steps to audit (default: 5)")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    parser.add_argument(
        "script", nargs=argparse.REMAINDER, help="the script and its arguments; put nanwatch's options before it"
    )


def _add_flag(parser: argparse.ArgumentParser, declaration: Declaration) -> None:
    """Add the flag for an option. A flag that is left out has the value None, and sets nothing."""
    words = declaration.name.replace("_", "-")
    flag = f"--{words}"
    arguments = declaration.kind.flag_arguments()
    if isinstance(declaration.kind, Switch):  # its flag sets the opposite of the default
        arguments["const"] = not declaration.default
        if declaration.default:
            flag = f"--no-{words}"
    parser.add_argument(flag, dest=declaration.name, default=None, help=declaration.flag_help, **arguments)


def main(args: argparse.Namespace) -> int:
    keywords = _keywords_in(args)
    audit = _audit_request(args)
    command = _python_command(args.module, args.script)
    if settings.keywords_for({}) is None:  # nanwatch is switched off
        child = supervise(command, dict(os.environ))
        return exit_like(child)

    with tempfile.TemporaryDirectory(prefix="nanwatch-") as scratch:
        notice_file = Path(scratch, "journals")
        notice_file.touch()
        environment = _child_environment(keywords, notice_file)
        if audit is not None:
            environment.update(audit.environment())
        child = supervise(command, environment)
        notices = _read_notices(notice_file)
    _report_deaths(notices, child)
    _report_if_unwatched(notices, child)
    if audit is not None and not any(notice.event == "audit" for notice in notices):
        tell("nothing was audited: the script called no layer that has parameters, in dynamic-graph mode.")
    return exit_like(child)


def _keywords_in(args: argparse.Namespace) -> dict[str, Any]:
    """Return the keywords that the flags set."""
    keywords = {}
    for name in TEXT_OPTIONS:
        value = getattr(args, name)
        if value is not None:
            keywords[name] = value
    Options(**keywords)  # raises for a wrong value, before the script has started
    return keywords


def _audit_request(args: argparse.Namespace) -> Request | None:
    """Return what the flags of the audit ask for, or None if there is no audit."""
    if args.audit is None:
        if args.audit_level is not None or args.audit_steps is not None:
            raise ValueError("--audit-level and --audit-steps need --audit, as in --audit float16")
        return None
    request = Request(args.audit)
    if args.audit_level is not None:
        request = request._replace(level=args.audit_level)
    if args.audit_steps is not None:
        request = request._replace(steps=args.audit_steps)
    if request.steps < 1:
        raise ValueError(f"--audit-steps must be at least 1, not {request.steps}")
    return request


def _python_command(module_args: list[str] | None, script_args: list[str]) -> list[str]:
    """Return the command that runs the user's module or script."""
    if module_args:
        # If a module's arguments include "--", argparse puts those from there on into `script_args`.
        return [sys.executable, "-m", *module_args, *script_args]
    if script_args and script_args[0] == "--":
        script_args = script_args[1:]
    if not script_args:
        raise ValueError("name the script to run")
    if not os.path.exists(script_args[0]):
        raise UnreadableFile(f"{script_args[0]}: no such file")
    return [sys.executable, *script_args]


def _child_environment(keywords: dict[str, Any], notice_file: Path) -> dict[str, str]:
    """Return the environment in which every Python process starts nanwatch, with these keywords."""
    python_path = [str(_BOOTSTRAP_FOLDER)]
    if os.environ.get("PYTHONPATH"):
        python_path.append(os.environ["PYTHONPATH"])
    job_name = folder.job_name()
    if job_name is None:
        job_name = ""
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(python_path),
        settings.FLAGS_VARIABLE: json.dumps(keywords),
        folder.NOTIFY_VARIABLE: str(notice_file),
        folder.JOB_VARIABLE: job_name,
        folder.START_VARIABLE: os.getcwd(),
    }


def _read_notices(notice_file: Path) -> list[_Notice]:
    """Return the complete notices in the file. A process that died may have left half a line at the end."""
    complete_lines = notice_file.read_text(encoding="ascii").split("\n")[:-1]
    return [_Notice(*json.loads(line)) for line in complete_lines]


def _report_deaths(notices: list[_Notice], child: subprocess.Popen) -> None:
    """If the child failed, print the post-mortem of each run in which a process died.

    A process that ended through Python has printed its own report, and its journal says that it ended.
    """
    if child.returncode == 0:
        return
    run_folders = []
    for notice in notices:
        if notice.event != "journal":
            continue
        journal = Path(notice.detail)
        if not _is_unfinished(journal):
            continue
        if journal.parent not in run_folders:
            run_folders.append(journal.parent)
        if notice.pid == child.pid and child.returncode < 0:
            _record_signal(journal, -child.returncode)
    for run_folder in run_folders:
        announce_postmortem(run_folder)


def _is_unfinished(journal: Path) -> bool:
    """Return whether a journal can be read, and does not say how its process ended."""
    try:
        return read_journal(journal).note.ended is None
    except (UnreadableFile, OSError, ValueError):
        return False


def _record_signal(journal: Path, signal_number: int) -> None:
    """Write the name of the signal that killed a process next to its journal, for the post-mortem."""
    with contextlib.suppress(OSError, ValueError):
        signal_name = signal.Signals(signal_number).name
        journal.with_suffix(EXIT_SUFFIX).write_text(signal_name)


def _report_if_unwatched(notices: list[_Notice], child: subprocess.Popen) -> None:
    """Tell the user if the training was not watched. No output must mean a healthy run, not an unchecked one."""
    events = {notice.event for notice in notices}
    if events.isdisjoint({"watch", "off", "static"}) and child.returncode >= 0:
        tell(say("run.nothing"))
