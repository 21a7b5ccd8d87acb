"""Finds the entry points of Paddle's ops, and wraps each so that it reports to the thread's observer."""

from __future__ import annotations

import math
from typing import Any, Callable

import numpy as np
from paddle import _C_ops, _legacy_C_ops
from paddle.base import core

from .. import native
from ..core import traits
from ..core.calls import writes_first_argument
from ..core.trees import leaves
from .aliases import replace_aliases
from .observers import current, return_to
from .patches import Patches
from .tensors import Tensor

_OWNERS = {"_C_ops": _C_ops, "_legacy_C_ops": _legacy_C_ops, "Tensor": Tensor}
_INFINITIES = frozenset({math.inf, -math.inf, "inf", "-inf"})  # Paddle 2.6 passes some numbers as text

# The positions of the arguments that an op writes, where its name does not tell.
_WRITTEN_ARGUMENTS = {
    "assign_out_": (1,),
    "batch_norm": (1, 2),
    "batch_norm_": (0, 1, 2),
    "sync_batch_norm_": (1, 2),
    "set_value": (0,),
}


class OpSpec:
    """Describes one way to call an op. `owner` and `attribute` say where it lives, so another process can find it."""

    __slots__ = (
        "attribute",
        "function",
        "is_composite",
        "is_in_place",
        "name",
        "only_computes",
        "owner",
        "random",
        "writes",
    )

    def __init__(self, name: str, owner: str, attribute: str, function: Any, writes: tuple[int, ...] = ()) -> None:
        self.name = name
        self.owner = owner
        self.attribute = attribute
        self.function = function
        self.writes = writes  # the positions of the arguments that it changes
        self.is_composite = owner == "python"  # it runs Python code, or a whole graph
        self.random = name in traits.RANDOM or self.is_composite  # it may draw random numbers
        # Its result is one of its arguments. BatchNorm's is not: it only updates its statistics on the side.
        self.is_in_place = len(writes) == 1 or 0 in writes
        self.only_computes = not (writes or self.random or name == "register_hook")

    def results(self, args: tuple, result: Any) -> list[Tensor]:
        """List the tensors that a call gave."""
        if result is None:  # as some in-place ops return
            return self.written(args)
        return leaves(result, Tensor)

    def written(self, args: tuple) -> list[Tensor]:
        """List the tensors among the arguments that a call changes."""
        tensors = []
        for position in self.writes:
            if position < len(args) and isinstance(args[position], Tensor):
                tensors.append(args[position])
        return tensors


def outs_in(kwargs: dict) -> list[Tensor]:
    """List the tensors that an op is given as `out=`. It fills them, and they stand for its results from then on."""
    out = kwargs.get("out")
    if out is None:
        return []
    return leaves(out, Tensor)


def describe(owner: str, attribute: str, function: Any) -> OpSpec:
    """Return the OpSpec of `function`, which is the named attribute of `_C_ops`, `_legacy_C_ops` or `Tensor`."""
    if owner == "Tensor":
        name = traits.TENSOR_METHODS[attribute]
    else:
        name = attribute.rstrip("_")
        name = traits.RENAMED.get(name, name)
    return OpSpec(name, owner, attribute, function, _written_positions(owner, attribute))


def _written_positions(owner: str, attribute: str) -> tuple[int, ...]:
    if attribute == "set_value" and owner != "Tensor":  # unlike the method, this op returns a new tensor
        return ()
    if attribute in _WRITTEN_ARGUMENTS:
        return _WRITTEN_ARGUMENTS[attribute]
    if writes_first_argument(attribute):
        return (0,)
    return ()


def find_op(owner: str, attribute: str) -> OpSpec | None:
    """Find the op that a file names. Return None unless it exists here and only computes."""
    if owner == "Tensor":
        is_allowed = attribute in traits.TENSOR_METHODS and attribute != "_register_grad_hook"
    else:
        is_allowed = owner in _OWNERS and traits.is_safe_to_load(attribute)
    if not is_allowed:
        return None
    function = getattr(_OWNERS[owner], attribute, None)
    if not callable(function):
        return None
    return describe(owner, attribute, function)


