"""Searches for the fewest layers, or ops, that make a step safe in float32. Each answer has passed an emulation."""

from __future__ import annotations

from typing import Callable, Collection, NamedTuple, Sequence

from ..framework import auto_cast
from ..framework.layers import Layer
from .ledger import Finding, Place
from .rules import Setting, decorated_tensors, own_tensors
from .step import Outcome, Runner

# Each costs one pass, so these limits keep the time linear in the size of the model.
_MAX_ROUNDS = 16
_MAX_REMOVALS = 16

Choose = Callable[[Finding, Sequence[str]], "str | None"]


class Fix(NamedTuple):
    """Holds a setting in which nothing new goes wrong, and the pass that showed it."""

    setting: Setting
    outcome: Outcome


class Search:
    """Looks for fixes. What goes wrong at the places in `unavoidable` does so in float32 too, and does not count."""

    def __init__(self, runner: Runner, setting: Setting, first: Outcome, unavoidable: Collection[Place]) -> None:
        self._runner = runner
        self._setting = setting
        self._first = first
        self._unavoidable = unavoidable
        self._layers: dict[str, Layer] = dict(runner.model.named_sublayers())

    def for_layers(self) -> Fix | None:
        """Find layers to keep in float32. The whole model is no answer."""
        return self._search(self._choose_layer, lambda names: self._setting._replace(kept=self._outermost(names)))

    def for_ops(self) -> Fix | None:
        """Find ops for `custom_black_list`."""
        return self._search(_choose_op, lambda ops: self._setting._replace(black_list=_list_names(ops)))

    def problems_in(self, outcome: Outcome) -> list[Finding]:
        return [finding for place, finding in outcome.ledger.findings.items() if place not in self._unavoidable]

    def _search(self, choose: Choose, setting_for: Callable[[Sequence[str]], Setting]) -> Fix | None:
        """Add a choice for each problem until none is left, and then drop the choices that are not needed."""
        chosen: list[str] = []
        outcome = self._first
        for _ in range(_MAX_ROUNDS):
            choices = [choose(finding, chosen) for finding in self.problems_in(outcome)]
            new = [choice for choice in dict.fromkeys(choices) if choice is not None]
            if not new:
                return None
            chosen += new
            outcome = self._runner.run(setting_for(chosen))
            if self._is_fixed(outcome):
                return self._reduce(chosen, Fix(setting_for(chosen), outcome), setting_for)
        return None

    def _reduce(self, chosen: list[str], fix: Fix, setting_for: Callable[[Sequence[str]], Setting]) -> Fix:
        for choice in chosen[::-1][:_MAX_REMOVALS]:
            rest = [each for each in chosen if each != choice]
            setting = setting_for(rest)
            if not rest or setting == fix.setting:
                continue
            outcome = self._runner.run(setting)
            if self._is_fixed(outcome):
                chosen = rest
                fix = Fix(setting, outcome)
        return fix

    def _is_fixed(self, outcome: Outcome) -> bool:
        return outcome.outputs is not None and not self.problems_in(outcome)

    def _choose_layer(self, finding: Finding, chosen: Sequence[str]) -> str | None:
        """Choose the first suspect's layer that is not yet in float32. If all are, choose a layer around one."""
        names = [place.layer for place in finding.suspects if place.layer]
        while names:
            for name in names:
                if not _is_within(name, chosen) and self._can_be_kept(name):
                    return name
            parents = [name.rpartition(".")[0] for name in names]
            names = [parent for parent in parents if parent]
        return None

    def _can_be_kept(self, name: str) -> bool:
        """Return whether the printed code would work for a layer. A list has no `forward`, and weights may be tied."""
        layer = self._layers.get(name)
        if layer is None or (type(layer).forward is Layer.forward and "forward" not in vars(layer)):
            return False
        decorated = decorated_tensors(self._runner.model, self._setting._replace(kept=(name,)))
        for member in layer.sublayers(include_self=True):
            if any(id(tensor) in decorated for tensor in own_tensors(member)):
                return False
        return True

    def _outermost(self, names: Sequence[str]) -> tuple[str, ...]:
        """Drop the layers that are inside others, and put the rest in the model's order."""
        wanted = set(names)
        return tuple(name for name in self._layers if name in wanted and not _is_within(name, wanted - {name}))


def _is_within(name: str, others: Collection[str]) -> bool:
    return any(name == other or name.startswith(f"{other}.") for other in others)


def _choose_op(finding: Finding, chosen: Sequence[str]) -> str | None:
    for place in finding.suspects:
        if place.op not in chosen and place.op != "cast":  # `auto_cast` does not change a cast
            return place.op
    return None


def _list_names(ops: Sequence[str]) -> tuple[str, ...]:
    return tuple(name for op in ops for name in auto_cast.list_names(op))
