"""The keywords of `attach`."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Union

from .fault import Fault
from .report.folder import default_out_dir

LEVELS = ("step", "layer", "op")
ACTIONS = ("raise", "warn", "skip")
Policy = Union[str, Callable[[Fault], str]]


@dataclass(frozen=True)
class Options:
    level: str = "layer"
    on_fault: Policy = "raise"
    out_dir: str | os.PathLike | None = None
    max_skips: int = 10
    bundle_data: bool = True
    bundle_limit: int = 256 << 20

    def __post_init__(self) -> None:
        if self.level not in LEVELS:
            raise ValueError(f"level must be 'step', 'layer' or 'op', not {self.level!r}")
        if not callable(self.on_fault) and self.on_fault not in ACTIONS:
            raise ValueError(f"on_fault must be 'raise', 'warn', 'skip' or a callable, not {self.on_fault!r}")
        if self.out_dir is not None and not isinstance(self.out_dir, (str, os.PathLike)):
            raise TypeError(f"out_dir must be a path, not {type(self.out_dir).__name__}")
        if not isinstance(self.bundle_data, bool):
            raise TypeError(f"bundle_data must be True or False, not {self.bundle_data!r}")
        for name in ("max_skips", "bundle_limit"):
            number = getattr(self, name)
            if isinstance(number, bool) or not isinstance(number, int) or number < 0:
                raise ValueError(f"{name} must be a whole number, 0 or more, not {number!r}")

    @property
    def may_skip(self) -> bool:
        return self.on_fault == "skip" or callable(self.on_fault)

    def folder(self) -> Path:
        return Path(os.path.abspath(os.path.expanduser(default_out_dir() if self.out_dir is None else self.out_dir)))

    def action_for(self, fault: Fault) -> str:
        action = self.on_fault(fault) if callable(self.on_fault) else self.on_fault
        if action not in ACTIONS:
            raise ValueError(f"the on_fault callable must return 'raise', 'warn' or 'skip', not {action!r}")
        return action
