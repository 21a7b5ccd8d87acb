"""Everything that is kept about one watched model."""

from __future__ import annotations

import math
import weakref
from collections import deque
from typing import TYPE_CHECKING, Callable, Hashable, Iterable

from ..capture.inventory import Inventory, LayerInfo
from ..framework.layers import Layer
from ..framework.optimizers import Optimizer, learning_rate
from ..framework.tensors import Tensor
from ..storage.journal import PASS, STEP
from ..watch import Watch
from .allowances import Allowances
from .bounds import Bound
from .history import History
from .loop import Loop
from .tally import Tally
from .weights import Change, ChangeKind

if TYPE_CHECKING:
    from .case import Case
    from .optimizers import WatchedOptimizer


class WatchedModel:
    """A model under watch: its options, its inventory and history, and what has happened to it."""

    def __init__(self, model: Layer, watch: Watch, environment: dict[str, str]) -> None:
        self.watch, self.options = watch, watch.options
        self.out_dir = self.options.folder()
        self.inventory = Inventory(model, scans_layers=self.options.level != "step")
        self.history = History(self.inventory, type(model).__name__, environment, self.options.writer)
        device = environment["device"]
        self.has_trusted_kernels = device == "cpu" or device.startswith("gpu")
        self.stops_at_first_read = self.options.stop_at is None and device.startswith("gpu")
        self.stops_late = self.options.stop_at == "update" or self.stops_at_first_read
        self.allowances = Allowances(self.options.allow)

        # Set by whoever attaches.
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # those whose state is checked at each update
        self.adopts_optimizers = False  # a toolkit's, or those of a script under `nanwatch run`
        self.is_automatic = False
        self.loop = Loop()
        self.after_stop: Callable[[BaseException], None] | None = None

        self.change: Change | None = Change(ChangeKind.BUILT, 0)  # to the weights, since they were last scanned
        self.pending: deque[Case] = deque()  # sealed, and not yet judged
        self.bounds: dict[WatchedOptimizer, Bound] = {}
        self.writes = 0  # counts the changes to its weights
        self.last_update = Change(ChangeKind.UPDATED, 0)
        self.gradients_checked_at: int | None = None  # the session's count of touches then
        self.gradient_peak = math.inf  # at the last backward
        self.has_new_gradients = False  # since its last update
        self.updaters: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()  # in order of use
        self.has_had_optimizer = False
        self.is_update_cancelled = False  # the ranks have voted to skip it, whichever optimizers take part
        self.updates = 0  # made or skipped; its optimizers count as one
        self.is_detached = False  # it stays only until the other ranks have been told

        self.first_peaks: dict[LayerInfo, float] = {}  # of each layer's weights, as built or last loaded
        self.first_inputs: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()  # by id
        self.advice: dict[Hashable, str] = {}  # what the trials found, by the fault's place
        self.places: set[Hashable] = set()  # of the faults and warnings so far
        self.last_returned: set[int] = set()  # the entries behind a bad result that could not be skipped
        self.tally = Tally()
        self.bundles = self.skips_in_a_row = 0

    @property
    def step(self) -> int:
        return self.watch.step

    @property
    def last_step(self) -> int:
        """The step that an update belongs to."""
        return max(0, self.watch.step - 1)

    def note_change(self, change: Change) -> None:
        self.change = change
        self.writes += 1
        self.bounds.clear()

    def unread_since(self) -> int | None:
        """The step after which the weights were last read, if updates have gone by since on a proof alone."""
        return min((bound.read_at for bound in self.bounds.values() if bound.age), default=None)

    def add_optimizer(self, optimizer: Optimizer) -> None:
        self.optimizers.add(optimizer)
        self.updaters[optimizer] = None
        self.history.note_learning_rate(learning_rate(optimizer))


def set_pass(models: Iterable[WatchedModel], running: int) -> None:
    """For the post-mortem, if the process dies."""
    for model in models:
        now = model.inventory.now
        now[STEP], now[PASS] = model.watch.step, running
