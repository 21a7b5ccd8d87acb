"""The keywords of `attach`."""

from __future__ import annotations

import difflib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Iterable, Sequence, Union

from .fault import Fault
from .storage.folder import default_out_dir

LEVELS = ("step", "layer", "op")
ACTIONS = ("raise", "warn", "skip")
EVAL_ACTIONS = ("raise", "warn")
STOPS = ("backward", "update")
Policy = Union[str, Callable[[Fault], str]]


def nearest(word: object, choices: Iterable[str]) -> str | None:
    by_lower = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(str(word).lower(), by_lower, 1, cutoff=0.5)
    return by_lower[matches[0]] if matches else None


def suggestion(word: object, choices: Iterable[str]) -> str:
    """For the end of an error message."""
    match = nearest(word, choices)
    return f". Did you mean {match!r}?" if match else ""


def _check_choice(name: str, value: object, choices: Sequence[str], may_be_callable: bool = False) -> None:
    if value not in choices and not (may_be_callable and callable(value)):
        *others, last = [*map(repr, choices), *(["a callable"] if may_be_callable else [])]
        raise ValueError(f"{name} must be {', '.join(others)} or {last}, not {value!r}{suggestion(value, choices)}")


@dataclass(frozen=True)
class Options:
    level: str = "layer"
    on_fault: Policy = "raise"
    out_dir: str | os.PathLike | None = None
    max_skips: int = 10
    bundle_data: bool = True
    bundle_limit: int = 256 << 20
    allow: Sequence[str] = ()
    stop_at: str | None = None  # None: at the update on a GPU, unless the program reads a value before that
    on_eval_fault: Policy | None = None
    rescue: bool = True
    writer: Any = None

    def __post_init__(self) -> None:
        _check_choice("level", self.level, LEVELS)
        _check_choice("on_fault", self.on_fault, ACTIONS, may_be_callable=True)
        if self.on_eval_fault is not None:
            _check_choice("on_eval_fault", self.on_eval_fault, EVAL_ACTIONS, may_be_callable=True)
        if self.stop_at is not None:
            _check_choice("stop_at", self.stop_at, STOPS)
        if self.out_dir is not None and not isinstance(self.out_dir, (str, os.PathLike)):
            raise TypeError(f"out_dir must be a path, not {type(self.out_dir).__name__}")
        for name in ("bundle_data", "rescue"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}")
        if self.writer is not None and not callable(getattr(self.writer, "add_scalar", None)):
            raise TypeError(
                f"writer must have add_scalar(tag, value, step), and a {type(self.writer).__name__} has not"
            )
        patterns = [self.allow] if isinstance(self.allow, str) else self.allow
        if not isinstance(patterns, (list, tuple, set, frozenset)) or not all(type(each) is str for each in patterns):
            raise TypeError(f"allow must be a list of names or patterns, not {self.allow!r}")
        object.__setattr__(self, "allow", tuple(patterns))
        for name in ("max_skips", "bundle_limit"):
            number = getattr(self, name)
            if isinstance(number, bool) or not isinstance(number, int) or number < 0:
                raise ValueError(f"{name} must be a whole number, 0 or more, not {number!r}")

    @property
    def may_skip(self) -> bool:
        return self.on_fault == "skip" or callable(self.on_fault)

    @property
    def may_pass_evaluation(self) -> bool:
        return self.may_skip if self.on_eval_fault is None else self.on_eval_fault != "raise"

    def folder(self) -> Path:
        return Path(os.path.abspath(os.path.expanduser(default_out_dir() if self.out_dir is None else self.out_dir)))

    def policy_for(self, fault: Fault) -> Policy:
        return self.on_fault if fault.training or self.on_eval_fault is None else self.on_eval_fault

    def action_for(self, fault: Fault) -> str:
        policy = self.policy_for(fault)
        action = policy(fault) if callable(policy) else policy
        if action not in ACTIONS:
            name = "on_fault" if policy is self.on_fault else "on_eval_fault"
            raise ValueError(f"the {name} callable must return 'raise', 'warn' or 'skip', not {action!r}")
        return action
