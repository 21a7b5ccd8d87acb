"""Decides which ops and weights are in half precision, as Paddle's `auto_cast` and `decorate` do."""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

from ..core.trees import leaves
from ..framework import auto_cast, layers
from ..framework.layers import Layer
from ..framework.tensors import Tensor

# Ops that take their type from their first input, and cast no other.
TYPED_BY_FIRST_INPUT = frozenset({"batch_norm", "sync_batch_norm", "layer_norm", "scale", "clip", "dropout"})


class Setting(NamedTuple):
    """Describes one emulated pass."""

    dtype: str = "float32"
    level: str = "O1"
    kept: tuple[str, ...] = ()  # the names of the layers to keep in float32
    black_list: tuple[str, ...] = ()
    loss_scale: float = 1.0
    # Whether a value that is too large becomes Inf. If it keeps its size, one pass also finds the later overflows.
    makes_inf: bool = False

    @property
    def has_fix(self) -> bool:
        return bool(self.kept or self.black_list)


class Rule(enum.Enum):
    WHITE = "the op casts its inputs to half precision"
    BLACK = "the op casts its inputs to float32"
    FOLLOW = "the op is in half precision if all its inputs are"


class Rules:
    """Gives each op its rule. It takes account of the `auto_cast` blocks around the audit and inside the model."""

    def __init__(self, setting: Setting) -> None:
        self._setting = setting
        self._outer_block = auto_cast.open_block()
        self._white: set[str] = set()
        self._black: set[str] = set()
        if setting.dtype != "float32":
            self._white, self._black = self._lists_in(self._outer_block, setting.black_list)

    def rule_for(self, op: str, in_backward: bool) -> Rule:
        """Return the rule for an op that runs now."""
        white = self._white
        black = self._black
        block = auto_cast.open_block()
        if block is not None and block is not self._outer_block and self._setting.dtype != "float32":
            # `recompute` opens a block with the lists of forward. It is off only because the real casts were off.
            is_recompute = in_backward and block["custom_white_list"] is not None
            if not is_recompute:
                if not block["enable"] or block["level"].upper() == "O0":
                    return Rule.FOLLOW
                white, black = self._lists_in(block, ())
        if op in white:
            return Rule.WHITE
        if op in black:
            return Rule.BLACK
        return Rule.FOLLOW

    def _lists_in(self, block: dict[str, Any] | None, more_black: tuple[str, ...]) -> tuple[set[str], set[str]]:
        white: set[str] = set()
        black = set(more_black)
        if block is not None and block["enable"]:
            white.update(block["custom_white_list"] or ())
            black.update(block["custom_black_list"] or ())
        return auto_cast.op_lists(self._setting.dtype, self._setting.level, white - black, black)


def own_tensors(layer: Layer) -> list[Tensor]:
    """List the parameters and buffers of a layer, without those of its sublayers."""
    return leaves([layers.parameters_of(layer), layers.buffers_of(layer)], Tensor)


def decorated_tensors(model: Layer, setting: Setting) -> dict[int, Tensor]:
    """Return the parameters and buffers that `decorate` would cast, by their ids."""
    if setting.level != "O2" or setting.dtype == "float32":
        return {}
    named = dict(model.named_sublayers())
    excluded: set[int] = set()
    for name in setting.kept:
        excluded.update(map(id, named[name].sublayers(include_self=True)))
    decorated = {}
    for layer in model.sublayers(include_self=True):
        if id(layer) not in excluded and auto_cast.is_cast_by_decorate(layer, setting.dtype):
            for tensor in own_tensors(layer):
                decorated[id(tensor)] = tensor
    return decorated