def observed(spec: OpSpec) -> Callable[..., Any]:
    """Return a wrapper that hands each call of an op to the thread's observer. native/observers.c has its twin."""
    function = spec.function

    def op(*args: Any, **kwargs: Any) -> Any:
        if kwargs and kwargs.get("out") is not None and not spec.is_composite:
            return writing_op(*args, **kwargs)
        observer = current.observer
        if observer.on_op is None:
            return function(*args, **kwargs)
        try:
            return observer.on_op(spec, args, kwargs)
        except BaseException:
            return_to(observer)
            raise

    def writing_op(*args: Any, **kwargs: Any) -> Any:
        observer = current.observer
        try:
            if observer.before_write is not None:
                overwritten = spec.written(args)[:1] + outs_in(kwargs)
                for tensor in overwritten:
                    observer.before_write(tensor)
            if observer.on_op is None:
                return function(*args, **kwargs)
            return observer.on_op(spec, args, kwargs)
        except BaseException:
            return_to(observer)
            raise

    wrapper: Any = op
    if spec.is_in_place:
        wrapper = writing_op
    _name_after(wrapper, spec)
    wrapper = native.op_twin(wrapper, spec)
    if spec.name in traits.CONSTANT_WRITERS:
        wrapper = _announcing_infinities(wrapper)
        _name_after(wrapper, spec)
    return wrapper


def _name_after(wrapper: Any, spec: OpSpec) -> None:
    """Make a wrapper look like the op that it wraps."""
    wrapper.__name__ = spec.attribute
    wrapper.__qualname__ = spec.attribute
    wrapper.__wrapped__ = spec.function


def _announcing_infinities(op: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap an op that writes a given number, so that the observer learns when that is an infinity."""

    def constant_op(*args: Any, **kwargs: Any) -> Any:
        handler = current.observer.on_infinity
        if handler is not None:
            for argument in args:
                if isinstance(argument, (float, np.floating, str)) and argument in _INFINITIES:
                    handler(float(argument))
        return op(*args, **kwargs)

    return constant_op


def intercept_ops(patches: Patches) -> None:
    """Replace each op by its wrapper, both where it lives and wherever a module has imported it."""
    replacements = {}
    for owner_name, owner in _OWNERS.items():
        for attribute, function in _ops_in(owner):
            wrapper = _wrapper_for(owner_name, attribute, function)
            patches.set(owner, attribute, wrapper)
            if owner is not Tensor:
                replacements[id(function)] = wrapper
            if owner is _C_ops:
                # If another tool has wrapped an op before us, the aliases of that op still hold the original.
                original = getattr(core.pir.ops, attribute, None)
                if original is not None and original is not function:
                    replacements[id(original)] = observed(describe(owner_name, attribute, original))
    replace_aliases(patches, replacements)


def _ops_in(owner: Any) -> list[tuple[str, Any]]:
    """List the names and functions of an owner's ops, except for `run_program` and the collectives.

    Those have wrappers of their own.
    """
    ops = []
    for attribute, function in list(vars(owner).items()):
        if owner is Tensor:
            is_op = attribute in traits.TENSOR_METHODS
        else:
            is_op = not attribute.startswith("__")
        if is_op and callable(function) and attribute != "run_program" and not traits.talks_to_ranks(attribute):
            ops.append((attribute, function))
    return ops


_wrappers: dict[tuple[str, str], Any] = {}  # by owner and attribute; kept from one watch to the next


def _wrapper_for(owner: str, attribute: str, function: Any) -> Any:
    """Return the wrapper of an op. `function` may be that wrapper itself, if someone has put it back after a watch."""
    wrapper = _wrappers.get((owner, attribute))
    if wrapper is not None and (wrapper is function or wrapper.__wrapped__ is function):
        return wrapper
    wrapper = observed(describe(owner, attribute, function))
    _wrappers[owner, attribute] = wrapper
    return wrapper
