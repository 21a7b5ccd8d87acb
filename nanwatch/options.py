"""Declares the keywords of `attach`.

To add a keyword, add a field to `Options` and a row to docs/attach.md. The signature and the docstring of `attach`, the
flag of `nanwatch run`, the `NANWATCH_<KEYWORD>` variable and the YAML key are all made from that field.
"""

from __future__ import annotations

import dataclasses
import difflib
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Iterable, Sequence, Union

from .core import switches
from .fault import Fault
from .storage.folder import default_out_dir, from_start

ACTIONS = ("raise", "warn", "skip", "rollback")  # what can be done about a fault
Policy = Union[str, Callable[[Fault], str]]  # an action, or a callable that chooses one

_DEFAULT_SNAPSHOT_LIMIT = 512 * 1024 * 1024
_MIN_SIMILARITY = 0.5  # of a misspelt word to the word that is suggested for it
_QUOTES_AND_SEPARATORS = re.compile(r"""["',;，；、]""")
# Matches brackets around a whole list. The brackets inside a pattern, as in "block[01].best", come in pairs.
_LIST_IN_BRACKETS = re.compile(r"\[([^][]|\[[^][]*\])*\]|\(.*\)|\{.*\}", re.DOTALL)


def nearest(word: object, choices: Iterable[str]) -> str | None:
    """Return the choice that is most like `word`, in any letter case, or None if no choice is like it."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(str(word).lower(), by_lower_case, n=1, cutoff=_MIN_SIMILARITY)
    if not matches:
        return None
    return by_lower_case[matches[0]]


def suggestion(word: object, choices: Iterable[str]) -> str:
    """Return a "Did you mean" question for the end of an error message, or "" if no choice is like `word`."""
    match = nearest(word, choices)
    if match is None:
        return ""
    return f". Did you mean {match!r}?"


def parse_switch(name: str, value: object) -> bool:
    """Read a word for on or off. `name` is what the error message calls the value."""
    is_on = switches.meaning_of(value)
    if is_on is None:
        hint = suggestion(value, ("true", "false"))
        raise ValueError(f"{name} must be true or false, not {value!r}{hint}")
    return is_on


def split_patterns(text: str) -> list[str]:
    """Split a list as people type one: with commas, semicolons or spaces, and with or without quotes and brackets."""
    words = _QUOTES_AND_SEPARATORS.sub(" ", text).strip()
    if _LIST_IN_BRACKETS.fullmatch(words):
        words = words[1:-1]
    return words.split()


def _one_of(alternatives: Sequence[str]) -> str:
    """Join two or more alternatives as in "a, b or c"."""
    return f"{', '.join(alternatives[:-1])} or {alternatives[-1]}"


class ValueKind:
    """Describes the values that an option takes: how they are checked, and how they are read from text."""

    def check(self, name: str, value: Any) -> Any:
        """Return the value to store in `Options`. Raise TypeError or ValueError if the value is wrong."""
        raise NotImplementedError

    def parse(self, name: str, value: Any) -> Any:
        """Convert the text of an environment variable, or a value from YAML. The result is checked afterwards."""
        if not isinstance(value, str):
            return value
        text = value.strip()
        if text.isdecimal():
            return int(text)
        return text.lower()

    def flag_arguments(self) -> dict[str, Any]:
        """Return the keywords with which argparse's `add_argument` reads such a value."""
        raise NotImplementedError


class Choice(ValueKind):
    """Takes one of a few words."""

    def __init__(self, *words: str, may_be_callable: bool = False) -> None:
        self._words = words
        self._may_be_callable = may_be_callable

    def check(self, name: str, value: Any) -> Any:
        if value in self._words:
            return value
        if self._may_be_callable and callable(value):
            return value
        alternatives = [repr(word) for word in self._words]
        if self._may_be_callable:
            alternatives.append("a callable")
        raise ValueError(f"{name} must be {_one_of(alternatives)}, not {value!r}{suggestion(value, self._words)}")

    def flag_arguments(self) -> dict[str, Any]:
        return {"type": str.lower, "metavar": "|".join(self._words)}


class Count(ValueKind):
    """Takes a whole number, 0 or more. `metavar` stands for the number in `nanwatch run --help`."""

    def __init__(self, metavar: str = "N") -> None:
        self._metavar = metavar

    def check(self, name: str, value: Any) -> Any:
        if isinstance(value, bool) or not isinstance(value, int) or value < 0:
            raise ValueError(f"{name} must be a whole number, 0 or more, not {value!r}")
        return value

    def flag_arguments(self) -> dict[str, Any]:
        return {"type": int, "metavar": self._metavar}


