"""Finds what a replay has left changed in the program, so that the report can name it.

The sandbox puts back what hangs from the layers. Globals, closures, class attributes and iterators are shared with
other code and other threads, so they are only compared before and after.
"""

from __future__ import annotations

import array
import functools
import inspect
import queue
import threading
import zlib
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np

from ..core import objects
from ..core.sites import is_user_file
from ..core.trees import ATOMS
from ..framework import layers
from ..framework.layers import Layer
from ..framework.tensors import Tensor

_MAX_OBJECTS = 20_000
_MAX_ARRAY_BYTES = 64 << 20


class _Watched(NamedTuple):
    """One thing that the replayed code can reach."""

    name: str  # of the variable or attribute that leads to it
    read: Callable[[], list[Any]]
    before: list[Any]

    def has_changed(self) -> bool:
        now = self.read()
        if len(now) != len(self.before):
            return True
        return not all(map(_is_same, now, self.before))


class SideEffects:
    """Is made before the layers are run again."""

    def __init__(self, called: Sequence[Layer]) -> None:
        self._watched: list[_Watched] = []
        self._iterators: list[str] = []  # nothing shows whether one has been advanced
        self._seen: set[int] = set()
        self._pending: list[tuple[str, Any]] = []
        for layer in called:
            self._add_layer(layer)
        while self._pending and len(self._seen) < _MAX_OBJECTS:
            self._add(*self._pending.pop())

    def names(self) -> list[str]:
        """Name the variables and attributes that are not as they were, or may not be."""
        changed = [each.name for each in self._watched if each.has_changed()]
        return list(dict.fromkeys([*changed, *self._iterators]))

    def _add_layer(self, layer: Layer) -> None:
        self._pending += [("a hook", hook) for hook in layers.hooks_of(layer)]
        if not layers.is_builtin(layer):
            self._add_members_used(layer, "forward")

    def _add_members_used(self, owner: Any, entry_point: str) -> None:
        """Add a method, and the attributes and other methods that it names, in turn."""
        names = [entry_point]
        for name in names:
            member = inspect.getattr_static(owner, name, None)
            if isinstance(member, (staticmethod, classmethod, MethodType)):
                member = member.__func__
            self._pending.append((name, member))
            if isinstance(member, FunctionType):
                code = inspect.unwrap(member).__code__
                if is_user_file(code.co_filename):
                    names += sorted(_names_in(code).difference(names))

    def _add(self, name: str, node: Any) -> None:
        if type(node) in ATOMS or isinstance(node, (Layer, Tensor, ModuleType)) or id(node) in self._seen:
            return
        self._seen.add(id(node))
        if isinstance(node, FunctionType):
            self._add_function(node)
        elif isinstance(node, MethodType):
            self._pending += [(name, node.__self__), (name, node.__func__)]
        elif isinstance(node, functools.partial):
            self._pending += [(name, each) for each in (node.func, *node.args, *node.keywords.values())]
        elif isinstance(node, type):
            self._add_class(node)
        elif isinstance(node, Iterator):
            self._iterators.append(name)
        elif isinstance(node, (np.ndarray, array.array)):
            if np.asarray(node).nbytes <= _MAX_ARRAY_BYTES:
                self._watch(name, lambda: [zlib.crc32(node.tobytes())])
        elif isinstance(node, (queue.Queue, queue.SimpleQueue)):
            self._watch(name, lambda: [node.qsize()])
        elif isinstance(node, threading.local):
            self._pending += [(name, vars(node))]
        else:
            contents = self._watch(name, functools.partial(objects.contents_of, node))
            self._pending += [(name, each) for each in contents[:_MAX_OBJECTS]]

    def _add_function(self, function: FunctionType) -> None:
        self._pending.append((function.__name__, getattr(function, "__wrapped__", None)))
        code = function.__code__
        if not is_user_file(code.co_filename):
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            if name != "__class__":
                self._add_variable(name, functools.partial(_content_of, cell))
        for name in sorted(_names_in(code) & function.__globals__.keys()):
            self._add_variable(name, functools.partial(function.__globals__.get, name))

    def _add_class(self, cls: type) -> None:
        if cls.__module__.partition(".")[0] in ("builtins", "paddle", "numpy"):
            return
        for name, value in vars(cls).items():
            if not (name.startswith("__") or callable(value)):
                self._add_variable(f"{cls.__name__}.{name}", functools.partial(vars(cls).get, name))

    def _add_variable(self, name: str, read: Callable[[], Any]) -> None:
        (value,) = self._watch(name, lambda: [read()])
        self._pending.append((name, value))

    def _watch(self, name: str, read: Callable[[], list[Any]]) -> list[Any]:
        before = read()
        self._watched.append(_Watched(name, read, before))
        return before


def _names_in(code: CodeType) -> set[str]:
    """Collect the names of the globals and attributes that a function uses, in its inner functions too."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= _names_in(constant)
    return names


def _content_of(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None


def _is_same(now: Any, before: Any) -> bool:
    if type(now) in ATOMS and type(before) is type(now) and now == before:
        return True
    return now is before
