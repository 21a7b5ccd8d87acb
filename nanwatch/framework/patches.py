"""Replaces attributes in a way that can be undone."""

from __future__ import annotations

import functools
from typing import Any, Callable, NamedTuple

from ..errors import NonFiniteError
from .observers import current, return_to

_ABSENT = object()


class _Patch(NamedTuple):
    """One attribute that was replaced."""

    owner: Any
    name: str
    original: Any  # _ABSENT if the owner did not have the attribute itself
    replacement: Any


class Patches:
    """A set of replacements that are undone together."""

    def __init__(self) -> None:
        self._applied: list[_Patch] = []

    def set(self, owner: Any, name: str, replacement: Any) -> None:
        """Make `owner.name` be `replacement`."""
        original = vars(owner).get(name, _ABSENT)
        setattr(owner, name, replacement)
        self._applied.append(_Patch(owner, name, original, replacement))

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Make calls of `owner.name` go to `around(original, *args, **kwargs)`."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            observer = current.observer
            try:
                if not self._applied:  # the patches are undone, but someone has kept this wrapper
                    return original(*args, **kwargs)
                return around(original, *args, **kwargs)
            except NonFiniteError as stop:  # the frames below here are nanwatch's own, and would only hide the user's
                raise stop.with_traceback(None) from None
            except BaseException:
                return_to(observer)
                raise

        self.set(owner, name, wrapper)

    def undo(self) -> None:
        """Put back the originals, the newest patch first.

        Where someone has patched over ours, theirs stays, and our wrapper only calls the original from now on.
        """
        while self._applied:
            owner, name, original, replacement = self._applied.pop()
            if vars(owner).get(name) is not replacement:
                continue
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)
