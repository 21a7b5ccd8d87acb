"""Where a run's files go. The ranks of one job share a folder; two jobs never do."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import os
import secrets
import time
from pathlib import Path
from typing import BinaryIO

DEFAULT_OUT_DIR = "nanwatch_runs"
JOB_VARIABLE = "NANWATCH_JOB"
START_VARIABLE = "NANWATCH_START"
NOTIFY_VARIABLE = "NANWATCH_NOTIFY"  # a file in which `nanwatch run` learns what its child watches, and where
_SCHEDULER_IDS = ("PADDLE_JOB_ID", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT", "PBS_JOBID", "LSB_JOBID")


def default_out_dir() -> Path:
    return from_start(os.environ.get("NANWATCH_OUT_DIR") or os.environ.get("NANWATCH_DIR") or DEFAULT_OUT_DIR)


def from_start(path: str) -> Path:
    """Hydra and PaddleX change the working directory, and files belong where the user started `nanwatch run`."""
    return Path(os.environ.get(START_VARIABLE, ""), os.path.expanduser(path.strip()))


def _number(variable: str, default: int) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdigit() else default


def rank() -> int:
    return _number("PADDLE_TRAINER_ID", 0)


def world_size() -> int:
    return _number("PADDLE_TRAINERS_NUM", 1)


def job_name() -> str | None:
    """A name that all ranks of this job arrive at without talking to each other; None for a lone process."""
    if world_size() < 2:
        return None
    if os.environ.get(JOB_VARIABLE):
        return os.environ[JOB_VARIABLE]
    endpoints = os.environ.get("PADDLE_TRAINER_ENDPOINTS", "")
    marks = [endpoints, *(os.environ.get(name, "") for name in ("PADDLE_MASTER", *_SCHEDULER_IDS))]
    if len({endpoint.rpartition(":")[0] for endpoint in endpoints.split(",")}) == 1 and "PADDLE_LOG_DIR" in os.environ:
        marks.append(str(os.getppid()))  # one launcher started them all
    return "job-" + hashlib.sha256("|".join(marks).encode()).hexdigest()[:10]


def notify(event: str, detail: str = "") -> None:
    """Tell `nanwatch run`, if this process runs under it."""
    if os.environ.get(NOTIFY_VARIABLE):
        with contextlib.suppress(OSError), open(os.environ[NOTIFY_VARIABLE], "a", encoding="ascii") as file:
            file.write(json.dumps([os.getpid(), event, detail]) + "\n")


def create_private(path: Path) -> BinaryIO:
    """A new file that only its owner can read."""
    return os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0), 0o600), "r+b")


def new_folder(parent: Path, name: str) -> Path:
    """A folder that only its owner can enter, named `name` or, if that is taken, `name-2` and so on."""
    parent.mkdir(parents=True, exist_ok=True)
    path = parent / name
    for number in itertools.count(2):
        with contextlib.suppress(FileExistsError):
            path.mkdir(mode=0o700)
            break
        path = parent / f"{name}-{number}"
    return path


class RunFolder:
    def __init__(self, out_dir: Path) -> None:
        self.out_dir = out_dir
        self._ours_to_remove = [folder for folder in (out_dir, *out_dir.parents) if not os.path.exists(folder)]
        if out_dir.name == DEFAULT_OUT_DIR and not self._ours_to_remove:
            self._ours_to_remove = [out_dir]  # another rank may have made it
        self._files = itertools.count()
        job = job_name()
        if job is None:
            self.path = out_dir / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
        else:  # a restarted job has the same name, and finds its earlier journal there
            attempts = (out_dir / (job if number == 1 else f"{job}-{number}") for number in itertools.count(1))
            self.path = next(path for path in attempts if not os.path.exists(path / f"rank{rank()}-0.journal"))

    def create(self, suffix: str) -> tuple[Path, BinaryIO]:
        """A new file of this rank's."""
        for attempt in itertools.count():
            path = self.path / f"rank{rank()}-{next(self._files)}{suffix}"
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                return path, create_private(path)
            except (FileExistsError, FileNotFoundError):  # another process took the name, or tidied the folder away
                if attempt > 20:
                    raise
        raise AssertionError

    def tidy(self) -> None:
        with contextlib.suppress(OSError):
            self.path.rmdir()
        with contextlib.suppress(OSError):
            for folder in self._ours_to_remove:
                folder.rmdir()
