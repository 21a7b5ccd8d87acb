"""The compiled core: C twins of what runs in every healthy step, for each layer, op and tensor.

Each twin handles the ordinary case and hands anything else to the Python code, which stays the specification. A module
that has twins ends by sharing its classes with the core and taking the twins in.
"""

from __future__ import annotations

import contextlib
import importlib
import os
from typing import Any

_WANTED = os.environ.get("NANWATCH_CORE", "").strip().lower()

compiled: Any = None  # None where the Python core serves
if _WANTED != "python":
    with contextlib.suppress(ImportError):
        compiled = importlib.import_module(f"{__name__}._compiled")


def core_in_use() -> str:
    """Raises ValueError if that is not the one that NANWATCH_CORE asks for."""
    if _WANTED not in ("", "python", "native"):
        raise ValueError(f"NANWATCH_CORE must be 'python' or 'native', not {_WANTED!r}")
    if _WANTED == "native" and compiled is None:
        raise ValueError("NANWATCH_CORE is 'native', but nanwatch was installed without a C compiler")
    return "python" if compiled is None else f"native ({compiled.instructions})"