class Switch(ValueKind):
    """Takes True or False. Its flag is `--no-<name>` if the option is on by default, and `--<name>` if it is off."""

    def check(self, name: str, value: Any) -> Any:
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, not {value!r}")
        return value

    def parse(self, name: str, value: Any) -> Any:
        return parse_switch(name, value)

    def flag_arguments(self) -> dict[str, Any]:
        return {"action": "store_const"}


class Folder(ValueKind):
    """Takes the path of a folder."""

    def check(self, name: str, value: Any) -> Any:
        if not isinstance(value, (str, os.PathLike)):
            raise TypeError(f"{name} must be a path, not {type(value).__name__}")
        return value

    def parse(self, name: str, value: Any) -> Any:
        if isinstance(value, str):
            return from_start(value)
        return value

    def flag_arguments(self) -> dict[str, Any]:
        return {"type": os.path.abspath}


class Patterns(ValueKind):
    """Takes one `fnmatch` pattern or a list of them, and stores a tuple."""

    def check(self, name: str, value: Any) -> Any:
        patterns = value
        if isinstance(value, str):
            patterns = [value]
        is_collection = isinstance(patterns, (list, tuple, set, frozenset))
        if not is_collection or any(type(pattern) is not str for pattern in patterns):
            raise TypeError(f"{name} must be a list of names or patterns, not {value!r}")
        return tuple(patterns)

    def parse(self, name: str, value: Any) -> Any:
        if isinstance(value, str):
            return split_patterns(value)
        return list(value)

    def flag_arguments(self) -> dict[str, Any]:
        return {"action": "extend", "type": split_patterns, "metavar": "PATTERN"}


class ScalarWriter(ValueKind):
    """Takes an object that logs numbers, such as VisualDL's `LogWriter`."""

    def check(self, name: str, value: Any) -> Any:
        if not callable(getattr(value, "add_scalar", None)):
            raise TypeError(
                f"{name} must have add_scalar(tag, value, step), but a {type(value).__name__} does not have it"
            )
        return value


class Function(ValueKind):
    """Takes any callable."""

    def check(self, name: str, value: Any) -> Any:
        if not callable(value):
            raise TypeError(f"{name} must be a callable, not {type(value).__name__}")
        return value


@dataclass(frozen=True)
class Declaration:
    """Holds all that is declared of one option. `option` explains the fields."""

    name: str
    annotation: str
    default: Any
    kind: ValueKind
    help: str
    flag_help: str | None
    in_code_only: bool


def option(
    *, default: Any, kind: ValueKind, help: str, flag_help: str | None = None, in_code_only: bool = False
) -> Any:
    """Declare a field of `Options`.

    Args:
        default: The value when the option is set nowhere. If it is None, the user may pass None too.
        kind: Checks the value, and reads it from text.
        help: The option's line in the docstring of `attach`.
        flag_help: The option's line in `nanwatch run --help`, if it has a flag.
        in_code_only: True for a value that cannot be written as text. It has no flag, variable or YAML key.
    """
    metadata = {"kind": kind, "help": help, "flag_help": flag_help, "in_code_only": in_code_only}
    return dataclasses.field(default=default, metadata=metadata)


_QUOTED_ACTIONS = ", ".join(f'"{action}"' for action in ACTIONS)


