"""Saves a model's state when a stop or a crash ends the process, if that state is finite."""

from __future__ import annotations

import contextlib
import os
import shutil
import warnings
from pathlib import Path
from types import FrameType
from typing import Any, Sequence

import paddle

from ..capture.inventory import present
from ..capture.record import Group, Sink
from ..errors import brief
from ..framework import tensors
from ..framework.layers import Layer
from ..framework.tensors import Tensor
from ..messages import say
from ..report.wording import short_path
from ..scan.choose import scan_now
from ..storage import folder
from ..storage.journal import PASS, UPDATE
from ..storage.rescue import RescueNote, write_note
from . import saves
from .harm import find_harm
from .models import WatchedModel
from .session import Session

_SPARE_BYTES = 16 << 20  # of the disk, left for the run's logs


class _NoRescue(Exception):
    """Its argument says why."""


class Rescue:
    """Made when a watch ends in an exception, and written at exit if nobody caught that.

    It keeps no model alive: the traceback of an uncaught exception does.
    """

    def __init__(self, session: Session, model: WatchedModel, frames: Sequence[FrameType]) -> None:
        stop = next((fault for fault in model.watch.faults[-1:] if fault.action == "raise"), None)
        self._model, self._step = model, stop.step if stop else model.step
        self._position = stop.position if stop and stop.position else model.loop.position(frames)
        self._is_part = not session.peers.hold_copies_of(model)
        self._was_updating = stop is None and model.inventory.now[PASS] == UPDATE
        self._was_diverging = any(each.is_sustained for each in model.history.growths())
        self._was_diverging |= stop is not None and stop.cause.kind == "divergence"
        self._statistics: dict[str, Tensor] = {}  # as before the step that was cut short, which has not been undone
        thread = session.thread()
        if thread.recorder.calls and model.inventory.state:
            with thread.undo.peek_before(model.inventory, thread.recorder.calls):
                items, found = present(model.inventory.state)
                self._statistics = {item.name: tensors.copy_of(each) for item, each in zip(items, found)}

    def write(self, journal: Path, number: int) -> list[str]:
        """For the process's `number`th model. Returns what to tell the user, which is also kept beside the journal."""
        layer = self._model.inventory.model()
        if layer is None:
            return []
        name = f"rescue-rank{folder.rank()}" if self._is_part else "rescue"
        stem = journal.with_name(name if number == 1 else f"{name}-{number}")
        try:
            note = self._write(layer, stem)
        except FileExistsError:  # another rank writes the same state
            return []
        except _NoRescue as reason:
            note = RescueNote(lines=[reason.args[0]])
        except (OSError, RuntimeError, ValueError, MemoryError) as error:  # after a CUDA error, every op fails
            note = RescueNote(lines=[say("rescue.failed", error=brief(error))])
        with contextlib.suppress(OSError):
            write_note(journal, note)
        return note.lines

    def _write(self, layer: Layer, stem: Path) -> RescueNote:
        if self._was_updating:
            raise _NoRescue(say("rescue.mid_update"))
        weights = Layer.state_dict(layer)  # sharding replaces the layer's own method with one that talks to other ranks
        weights.update({name: value for name, value in self._statistics.items() if name in weights})
        contents = {}
        for index, optimizer in enumerate(list(self._model.updaters), 1):
            state = self._model.loop.with_counters(optimizer.state_dict(), self._position)
            contents[Path(f"{stem}.pdopt" if index == 1 else f"{stem}.{index}.pdopt")] = state
        path = Path(f"{stem}.pdparams")
        contents[path] = weights
        self._check(contents, stem.parent)
        _write_whole(contents)
        lines = [say("rescue.part" if self._is_part else "rescue.saved", path=short_path(str(path)), step=self._step)]
        lines += [say("rescue.diverging")] if self._was_diverging else []
        if not self._is_part:
            lines.append(self._model.loop.prepare_resume(stem, self._position))
        return RescueNote([path.name for path in contents], lines)

    def _check(self, contents: dict[Path, Any], folder: Path) -> None:
        found = [
            (str(key), each) for key, each in saves.entries_in(list(contents.values())) if isinstance(each, Tensor)
        ]
        if not all(each.is_dense() and (tensors.has_memory(each) or 0 in each.shape) for _, each in found):
            raise _NoRescue(say("rescue.sharded"))
        inventory = self._model.inventory
        items = {item.name: item for item in [*inventory.parameters, *inventory.state]}
        names = [name for name, _ in found]
        group = Group(Sink.STATE, [each for _, each in found], inventory, list(map(items.get, names)), names)
        for harm in find_harm([group], [scan_now(group.tensors)]):
            if not self._model.allowances.covers_saved(harm):
                raise _NoRescue(say("rescue.not_finite", name=harm.name))
        needed, free = sum(tensors.size_of(each) for _, each in found), shutil.disk_usage(folder).free
        if needed + _SPARE_BYTES > free:
            raise _NoRescue(say("rescue.no_room", needed=(needed + _SPARE_BYTES) >> 20, free=free >> 20))


def _write_whole(contents: dict[Path, Any]) -> None:
    """No file has its name before all are on the disk, and the last to get it is the weights'."""
    drafts = {path: path.with_name(f"{path.name}.part") for path in contents}
    last = list(contents)[-1]
    folder.create_private(drafts[last]).close()
    try:
        if last.exists():
            raise FileExistsError
        for path, content in contents.items():
            drafts[path].touch(0o600)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Paddle remarks on an optimizer that has no state
                paddle.save(content, str(drafts[path]))
            with drafts[path].open("r+b") as file:
                os.fsync(file.fileno())
        for path, draft in drafts.items():
            draft.replace(path)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
