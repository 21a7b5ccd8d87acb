"""Everything that is kept about one watched model."""

from __future__ import annotations

import weakref
from collections import deque
from typing import TYPE_CHECKING, Callable, Hashable, Iterable

from ..capture.inventory import Inventory, LayerInfo
from ..diagnose.weight_writes import WeightWrite, WriteKind
from ..errors import NonFiniteError
from ..framework.layers import Layer
from ..framework.optimizers import Optimizer, learning_rate
from ..framework.tensors import Tensor
from ..storage.journal import PASS, STEP
from ..watch import Watch
from .allowances import Allowances
from .fault_counts import FaultCounts
from .history import History
from .loop import Loop

if TYPE_CHECKING:
    from .checks.check import Check
    from .session import ThreadState


class WatchedModel:
    """A model under watch: its options, its inventory and history, and what has happened to it."""

    def __init__(self, model: Layer, watch: Watch, environment: dict[str, str]) -> None:
        self.watch, self.options = watch, watch.options
        self.out_dir = self.options.folder()
        self.inventory = Inventory(model, scans_layers=self.options.level != "step")
        self.history = History(self.inventory, type(model).__name__, environment, self.options.writer)
        device = environment["device"]
        self.stops_at_first_read = self.options.stop_at is None and device.startswith("gpu")
        self.stops_late = self.options.stop_at == "update" or self.stops_at_first_read
        self.allowances = Allowances(self.options.allow)

        # Set by whoever attaches.
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # those that the user or a toolkit has named
        self.adopts_optimizers = False  # a toolkit's, or those of a script under `nanwatch run`
        self.is_automatic = False
        self.loop = Loop()
        self.on_stop: Callable[[WatchedModel, NonFiniteError], None] | None = None  # is called before it is raised
        self.after_stop: Callable[[BaseException], None] | None = None

        self.change: WeightWrite | None = WeightWrite(
            WriteKind.BUILT, 0
        )  # to the weights, since they were last scanned
        self.pending: deque[Check] = deque()  # sealed, and not yet judged
        self.trained_steps = 0  # its backward calls under this watch; unlike `step`, the user cannot set it
        self.training_thread: ThreadState | None = (
            None  # that of its last training call, which has the copies to undo it
        )
        self.has_new_gradients = False  # since its last update
        self.has_other_weights = False  # loaded or written since its last backward, as when an EMA is swapped in
        self.updaters: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()  # in order of use
        self.other_updaters: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()  # of no model
        self.has_had_optimizer = False
        self.saves_optimizer = False  # its checkpoints have held optimizer state
        self.is_update_cancelled = False  # the ranks have voted to skip it, whichever optimizers take part
        self.updates = 0  # made or skipped; its optimizers count as one
        self.is_detached = False  # it stays only until the other ranks have been told

        self.first_peaks: dict[LayerInfo, float] = {}  # of each layer's weights, as built or last loaded
        self.first_inputs: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()  # by id
        self.advice: dict[Hashable, str] = {}  # what the trials found, by the fault's place
        self.places: set[Hashable] = set()  # of the faults and warnings so far
        self.last_returned: set[int] = set()  # the entries behind a bad result that could not be skipped
        self.fault_counts = FaultCounts()
        self.bundles = self.skips_in_a_row = 0

    @property
    def step(self) -> int:
        return self.watch.step

    @property
    def last_step(self) -> int:
        """The step that an update belongs to."""
        return max(0, self.watch.step - 1)

    @property
    def has_been_used(self) -> bool:
        return bool(self.inventory.calls or self.trained_steps)

    @property
    def has_optimizer(self) -> bool:
        """Whether an optimizer is known to train it. If not, the program may update its weights by hand."""
        return self.has_had_optimizer or bool(self.optimizers)

    def note_saved_optimizer(self) -> None:
        self.saves_optimizer = True

    def note_other_weights(self) -> None:
        self.has_other_weights = True

    def begin_backward(self) -> None:
        self.is_update_cancelled = False
        self.has_other_weights = False

    def note_change(self, change: WeightWrite) -> None:
        self.change = change

    def note_other_updater(self, optimizer: Optimizer) -> None:
        """Remember an optimizer that trains only unwatched weights, so that a rescue holds those too."""
        self.other_updaters[optimizer] = None

    def add_optimizer(self, optimizer: Optimizer) -> None:
        self.optimizers.add(optimizer)
        self.updaters[optimizer] = None
        self.history.note_learning_rate(learning_rate(optimizer))


def set_pass(models: Iterable[WatchedModel], running: int) -> None:
    """For the post-mortem, if the process dies."""
    for model in models:
        now = model.inventory.now
        now[STEP], now[PASS] = model.watch.step, running