@dataclass(frozen=True)
class Options:
    """Holds the options of one watch. Raises TypeError or ValueError for a wrong value."""

    level: str = option(
        default="layer",
        kind=Choice("step", "layer", "op"),
        help='"step" checks the loss, gradients and state; "layer" also each layer\'s outputs; "op" records every op.',
        flag_help="step checks the loss, gradients and state; layer (default) also layer outputs; op records every op",
    )
    on_fault: Policy = option(
        default="raise",
        kind=Choice(*ACTIONS, may_be_callable=True),
        help=f"{_QUOTED_ACTIONS}, or a callable that is given the Fault and returns one of them.",
        flag_help="what to do about a fault (default: raise, which stops the run)",
    )
    out_dir: str | os.PathLike | None = option(
        default=None,
        kind=Folder(),
        help="Where files go; `$NANWATCH_DIR` or `./nanwatch_runs` by default. A healthy run leaves none.",
        flag_help="where files go (default: $NANWATCH_DIR or ./nanwatch_runs)",
    )
    max_skips: int = option(
        default=10,
        kind=Count(),
        help="How many steps in a row may be skipped before the run is stopped after all.",
        flag_help="how many steps in a row may be skipped before the run stops (default: 10)",
    )
    max_rollbacks: int = option(
        default=3,
        kind=Count(),
        help="How many rollbacks are allowed before the run is stopped after all.",
        flag_help="how many rollbacks are allowed before the run stops (default: 3)",
    )
    snapshot_limit: int | None = option(
        default=None,
        kind=Count("BYTES"),
        help='The most bytes of host memory for known-good snapshots: 512 MiB, or under "rollback" what they need.',
        flag_help="host memory for snapshots; 0 keeps none (default: 512 MiB, or what rollback needs)",
    )
    bundle_data: bool = option(
        default=True,
        kind=Switch(),
        help="False keeps the batch and the op's real inputs out of bundles.",
        flag_help="keep the batch and the op's real inputs out of a fault's folder",
    )
    bundle_limit: int = option(
        default=256 * 1024 * 1024,
        kind=Count("BYTES"),
        help="The most bytes of tensors that one bundle holds.",
        flag_help="the most bytes of tensors in one fault's folder (default: 256 MiB)",
    )
    allow: Sequence[str] = option(
        default=(),
        kind=Patterns(),
        help="Patterns for the buffers, layers and keys of the model's output that may hold NaN or Inf.",
        flag_help="a buffer, layer or output key that may hold NaN or Inf; can be repeated",
    )
    stop_at: str = option(
        default="auto",
        kind=Choice("auto", "backward", "update"),
        help='Where a stop is raised: "backward", or "update", which keeps a GPU busy. "auto" is "update" on a GPU.',
        flag_help="where a stop is raised (default: auto, which is update on a GPU and backward elsewhere)",
    )
    on_eval_fault: Policy | None = option(
        default=None,
        kind=Choice("raise", "warn", may_be_callable=True),
        help='The policy in evaluation: "raise", "warn" or a callable. None follows `on_fault`.',
        flag_help="what to do about a fault in evaluation (default: as --on-fault)",
    )
    rescue: bool = option(
        default=True,
        kind=Switch(),
        help="When a stop or a crash ends the process, save the finite state in the run's folder.",
        flag_help="save no rescue checkpoint after a stop or a crash",
    )
    writer: Any = option(
        default=None,
        kind=ScalarWriter(),
        help="Anything with `add_scalar(tag, value, step)`. It gets the loss scale, the peaks and the skips.",
        in_code_only=True,
    )
    describe_sample: Callable[[int], object] | None = option(
        default=None,
        kind=Function(),
        help="A callable from a sample's index in the training data set to the text that names it, such as its file.",
        in_code_only=True,
    )

    def __post_init__(self) -> None:
        for declaration in DECLARATIONS:
            value = getattr(self, declaration.name)
            if value is None and declaration.default is None:
                continue
            checked_value = declaration.kind.check(declaration.name, value)
            object.__setattr__(self, declaration.name, checked_value)  # the way to write to a frozen dataclass
        if self.on_fault == "rollback" and self.snapshot_limit == 0:
            raise ValueError('on_fault="rollback" needs snapshots, but snapshot_limit is 0')

    @property
    def may_skip(self) -> bool:
        """Whether a fault in training can end in a skipped step."""
        return self.on_fault not in ("raise", "warn")

    @property
    def may_roll_back(self) -> bool:
        return self.on_fault == "rollback" or callable(self.on_fault)

    @property
    def snapshot_bytes(self) -> float:
        """The most bytes that the snapshots may take."""
        if self.snapshot_limit is not None:
            return self.snapshot_limit
        if self.on_fault == "rollback":
            return math.inf
        return _DEFAULT_SNAPSHOT_LIMIT

    @property
    def may_pass_evaluation(self) -> bool:
        """Whether the run can go on after a fault in evaluation, by `on_eval_fault` or else by a skip."""
        if self.on_eval_fault is None:
            return self.may_skip
        return self.on_eval_fault != "raise"

    def folder(self) -> Path:
        """Return the absolute path of the folder for the run's files."""
        out_dir = self.out_dir
        if out_dir is None:
            out_dir = default_out_dir()
        return Path(os.path.abspath(os.path.expanduser(out_dir)))

    def policy_for(self, fault: Fault) -> Policy:
        """Return the policy that applies to a fault: that for training, or that for evaluation."""
        if fault.training or self.on_eval_fault is None:
            return self.on_fault
        return self.on_eval_fault

    def action_for(self, fault: Fault) -> str:
        """Return one of ACTIONS for a fault. If the policy is the user's callable, this calls it."""
        policy = self.policy_for(fault)
        if not callable(policy):
            return policy
        action = policy(fault)
        if action in ACTIONS:
            return action
        if policy is self.on_fault:
            name = "on_fault"
        else:
            name = "on_eval_fault"
        alternatives = [repr(each) for each in ACTIONS]
        raise ValueError(f"the {name} callable must return {_one_of(alternatives)}, not {action!r}")


DECLARATIONS = tuple(
    Declaration(name=field.name, annotation=str(field.type), default=field.default, **field.metadata)
    for field in dataclasses.fields(Options)
)

# The options that have a flag, a variable and a YAML key, by name.
TEXT_OPTIONS = {declaration.name: declaration for declaration in DECLARATIONS if not declaration.in_code_only}
