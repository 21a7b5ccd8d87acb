"""Finds the entry points of Paddle's ops, and wraps each so that it reports to the thread's observer."""

from __future__ import annotations

import math
import sys
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, Callable

import numpy as np
from paddle import _C_ops, _legacy_C_ops
from paddle.base import core

from .. import native
from ..core import traits
from ..core.calls import writes_first_argument
from ..core.trees import leaves
from .observers import current, return_to
from .patches import Patches
from .tensors import Tensor

_OWNERS = {"_C_ops": _C_ops, "_legacy_C_ops": _legacy_C_ops, "Tensor": Tensor}
_INFINITIES = frozenset({math.inf, -math.inf, "inf", "-inf"})  # Paddle 2.6 passes some numbers as text
_WRITTEN_ARGUMENTS = {
    "assign_out_": (1,),
    "batch_norm": (1, 2),
    "batch_norm_": (0, 1, 2),
    "sync_batch_norm_": (1, 2),
    "set_value": (0,),
}


class OpSpec:
    """One way into an op. `owner` and `attribute` say where it lives, so that another process can find it."""

    # fmt: off
    __slots__ = (
        "attribute", "function", "is_composite", "is_in_place", "name", "only_computes", "owner", "random", "writes",
    )
    # fmt: on

    def __init__(self, name: str, owner: str, attribute: str, function: Any, writes: tuple[int, ...] = ()) -> None:
        self.name, self.owner, self.attribute, self.function, self.writes = name, owner, attribute, function, writes
        self.is_composite = owner == "python"  # it runs Python code, or a whole graph
        self.random = name in traits.RANDOM or self.is_composite
        # Its result is one of its arguments. BatchNorm's is not: it only updates its statistics on the side.
        self.is_in_place = len(writes) == 1 or 0 in writes
        self.only_computes = not (writes or self.random or name == "register_hook")

    def results(self, args: tuple, result: Any) -> list[Tensor]:
        """The tensors that a call gave. Some in-place ops return None."""
        return self.written(args) if result is None else leaves(result, Tensor)

    def written(self, args: tuple) -> list[Tensor]:
        return [args[index] for index in self.writes if index < len(args) and isinstance(args[index], Tensor)]


def outs_in(kwargs: dict) -> list[Tensor]:
    """List the tensors that an op is given as `out=`. It fills them, and they stand for its results from then on."""
    out = kwargs.get("out")
    if out is None:
        return []
    return leaves(out, Tensor)


def describe(owner: str, attribute: str, function: Any) -> OpSpec:
    writes = _WRITTEN_ARGUMENTS.get(attribute, (0,) if writes_first_argument(attribute) else ())
    if owner == "Tensor":
        return OpSpec(traits.TENSOR_METHODS[attribute], owner, attribute, function, writes)
    name = attribute.rstrip("_")
    if attribute == "set_value":  # unlike the method, this op returns a new tensor
        writes = ()
    return OpSpec(traits.RENAMED.get(name, name), owner, attribute, function, writes)


def find_op(owner: str, attribute: str) -> OpSpec | None:
    """The op that a file names, if it exists here and only computes."""
    if owner == "Tensor":
        allowed = attribute in traits.TENSOR_METHODS and attribute != "_register_grad_hook"
    else:
        allowed = owner in _OWNERS and traits.is_arithmetic(attribute)
    function = getattr(_OWNERS[owner], attribute, None) if allowed else None
    return describe(owner, attribute, function) if callable(function) else None


def observed(spec: OpSpec) -> Callable[..., Any]:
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
                for tensor in [*spec.written(args)[:1], *outs_in(kwargs)]:
                    observer.before_write(tensor)
            if observer.on_op is None:
                return function(*args, **kwargs)
            return observer.on_op(spec, args, kwargs)
        except BaseException:
            return_to(observer)
            raise

    wrapper: Any = writing_op if spec.is_in_place else op
    _name_after(wrapper, spec)
    wrapper = native.op_twin(wrapper, spec)
    if spec.name in traits.CONSTANT_WRITERS:
        wrapper = _announcing_infinities(wrapper)
        _name_after(wrapper, spec)
    return wrapper


def _name_after(wrapper: Any, spec: OpSpec) -> None:
    wrapper.__name__ = wrapper.__qualname__ = spec.attribute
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


_wrappers: dict[tuple[str, str], Any] = {}


def _wrapper_for(owner: str, attribute: str, function: Any) -> Any:
    wrapper = _wrappers.get((owner, attribute))
    if wrapper is not function and (wrapper is None or wrapper.__wrapped__ is not function):
        wrapper = _wrappers[owner, attribute] = observed(describe(owner, attribute, function))
    return wrapper


def intercept_ops(patches: Patches) -> None:
    replacements = {}
    for owner_name, owner in _OWNERS.items():
        for attribute, function in list(vars(owner).items()):
            wanted = attribute in traits.TENSOR_METHODS if owner is Tensor else not attribute.startswith("__")
            is_wrapped_elsewhere = attribute == "run_program" or traits.talks_to_ranks(attribute)
            if wanted and callable(function) and not is_wrapped_elsewhere:
                wrapper = _wrapper_for(owner_name, attribute, function)
                patches.set(owner, attribute, wrapper)
                if owner is not Tensor:
                    replacements[id(function)] = wrapper
                # Where another tool has wrapped an op before us, its aliases still hold the bare one.
                bare = getattr(core.pir.ops, attribute, None) if owner is _C_ops else None
                if bare is not None and bare is not function:
                    replacements[id(bare)] = observed(describe(owner_name, attribute, bare))
    replace_aliases(patches, replacements)


_aliases: dict[str, tuple[int, int, list[str]]] = {}  # by module: its id, its size, and `_names_to_look_at`


def replace_aliases(patches: Patches, replacements: dict[int, Any]) -> None:
    """Patch the names that modules bound to these functions earlier, as `from paddle.linalg import matmul` does."""
    for name, module in sys.modules.copy().items():
        if not issubclass(type(module), ModuleType):
            continue
        members = _members_of(module)
        known = _aliases.get(name)
        if known is None or known[0] != id(module) or known[1] != len(members):
            known = _aliases[name] = (id(module), len(members), _names_to_look_at(name, module))
        for key in known[2]:
            value = members.get(key)
            if id(value) not in replacements and type(value) is FunctionType:  # it may be an earlier watch's wrapper
                value = getattr(value, "__wrapped__", None)
            if id(value) in replacements:
                patches.set(module, key, replacements[id(value)])


def _members_of(module: ModuleType) -> dict[str, Any]:
    """Read a module's names without waking one that loads itself at its first use."""
    return ModuleType.__getattribute__(module, "__dict__")


def _names_to_look_at(name: str, module: ModuleType) -> list[str]:
    members = _members_of(module)
    is_compiled = ".libpaddle" in getattr(members.get("__spec__"), "name", members.get("__name__", ""))
    if is_compiled or module is _C_ops or module is _legacy_C_ops or name.startswith("nanwatch."):
        return []
    return [key for key, value in list(members.items()) if _may_be_patched(value)]


def _may_be_patched(value: object) -> bool:
    if type(value) is FunctionType:
        is_wanted = "save" in value.__name__ or value.__name__ in ("vector_to_parameters", "load_state_dict")
        return is_wanted and str(value.__module__).startswith("paddle.")
    return type(value) is BuiltinFunctionType and "paddle" in str(value.__module__ or "paddle")
