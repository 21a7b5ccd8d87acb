"""Notices when a layer has gained or lost sublayers, parameters or buffers."""

from __future__ import annotations

import weakref
from itertools import chain
from typing import Sequence

from ..framework import layers
from ..framework.layers import Layer

_QUESTIONS_PER_COMPARISON = 64


class StructureCheck:
    """Compares the structure of some layers with what it was when this object was made."""

    def __init__(self, members: Sequence[Layer]) -> None:
        self._refs = [weakref.ref(layer) for layer in members]
        self._outline = self._present_outline()
        self._changes_seen = layers.Structure.changes
        self._questions = 0  # since the last comparison

    def has_changed(self, surely: bool) -> bool:
        """Return whether the structure has changed.

        Unless `surely` is true, it compares only if a change to some layer has been seen, and now and then besides,
        because Paddle's private containers can be edited unseen.
        """
        self._questions += 1
        is_due = self._changes_seen != layers.Structure.changes or self._questions >= _QUESTIONS_PER_COMPARISON
        if not is_due and not surely:
            return False
        self._changes_seen = layers.Structure.changes
        self._questions = 0
        return self._present_outline() != self._outline

    def _present_outline(self) -> tuple[list[int], list[int]] | None:
        """Return the ids of the sublayers and parameters, and of the buffers' types. Return None if a layer is gone.

        A buffer counts only by its type, because `forward` may bind it to a new tensor in every step. This runs on
        the hot path for a whole model, so it loops with `map`, which runs no Python code of its own.
        """
        members = list(map(weakref.ref.__call__, self._refs))
        if None in members:
            return None
        child_dicts = chain(map(layers.sublayers_of, members), map(layers.parameters_of, members))
        children = chain.from_iterable(map(dict.values, child_dicts))
        buffer_dicts = map(layers.buffers_of, members)
        buffers = chain.from_iterable(map(dict.values, buffer_dicts))
        buffer_types = map(type, buffers)
        return list(map(id, children)), list(map(id, buffer_types))
