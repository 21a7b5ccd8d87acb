"""Helps with state that several threads share."""

from __future__ import annotations

import contextlib
import threading
import weakref
from typing import NamedTuple, TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class ThreadRef(NamedTuple):
    """Names a thread without keeping its object alive, since a subclass of `Thread` may hold a model."""

    ref: weakref.ref[threading.Thread]

    def is_alive(self) -> bool:
        thread = self.ref()
        return thread is not None and thread.is_alive()


def this_thread() -> ThreadRef:
    return ThreadRef(weakref.ref(threading.current_thread()))


def copy_of_shared(shared: weakref.WeakKeyDictionary[_Key, _Value]) -> dict[_Key, _Value]:
    """Copy a weak dictionary. A loop over the dictionary itself fails if another thread adds a key meanwhile."""
    copy = {}
    for ref in shared.keyrefs():
        key = ref()
        if key is not None:
            with contextlib.suppress(KeyError):  # another thread has taken it out
                copy[key] = shared[key]
    return copy
