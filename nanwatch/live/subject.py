"""Everything that is kept about one watched model."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import Any, Callable, Iterable

from ..diagnose.incident import Diagnosis
from ..framework import optimizers
from ..options import Options
from ..report.journal import PASS
from ..scan.readings import Counts
from ..watch import Watch
from .inventory import Inventory, LayerInfo
from .logbook import Logbook


class Subject:
    def __init__(self, model: Any, watch: Watch, environment: dict[str, str]) -> None:
        self.watch = watch
        self.options: Options = watch.options
        self.out_dir = self.options.folder()
        self.inventory = Inventory(model, self)
        names = list(dict.fromkeys(info.name for info in self.inventory.layers.values()))
        self.logbook = Logbook(names, type(model).__name__, environment)
        self.scans_layers = self.options.level != "step"

        self.optimizers: weakref.WeakSet = weakref.WeakSet()  # those whose state is checked
        self.adopts_optimizers = False  # a toolkit's, or those of a script under `nanwatch run`
        self.is_automatic = False
        self.position: Callable[[], dict[str, int]] = dict
        self.after_stop: Callable[[BaseException], None] | None = None

        # Learned as the run goes.
        self.calls = 0
        self.writes_to_inputs = self.draws_from_numpy = False
        self.snapshot_shapes: dict[Any, int] = {}
        self.usually_flagged: set[LayerInfo] = set()  # non-finite in a healthy step: masks, missing data
        self.explained: set[Any] = set()  # non-finite values that a replay has shown to be harmless
        self.tolerated: dict[Any, Counts] = {}  # the infinities that a tensor started with
        self.known_bad: set[Any] = set()  # poisoned under "warn", and reported
        self.excused = False  # a fault was let through, so the next update is expected to go wrong

        self.places: set[Any] = set()
        self.bundles = self.skips_in_a_row = 0
        self.gradients_are_stale = False  # left as they were at a stop, for the user to look at

    def add_optimizer(self, optimizer: Any) -> None:
        self.optimizers.add(optimizer)
        rate = optimizers.learning_rate(optimizer)
        self.logbook.learning_rate = self.logbook.learning_rate if rate is None else rate

    @property
    def is_ruined(self) -> bool:
        """Every later step is non-finite, and there is nothing more to learn from them."""
        return bool(self.known_bad) and any(
            item.name in self.known_bad and not item.fetch().stop_gradient for item in self.inventory.parameters
        )

    def is_new(self, key: Any, counts: Counts) -> bool:
        """Whether a tensor holds non-finite values beyond those that are accounted for."""
        usual = self.tolerated.get(key, (0, 0, 0))
        return key not in self.known_bad and bool(counts[0] or counts[1] > usual[1] or counts[2] > usual[2])


def set_pass(subjects: Iterable[Subject], running: int) -> None:
    for subject in subjects:
        subject.logbook.journal.now[PASS] = running


@dataclass
class Alarm:
    """A diagnosed fault, and what it takes to undo its step."""

    subject: Subject
    diagnosis: Diagnosis
    kind: str  # "backward", "forward", "evaluation", "weights" or "save"
    snapshots: list[Any] = field(default_factory=list)
    harmed_state: list[tuple[Subject, Any]] = field(default_factory=list)
    action: str | None = None
