"""Holds all that is kept about one watched model."""

from __future__ import annotations

import weakref
from typing import Callable, Iterable, NamedTuple

from ..capture.inventory import Inventory
from ..core.threads import copy_of_shared
from ..diagnose.weight_writes import WeightWrite, WriteKind
from ..errors import NonFiniteError
from ..framework.layers import Layer
from ..framework.optimizers import Optimizer, learning_rate
from ..watch import Watch
from .allowances import Allowances
from .baseline import Baseline
from .fault_counts import FaultCounts
from .fault_log import FaultLog
from .history import History
from .loop import Loop
from .recovery.rollback_log import RollbackLog
from .recovery.snapshots import Snapshots
from .thread_state import ThreadState


class Attachment(NamedTuple):
    """How a toolkit or `nanwatch run` has attached to a model. The defaults are those of a plain `attach`."""

    loop: Loop = Loop()
    adopts_optimizers: bool = False  # any optimizer that trains the model counts as named by the user
    is_automatic: bool = False  # it gives way to an explicit watch of the same model
    only_predicts: bool = False  # `nanwatch run` has seen no call of it that could train it
    after_stop: Callable[[BaseException], None] | None = None  # is called with a stop, before that is raised


class WatchedModel:
    """A model under watch. Others tell it what has happened, and ask it what follows from that."""

    def __init__(self, layer: Layer, watch: Watch, attachment: Attachment, environment: dict[str, str]) -> None:
        self.watch = watch
        self.options = watch.options
        self.attachment = attachment
        self.out_dir = self.options.folder()
        self.inventory = Inventory(layer, scans_layers=self.options.level != "step")
        self.history = History(self.inventory, type(layer).__name__, environment, self.options.writer)
        self.allowances = Allowances(self.options.allow)
        self.baseline = Baseline()
        self.fault_log = FaultLog(watch)
        self.fault_counts = FaultCounts()
        self.snapshots = Snapshots(self.options.snapshot_bytes)
        self.rollbacks = RollbackLog()

        self.trained_steps = 0  # its backward calls under this watch; unlike `step`, the user cannot set this
        self.updates = 0  # made or skipped; its optimizers count as one
        self.skips_in_a_row = 0
        self.training_thread: ThreadState | None = None  # that of its last training call, which can undo that call
        self.unscanned_write: WeightWrite | None = WeightWrite(WriteKind.BUILT, 0)  # the last since a scan

        self._is_on_gpu = environment["device"].startswith("gpu")
        self._after_stop = attachment.after_stop
        self._named_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()  # in order of use
        self._other_optimizers: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()
        self._earlier_optimizers: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()
        self._was_trained_earlier = False
        self._was_updated_by_optimizer = False
        self._has_new_gradients = False
        self._has_other_weights = False
        self._was_written_before_update = False
        self._has_saved_optimizer = False
        self._is_update_cancelled = False
        self._is_detached = False

    @property
    def step(self) -> int:
        return self.watch.step

    @property
    def last_step(self) -> int:
        """The step that an update belongs to."""
        return max(0, self.watch.step - 1)

    @property
    def has_been_used(self) -> bool:
        return self.inventory.calls > 0 or self.trained_steps > 0

    @property
    def stops_at_first_read(self) -> bool:
        """Whether a late check must also run before the program reads any tensor's value."""
        return self.options.stop_at == "auto" and self._is_on_gpu

    @property
    def stops_late(self) -> bool:
        """Whether the check of a backward may wait until the update."""
        return self.options.stop_at == "update" or self.stops_at_first_read

    # Calls and backward passes.

    @property
    def has_new_gradients(self) -> bool:
        """Whether it has had a backward since its last update."""
        return self._has_new_gradients

    def note_training_in(self, thread: ThreadState) -> None:
        self.training_thread = thread

    def begin_backward(self) -> None:
        self._is_update_cancelled = False
        self._has_other_weights = False

    def end_backward(self) -> None:
        self._has_new_gradients = True
        self.trained_steps += 1
        self.inventory.note_backward()
        # With no optimizer, an update by hand may follow and go unseen.
        if not self._was_updated_by_optimizer and self.unscanned_write is None:
            self.note_write(WeightWrite(WriteKind.UPDATED, self.step))

    def note_new_gradients(self) -> None:
        """Note that `paddle.grad` has given gradients of its weights."""
        self._has_new_gradients = True

    def note_clean_step(self) -> None:
        self.skips_in_a_row = 0

    def note_skip(self) -> None:
        self.skips_in_a_row += 1

    # Optimizers and updates.

    @property
    def was_updated_by_optimizer(self) -> bool:
        return self._was_updated_by_optimizer

    @property
    def has_named_optimizer(self) -> bool:
        """Whether the user or a toolkit has named an optimizer for it."""
        return len(self._named_optimizers) > 0

    @property
    def has_optimizer(self) -> bool:
        """Whether an optimizer is known to train it. If not, the program may update its weights by hand."""
        return self._was_updated_by_optimizer or self.has_named_optimizer

    @property
    def is_update_cancelled(self) -> bool:
        """Whether the ranks have voted to skip its next update, whichever optimizers take part in that."""
        return self._is_update_cancelled

    @property
    def has_saved_optimizer(self) -> bool:
        """Whether its checkpoints have held optimizer state."""
        return self._has_saved_optimizer

    def optimizers(self) -> list[Optimizer]:
        """List the optimizers that train it, in the order of their first use."""
        return list(copy_of_shared(self._optimizers))

    def other_optimizers(self) -> list[Optimizer]:
        """List the optimizers that have trained only unwatched weights during this watch."""
        return list(copy_of_shared(self._other_optimizers))

    @property
    def was_trained_earlier(self) -> bool:
        """Whether it was trained under a watch that this one has replaced."""
        return self._was_trained_earlier

    def latest_optimizers(self) -> list[Optimizer]:
        """List its optimizers. Until it has one under this watch, list those of the watch that this one replaced."""
        return self.optimizers() or list(self._earlier_optimizers)

    def take_over_from(self, earlier: WatchedModel) -> None:
        """Note what the replaced watch of the same layer has trained, so that a rescue does not lose it."""
        may_have_been_updated = earlier.updates > 0 or earlier.trained_steps > 1  # an update by hand is not counted
        self._was_trained_earlier = earlier.was_trained_earlier or may_have_been_updated
        self._earlier_optimizers.update(dict.fromkeys(earlier.latest_optimizers()))

    def is_named(self, optimizer: Optimizer) -> bool:
        return optimizer in self._named_optimizers

    def name_optimizer(self, optimizer: Optimizer) -> None:
        self._named_optimizers.add(optimizer)
        self._optimizers[optimizer] = None
        rate = None
        if len(self._optimizers) == 1:
            rate = learning_rate(optimizer)
        self.history.note_learning_rate(rate)

    def note_other_optimizer(self, optimizer: Optimizer) -> None:
        self._other_optimizers[optimizer] = None

    def note_update_by(self, optimizer: Optimizer) -> None:
        """Note that an optimizer has updated it. That has its own scan, in place of one for an update by hand."""
        self._was_updated_by_optimizer = True
        self._optimizers[optimizer] = None
        if self.unscanned_write is not None and self.unscanned_write.kind is WriteKind.UPDATED:
            self.unscanned_write = None

    def count_update(self) -> None:
        """Count an update, whether it was made or left out."""
        if self._has_new_gradients:
            self.updates += 1
        self._was_written_before_update = False
        self._has_new_gradients = False

    def cancel_update(self) -> None:
        self._is_update_cancelled = True

    def note_saved_optimizer(self) -> None:
        self._has_saved_optimizer = True

    # Other writes to the weights.

    @property
    def has_other_weights(self) -> bool:
        """Whether its weights may not be the trained ones, as when an EMA is swapped in."""
        return self._has_other_weights or self._was_written_before_update

    def note_other_weights(self) -> None:
        """Note a load, or a write between two steps. The next backward shows that these weights are being trained."""
        self._has_other_weights = True

    def note_write_before_update(self) -> None:
        """Note a write between a backward and its optimizer's update. SAM runs a second backward on such weights."""
        self._was_written_before_update = True

    def note_write(self, write: WeightWrite) -> None:
        self.unscanned_write = write

    def note_scan_of_weights(self) -> None:
        self.unscanned_write = None

    # The end of the watch.

    @property
    def is_detached(self) -> bool:
        """Whether its watch has ended. It stays in the session until the other ranks have been told."""
        return self._is_detached

    def call_after_stop(self, stop: NonFiniteError) -> None:
        if self._after_stop is not None:
            self._after_stop(stop)

    def begin_ending(self) -> None:
        """Note that the watch is ending, so a stop from here on must not end it again."""
        self._after_stop = None

    def detach(self) -> None:
        self._is_detached = True
        self.watch.count_with(None)


def note_phase(models: Iterable[WatchedModel], running: int) -> None:
    """Write into each model's journal which pass is running, for the post-mortem if the process dies."""
    for model in models:
        model.inventory.note_phase(model.watch.step, running)
