"""Shows each collective to the thread's observer, as an op that also says who takes part and what this rank sends."""

from __future__ import annotations

import functools
from typing import Any

import paddle.distributed as dist
from paddle import _C_ops, _legacy_C_ops
from paddle.base import core

from ..core import traits
from ..core.calls import GROUP
from ..core.trees import leaves
from ..messages import say
from .distributed import ranks_of_group, ranks_of_ring
from .observers import SILENT, ReplayRefused, current
from .ops import OpSpec, describe
from .patches import Patches
from .tensors import Tensor

_METHODS = ("all", "barrier", "broadcast", "gather", "recv", "reduce", "scatter", "send")
_IN_PLACE = ("all_reduce", "allreduce", "reduce")
# The older overloads take what is sent first. Their names, and the number of arguments if that tells them apart.
_SENT_FIRST = {"gather": None, "alltoall": None, "alltoall_single": None, "all_gather": 2, "scatter": 3}
# Which argument of a collective that is written in C++ is the id of its group.
_RING_AT = {
    **dict.fromkeys(("all_gather", "all_reduce", "all_to_all", "mp_allreduce_sum", "reduce_scatter"), 1),
    **dict.fromkeys(("c_concat", "c_softmax_with_cross_entropy", "global_gather", "global_scatter"), 3),
}


class Collective(OpSpec):
    """One call of a collective. `ranks` is empty where its group is not known."""

    __slots__ = ("ranks", "reads", "source")
    ranks: tuple[int, ...]
    reads: tuple[int, ...] | None  # the arguments that are sent; None for all
    source: int | None  # the one rank that its result comes from, if there is one

    @property
    def is_between_two(self) -> bool:
        return self.name.startswith(("send", "recv", "p_send", "p_recv", "partial_send", "partial_recv"))

    def sent(self, args: tuple) -> list[Tensor]:
        return leaves(args if self.reads is None else [args[index] for index in self.reads], Tensor)

    def written(self, args: tuple) -> list[Tensor]:
        return leaves([args[index] for index in self.writes if index < len(args)], Tensor)

    def results(self, args: tuple, result: Any) -> list[Tensor]:
        """A process group's method returns a task."""
        return self.written(args) if self.owner == GROUP else super().results(args, result)


def _of_group(attribute: str, method: Any, group: Any, args: tuple) -> Collective:
    name, ranks = attribute.replace("_on_calc_stream", ""), ranks_of_group(group)
    has_source = name.startswith(("recv", "broadcast")) and len(args) > 1 and args[1] < len(ranks)
    source = ranks[args[1]] if has_source else None
    reads, writes = _read_and_written(name, attribute, len(args), is_source=source == dist.get_rank())
    spec = Collective(name, GROUP, attribute, functools.partial(method, group), writes)
    spec.ranks, spec.source, spec.reads = ranks, source, reads
    return spec


def _read_and_written(name: str, attribute: str, count: int, is_source: bool) -> tuple[tuple[int, ...], ...]:
    """Which of so many arguments a process group's method sends, and which it fills."""
    if name == "barrier" or not count:
        return (), ()
    if name.startswith("send") or is_source:
        return (0,), ()
    if name.startswith(("recv", "broadcast")):
        return (), (0,)
    if name in _IN_PLACE or count == 1:
        return (0,), (0,)
    if _SENT_FIRST.get(attribute, -1) in (None, count):
        return (0,), (1,)
    return (1,), (0,)


def _of_op(plain: OpSpec, args: tuple) -> Collective:
    spec = Collective(plain.name, plain.owner, plain.attribute, plain.function, plain.writes)
    spec.reads = spec.source = None
    named = [args[index + 1] for index, each in enumerate(args[:-1]) if type(each) is str and each == "ring_id"]
    if named:
        spec.ranks = ranks_of_ring(named[0])
    elif plain.name == "sync_batch_norm":
        spec.ranks = tuple(range(dist.get_world_size()))
    else:
        spec.ranks = ranks_of_ring(args[_RING_AT[plain.name]]) if _RING_AT.get(plain.name, 99) < len(args) else ()
    return spec


def _show(spec: Collective, args: tuple, kwargs: dict) -> Any:
    __tracebackhide__ = True
    observer = current.observer
    if observer.on_collective is not None:
        observer.on_collective(spec, args)
    if observer.on_op is not None:
        return observer.on_op(spec, args, kwargs)
    if current.is_replay:
        raise ReplayRefused(say("refused.collective"))
    return spec.function(*args, **kwargs)


def _is_unobserved() -> bool:
    return current.observer is SILENT and not current.is_replay


def intercept_collectives(patches: Patches) -> None:
    """Every collective that Python code can start ends in a method of a process group, or in one of a few ops."""

    def around_method(attribute: str, method: Any, group: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if _is_unobserved():
            return method(group, *args, **kwargs)
        return _show(_of_group(attribute, method, group, args), args, kwargs)

    def around_op(owner: str, attribute: str, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if _is_unobserved():
            return op(*args, **kwargs)
        return _show(_of_op(describe(owner, attribute, op), args), args, kwargs)

    for owner in [getattr(core, name) for name in dir(core) if name.startswith("ProcessGroup")]:
        for attribute in list(vars(owner)):
            if attribute.startswith(_METHODS):
                patches.wrap(owner, attribute, functools.partial(around_method, attribute))
    for name, module in (("_C_ops", _C_ops), ("_legacy_C_ops", _legacy_C_ops)):
        for attribute in filter(traits.talks_to_ranks, list(vars(module))):
            patches.wrap(module, attribute, functools.partial(around_op, name, attribute))
