"""Reversible replacement of attributes."""

from __future__ import annotations

import functools
from typing import Any, Callable

from ..errors import NonFiniteError
from .observers import current, return_to

_ABSENT = object()


class Patches:
    def __init__(self) -> None:
        self._undo: list[tuple[Any, str, Any, Any]] = []

    def set(self, owner: Any, name: str, replacement: Any) -> None:
        original = vars(owner).get(name, _ABSENT)
        setattr(owner, name, replacement)
        self._undo.append((owner, name, original, replacement))

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Make calls of `owner.name` go to `around(original, *args, **kwargs)`."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            observer = current.observer
            try:
                return around(original, *args, **kwargs) if self._undo else original(*args, **kwargs)
            except NonFiniteError as stop:  # the frames below here are nanwatch's own, and would only hide the user's
                raise stop.with_traceback(None) from None
            except BaseException:
                return_to(observer)
                raise

        self.set(owner, name, wrapper)

    def undo(self) -> None:
        """Where someone has patched over ours, theirs stays, and ours only forwards from now on."""
        while self._undo:
            owner, name, original, replacement = self._undo.pop()
            if vars(owner).get(name) is not replacement:
                continue
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)
