"""Shows each collective to the thread's observer, as an op that also says who takes part and what this rank sends."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import paddle.distributed as dist
from paddle import _C_ops, _legacy_C_ops
from paddle.base import core

from ..core import traits
from ..core.calls import GROUP
from ..core.trees import leaves
from .distributed import ranks_of_group, ranks_of_ring
from .observers import SILENT, current, refuse_in_replay
from .ops import OpSpec, describe
from .patches import Patches
from .tensors import Tensor

# How the names begin of a process group's methods that communicate.
_METHOD_PREFIXES = ("all", "barrier", "broadcast", "gather", "recv", "reduce", "scatter", "send")
_POINT_TO_POINT_PREFIXES = ("send", "recv", "p_send", "p_recv", "partial_send", "partial_recv")
_IN_PLACE_METHODS = ("all_reduce", "allreduce", "reduce")

# Most methods take their output first, but the older overloads take what is sent first. Some of those have a name of
# their own, and others are told by their number of arguments.
_OLDER_OVERLOADS = ("gather", "alltoall", "alltoall_single")
_ARGUMENT_COUNT_OF_OLDER_OVERLOAD = {"all_gather": 2, "scatter": 3}

# Which argument of a collective op is the id of its group, which Paddle calls a ring.
_RING_POSITION = {
    "all_gather": 1,
    "all_reduce": 1,
    "all_to_all": 1,
    "mp_allreduce_sum": 1,
    "reduce_scatter": 1,
    "c_concat": 3,
    "c_softmax_with_cross_entropy": 3,
    "global_gather": 3,
    "global_scatter": 3,
}


class Collective(OpSpec):
    """One call of a collective."""

    __slots__ = ("ranks", "reads", "source")

    def __init__(
        self,
        name: str,
        owner: str,
        attribute: str,
        function: Any,
        writes: tuple[int, ...],
        ranks: tuple[int, ...],
        reads: tuple[int, ...] | None = None,
        source: int | None = None,
    ) -> None:
        super().__init__(name, owner, attribute, function, writes)
        self.ranks = ranks  # those that take part; empty if its group is not known
        self.reads = reads  # the positions of the arguments that are sent; None for all
        self.source = source  # the one rank that its result comes from, if there is one

    @property
    def is_between_two(self) -> bool:
        """Whether it is a send or a receive, in which the rest of the group takes no part."""
        return self.name.startswith(_POINT_TO_POINT_PREFIXES)

    def sent(self, args: tuple) -> list[Tensor]:
        """List the tensors that this rank sends."""
        if self.reads is None:
            return leaves(args, Tensor)
        return leaves([args[position] for position in self.reads], Tensor)

    def written(self, args: tuple) -> list[Tensor]:
        """List the tensors that the call fills. Unlike an op's, such an argument may be a list."""
        return leaves([args[position] for position in self.writes if position < len(args)], Tensor)

    def results(self, args: tuple, result: Any) -> list[Tensor]:
        """List the tensors that a call gave. A process group's method fills its arguments, and returns a task."""
        if self.owner == GROUP:
            return self.written(args)
        return super().results(args, result)


def intercept_collectives(patches: Patches) -> None:
    """Patch the methods of the process groups and a few ops. Every collective that Python code starts ends in one."""
    group_classes = [getattr(core, name) for name in dir(core) if name.startswith("ProcessGroup")]
    for cls in group_classes:
        for attribute in list(vars(cls)):
            if attribute.startswith(_METHOD_PREFIXES):
                patches.wrap(cls, attribute, functools.partial(_around_method, attribute))
    for owner, module in (("_C_ops", _C_ops), ("_legacy_C_ops", _legacy_C_ops)):
        for attribute in list(vars(module)):
            if traits.talks_to_ranks(attribute):
                patches.wrap(module, attribute, functools.partial(_around_op, owner, attribute))


def _around_method(attribute: str, method: Any, group: Any, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    if _is_unobserved():
        return method(group, *args, **kwargs)
    spec = _describe_method(attribute, method, group, args)
    return _run_observed(spec, args, kwargs)


def _around_op(owner: str, attribute: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    if _is_unobserved():
        return function(*args, **kwargs)
    op = describe(owner, attribute, function)
    spec = Collective(op.name, owner, attribute, function, op.writes, ranks=_ranks_of_op(op.name, args))
    return _run_observed(spec, args, kwargs)


def _is_unobserved() -> bool:
    return current.observer is SILENT and not current.is_replay


def _run_observed(spec: Collective, args: tuple, kwargs: dict) -> Any:
    """Announce a collective to the observer, and run it. In a replay, only the observer's `on_op` may run one."""
    __tracebackhide__ = True
    observer = current.observer
    if observer.on_collective is not None:
        observer.on_collective(spec, args)
    if observer.on_op is not None:
        return observer.on_op(spec, args, kwargs)
    refuse_in_replay("refused.collective")
    return spec.function(*args, **kwargs)


def _describe_method(attribute: str, method: Any, group: Any, args: tuple) -> Collective:
    """Describe one call of a process group's method."""
    name = attribute.replace("_on_calc_stream", "")
    ranks = ranks_of_group(group)
    source = None
    if name.startswith(("recv", "broadcast")) and len(args) > 1 and args[1] < len(ranks):
        source = ranks[args[1]]  # the argument is a position within the group
    is_source = source == dist.get_rank()
    positions = _tensor_positions(name, attribute, len(args), is_source)
    function = functools.partial(method, group)
    return Collective(name, GROUP, attribute, function, positions.written, ranks, positions.sent, source)


class _Positions(NamedTuple):
    """Which arguments a process group's method sends, and which it fills."""

    sent: tuple[int, ...]
    written: tuple[int, ...]


def _tensor_positions(name: str, attribute: str, argument_count: int, is_source: bool) -> _Positions:
    if name == "barrier" or argument_count == 0:
        return _Positions(sent=(), written=())
    if name.startswith("send") or is_source:
        return _Positions(sent=(0,), written=())
    if name.startswith(("recv", "broadcast")):
        return _Positions(sent=(), written=(0,))
    if name in _IN_PLACE_METHODS or argument_count == 1:
        return _Positions(sent=(0,), written=(0,))
    if attribute in _OLDER_OVERLOADS or _ARGUMENT_COUNT_OF_OLDER_OVERLOAD.get(attribute) == argument_count:
        return _Positions(sent=(0,), written=(1,))
    return _Positions(sent=(1,), written=(0,))


def _ranks_of_op(name: str, args: tuple) -> tuple[int, ...]:
    """Return the ranks that take part in one call of a collective op, or () if they are not known."""
    for argument, following in zip(args, args[1:]):  # a legacy op takes each attribute as a name and then a value
        if type(argument) is str and argument == "ring_id":
            return ranks_of_ring(following)
    if name == "sync_batch_norm":
        return tuple(range(dist.get_world_size()))
    position = _RING_POSITION.get(name)
    if position is None or position >= len(args):
        return ()
    return ranks_of_ring(args[position])
