"""Finds what a replay has left changed in the program, so that the report can name it.

The sandbox restores what can be reached from the layers' attributes. Globals, closures, class attributes and iterators
are shared with other code and other threads, so they are not restored. They are only compared before and after.
"""

from __future__ import annotations

import array
import functools
import inspect
import queue
import threading
import zlib
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any, Callable, Iterable, NamedTuple, Sequence

import numpy as np

from ..core import objects
from ..core.code_names import content_of, names_in
from ..core.sites import is_user_file
from ..core.trees import ATOMS
from ..framework import layers
from ..framework.layers import Layer
from ..framework.tensors import Tensor

_MAX_OBJECTS = 20_000  # the search stops after this many
_MAX_ARRAY_BYTES = 64 << 20  # a larger array is not compared
_LIBRARY_PACKAGES = ("builtins", "paddle", "numpy")  # the attributes of their classes are not compared


class _Watched(NamedTuple):
    """Holds the earlier contents of one variable or object that the replayed code can reach."""

    name: str  # of the variable or attribute that leads to it
    read: Callable[[], list[Any]]
    before: list[Any]

    def has_changed(self) -> bool:
        now = self.read()
        if len(now) != len(self.before):
            return True
        return not all(_is_same(new, old) for new, old in zip(now, self.before))


class SideEffects:
    """Remembers what the code of some layers can reach. Create it before the layers run again."""

    def __init__(self, called: Sequence[Layer]) -> None:
        self._watched: list[_Watched] = []
        self._iterators: list[str] = []  # nothing shows whether one has been advanced
        self._seen: set[int] = set()  # the ids of the objects that were visited
        self._pending: list[tuple[str, Any]] = []  # the objects still to visit, each with the name that leads to it
        for layer in called:
            self._add_layer(layer)
        while self._pending and len(self._seen) < _MAX_OBJECTS:
            name, node = self._pending.pop()
            self._visit(name, node)

    def names(self) -> list[str]:
        """Name the variables and attributes that have changed, or may have. Each name comes once."""
        changed = [watched.name for watched in self._watched if watched.has_changed()]
        return list(dict.fromkeys([*changed, *self._iterators]))

    def _visit_later(self, name: str, nodes: Iterable[Any]) -> None:
        for node in nodes:
            self._pending.append((name, node))

    def _add_layer(self, layer: Layer) -> None:
        self._visit_later("a hook", layers.hooks_of(layer))
        if not layers.is_builtin(layer):
            self._add_members_used(layer, "forward")

    def _add_members_used(self, owner: Any, entry_point: str) -> None:
        """Add a method, the attributes and methods that its code names, those that they name, and so on."""
        names = [entry_point]
        for name in names:  # the list grows during the loop
            member = inspect.getattr_static(owner, name, None)
            if isinstance(member, (staticmethod, classmethod, MethodType)):
                member = member.__func__
            self._pending.append((name, member))
            if isinstance(member, FunctionType):
                code = inspect.unwrap(member).__code__
                if is_user_file(code.co_filename):
                    names += sorted(names_in(code).difference(names))

    def _visit(self, name: str, node: Any) -> None:
        """Remember the contents of an object, and queue the objects that it refers to."""
        if type(node) in ATOMS or isinstance(node, (Layer, Tensor, ModuleType)) or id(node) in self._seen:
            return
        self._seen.add(id(node))
        if isinstance(node, FunctionType):
            self._add_function(node)
        elif isinstance(node, MethodType):
            self._visit_later(name, [node.__self__, node.__func__])
        elif isinstance(node, functools.partial):
            self._visit_later(name, [node.func, *node.args, *node.keywords.values()])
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
            self._visit_later(name, [vars(node)])
        else:
            contents = self._watch(name, functools.partial(objects.contents_of, node))
            self._visit_later(name, contents[:_MAX_OBJECTS])

    def _add_function(self, function: FunctionType) -> None:
        """Add the function that this one wraps. For the user's own, add the closure variables and globals it uses."""
        wrapped = getattr(function, "__wrapped__", None)
        self._pending.append((function.__name__, wrapped))
        code = function.__code__
        if not is_user_file(code.co_filename):
            return
        if function.__closure__ is not None:
            for name, cell in zip(code.co_freevars, function.__closure__):
                if name != "__class__":  # Python adds this one for `super()`
                    self._add_variable(name, functools.partial(content_of, cell))
        globals_used = names_in(code) & function.__globals__.keys()
        for name in sorted(globals_used):
            self._add_variable(name, functools.partial(function.__globals__.get, name))

    def _add_class(self, cls: type) -> None:
        """Add the data attributes of a class."""
        package, _, _ = cls.__module__.partition(".")
        if package in _LIBRARY_PACKAGES:
            return
        attributes = vars(cls)
        for name, value in attributes.items():
            if name.startswith("__") or callable(value):
                continue
            self._add_variable(f"{cls.__name__}.{name}", functools.partial(attributes.get, name))

    def _add_variable(self, name: str, read: Callable[[], Any]) -> None:
        """Remember what a variable is bound to, and queue that object."""
        (value,) = self._watch(name, lambda: [read()])
        self._pending.append((name, value))

    def _watch(self, name: str, read: Callable[[], list[Any]]) -> list[Any]:
        """Remember what `read` returns now, and return it."""
        before = read()
        self._watched.append(_Watched(name, read, before))
        return before


def _is_same(now: Any, before: Any) -> bool:
    """Compare numbers and strings by value, and everything else by identity."""
    if type(now) in ATOMS and type(before) is type(now) and now == before:
        return True
    return now is before
