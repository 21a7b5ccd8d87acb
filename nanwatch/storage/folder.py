"""Decides where a run's files go, and creates them. The ranks of one job share a folder, and two jobs never do."""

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

# The environment variables that `nanwatch run` sets for its child.
JOB_VARIABLE = "NANWATCH_JOB"  # the name of the job
START_VARIABLE = "NANWATCH_START"  # the working directory in which the user started it
NOTIFY_VARIABLE = "NANWATCH_NOTIFY"  # a file in which it learns what its child watches, and where

# The variables of launchers and schedulers whose values are the same on all ranks of one job.
_JOB_ID_VARIABLES = (
    "PADDLE_MASTER",
    "PADDLE_JOB_ID",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "SLURM_RESTART_COUNT",
    "PBS_JOBID",
    "LSB_JOBID",
)
_JOB_DIGEST_LENGTH = 10
_MAX_CREATE_RETRIES = 21


def default_out_dir() -> Path:
    """Return the folder for runs if the user passes none."""
    for variable in ("NANWATCH_OUT_DIR", "NANWATCH_DIR"):
        if os.environ.get(variable):
            return from_start(os.environ[variable])
    return from_start(DEFAULT_OUT_DIR)


def from_start(path: str) -> Path:
    """Resolve a path from where the user started `nanwatch run`. Hydra and PaddleX change the working directory."""
    start = os.environ.get(START_VARIABLE, "")
    return Path(start, os.path.expanduser(path.strip()))


def rank() -> int:
    """Return this process's rank, as Paddle's launcher gave it."""
    return _integer_variable("PADDLE_TRAINER_ID", default=0)


def world_size() -> int:
    """Return the number of ranks in this job."""
    return _integer_variable("PADDLE_TRAINERS_NUM", default=1)


def _integer_variable(name: str, default: int) -> int:
    text = os.environ.get(name, "")
    if text.isdigit():
        return int(text)
    return default


def job_name() -> str | None:
    """Return a name that all ranks of this job compute alike, without communication. A single process has none."""
    if world_size() < 2:
        return None
    if os.environ.get(JOB_VARIABLE):
        return os.environ[JOB_VARIABLE]

    endpoints = os.environ.get("PADDLE_TRAINER_ENDPOINTS", "")
    shared_values = [endpoints]
    shared_values += [os.environ.get(name, "") for name in _JOB_ID_VARIABLES]
    hosts = {endpoint.rpartition(":")[0] for endpoint in endpoints.split(",")}
    has_one_launcher = len(hosts) == 1 and "PADDLE_LOG_DIR" in os.environ
    if has_one_launcher:
        shared_values.append(str(os.getppid()))
    digest = hashlib.sha256("|".join(shared_values).encode()).hexdigest()
    return f"job-{digest[:_JOB_DIGEST_LENGTH]}"


def notify(event: str, detail: str = "") -> None:
    """Send an event to `nanwatch run`, if this process runs under it."""
    path = os.environ.get(NOTIFY_VARIABLE)
    if not path:
        return
    with contextlib.suppress(OSError), open(path, "a", encoding="ascii") as file:
        file.write(json.dumps([os.getpid(), event, detail]) + "\n")


def create_private(path: Path) -> BinaryIO:
    """Create and open a file that only its owner can read. Raise FileExistsError if the name is taken."""
    flags = os.O_RDWR | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)  # only Windows has the last
    descriptor = os.open(path, flags, 0o600)
    return os.fdopen(descriptor, "r+b")


def new_folder(parent: Path, name: str) -> Path:
    """Create a folder that only its owner can enter. If `name` is taken, use `name-2`, `name-3` and so on."""
    parent.mkdir(parents=True, exist_ok=True)
    number = 1
    while True:
        path = parent / _numbered(name, number)
        try:
            path.mkdir(mode=0o700)
            return path
        except FileExistsError:
            number += 1


def _numbered(name: str, number: int) -> str:
    if number == 1:
        return name
    return f"{name}-{number}"


class RunFolder:
    """Names this run's folder inside `out_dir`. The folder is created with its first file."""

    def __init__(self, out_dir: Path) -> None:
        self.out_dir = out_dir
        self._removable_parents = _folders_of_our_own(out_dir)
        self._file_numbers = itertools.count()
        self.path = _choose_run_path(out_dir)

    def create(self, suffix: str) -> tuple[Path, BinaryIO]:
        """Create a file for this rank, and return its path and the open file."""
        for _ in range(_MAX_CREATE_RETRIES):
            # Another process may take the name, or remove the empty folder, at the same time.
            with contextlib.suppress(FileExistsError, FileNotFoundError):
                return self._create_next(suffix)
        return self._create_next(suffix)

    def _create_next(self, suffix: str) -> tuple[Path, BinaryIO]:
        path = self.path / f"rank{rank()}-{next(self._file_numbers)}{suffix}"
        self.path.mkdir(parents=True, exist_ok=True)
        return path, create_private(path)

    def tidy(self) -> None:
        """Remove the run's folder, and the folders that nanwatch made around it, as far as they are empty."""
        with contextlib.suppress(OSError):
            self.path.rmdir()
        with contextlib.suppress(OSError):
            for folder in self._removable_parents:
                folder.rmdir()


def _folders_of_our_own(out_dir: Path) -> list[Path]:
    """Return `out_dir` and its parents, innermost first, as far as they exist only for nanwatch."""
    missing = [folder for folder in (out_dir, *out_dir.parents) if not os.path.exists(folder)]
    if not missing and out_dir.name == DEFAULT_OUT_DIR:
        return [out_dir]  # another rank may have made it
    return missing


def _choose_run_path(out_dir: Path) -> Path:
    job = job_name()
    if job is None:
        started = time.strftime("%Y%m%d-%H%M%S")
        return out_dir / f"{started}-{secrets.token_hex(3)}"
    # A restarted job has the same name as before. It skips each folder that has a journal of this rank.
    number = 1
    while os.path.exists(out_dir / _numbered(job, number) / f"rank{rank()}-0.journal"):
        number += 1
    return out_dir / _numbered(job, number)
