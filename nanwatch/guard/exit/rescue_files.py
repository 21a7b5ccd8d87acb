"""Writes the files of a rescue checkpoint, which get their names only when the process ends."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

from ...errors import brief
from ...framework import tensors
from ...framework.state_files import tensors_in, write_state
from ...messages import say
from ...report.wording import short_path
from ...storage.drafts import Draft, publish_all
from .rescue_state import HIDDEN_PREFIX, ModelState, NoRescue, OptimizerState, RescueState

WRITE_ERRORS = (OSError, RuntimeError, ValueError, MemoryError)  # after a CUDA error, every op fails
_SPARE_BYTES = 16 << 20  # of the disk, left for the run's logs


class RescueFiles:
    """The unnamed files of one checkpoint, and the code that loads them. It keeps no tensor alive."""

    def __init__(self, stem: Path, writers: int) -> None:
        """`stem` is the path that the files' names begin with. `writers` ranks share the room on its disk."""
        self.stem = stem
        self.size = 0  # of the tensors written, in bytes
        self.code: list[str] = []  # the statements that resume from the files
        self.further_code: list[str] = []  # those that a toolkit's resume option does not stand for
        self.omissions: list[str] = []  # a sentence for each optimizer's state that could not be written
        self._drafts: list[Draft] = []
        self._free = shutil.disk_usage(stem.parent).free
        self._room = max(0, min(self._free // 2, self._free - _SPARE_BYTES)) // writers

    @property
    def weights_path(self) -> Path:
        return self._path(".pdparams")

    @property
    def names(self) -> list[str]:
        """The files in the order in which they get their names. The first model's weights come last."""
        return [draft.path.name for draft in reversed(self._drafts)]

    def write(self, state: RescueState, counters: dict[str, int]) -> None:
        """Write all the weights, and then each optimizer's state that there is room for, with `counters` in it."""
        size = _size_of([each.content for each in state.models] + [each.weights for each in state.optimizers])
        if size > self._room:
            raise NoRescue(say("rescue.too_large", reason=self._why_no_room(size)))
        for number, model in enumerate(state.models, 1):
            self._write_model(model, _numbered("-", number))
        for number, optimizer in enumerate(state.optimizers, 1):
            if optimizer.weights:
                self._write_weights_of(optimizer, _numbered(".", number))
        for number, optimizer in enumerate(state.optimizers, 1):
            if optimizer.content is not None:
                self._write_optimizer(optimizer.variable, {**optimizer.content, **counters}, number)

    @staticmethod
    def ending_of_optimizer(number: int) -> str:
        """Return how the name of an optimizer's file ends. The first optimizer has the number 1."""
        return f"{_numbered('.', number)}.pdopt"

    def publish(self) -> None:
        publish_all(self._drafts[::-1])

    def close(self) -> None:
        for draft in self._drafts:
            draft.close()

    def _write_model(self, model: ModelState, number: str) -> None:
        load = self._write_file(f"{number}.pdparams", model.content)
        if model.has_own_loader:
            statement = f"paddle.nn.Layer.set_state_dict({model.variable}, {load})"
        else:
            statement = f"{model.variable}.set_state_dict({load})"
        self._add_code(statement, is_further=bool(number))
        if model.hidden_layers:
            hidden = f"paddle.nn.LayerList([{', '.join(model.hidden_layers)}])"
            self._add_code(f"paddle.nn.LayerDict({{{HIDDEN_PREFIX!r}: {hidden}}}).set_state_dict({load})")

    def _write_weights_of(self, optimizer: OptimizerState, number: str) -> None:
        load = self._write_file(f"{number}.optimizer_weights.pdparams", optimizer.weights)
        self._add_code(f"[{optimizer.parameter_list}[int(i)].set_value(w) for i, w in {load}.items()]")

    def _write_optimizer(self, variable: str, content: dict[str, Any], number: int) -> None:
        size = _size_of(content)
        if self.size + size > self._room:
            reason = self._why_no_room(self.size + size)
        else:
            try:
                load = self._write_file(self.ending_of_optimizer(number), content)
            except WRITE_ERRORS as error:
                reason = say("rescue.write_raised", error=brief(error))
            else:
                self._add_code(f"{variable}.set_state_dict({load})", is_further=number > 1)
                return
        self.omissions.append(say("rescue.no_optimizer", name=variable, reason=reason))

    def _write_file(self, ending: str, content: dict[str, Any]) -> str:
        """Write one file, and return the expression that loads it."""
        draft = Draft(self._path(ending))
        try:
            write_state(content, draft.file)
        except BaseException:
            draft.close()
            raise
        self._drafts.append(draft)
        self.size += _size_of(content)
        return f"paddle.load({short_path(str(draft.path))!r})"

    def _add_code(self, statement: str, is_further: bool = True) -> None:
        self.code.append(statement)
        if is_further:
            self.further_code.append(statement)

    def _path(self, ending: str) -> Path:
        return self.stem.with_name(self.stem.name + ending)

    def _why_no_room(self, size: int) -> str:
        return say("rescue.over_limit", needed=-(-size >> 20), limit=self._room >> 20, free=self._free >> 20)


def _numbered(separator: str, number: int) -> str:
    if number == 1:
        return ""
    return f"{separator}{number}"


def _size_of(content: Any) -> int:
    return sum(map(tensors.size_of, tensors_in(content)))
