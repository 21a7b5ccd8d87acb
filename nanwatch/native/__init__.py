"""The compiled core: C twins of the few things that run for every layer, op and tensor.

Each twin handles the ordinary case and hands anything else to the Python code, which stays the specification.
"""

from __future__ import annotations

import importlib
import os
from typing import Any


def _choose() -> Any:
    wanted = os.environ.get("NANWATCH_CORE", "").strip().lower()
    if wanted not in ("", "python", "native"):
        raise ValueError(f"NANWATCH_CORE must be 'python' or 'native', not {wanted!r}")
    if wanted == "python":
        return None
    try:
        return importlib.import_module(f"{__name__}._compiled")
    except ImportError as error:
        if wanted == "native":
            raise ValueError("NANWATCH_CORE is 'native', but nanwatch was installed without a C compiler") from error
        return None


compiled = _choose()  # None where the Python core serves


def core_in_use() -> str:
    return "python" if compiled is None else f"native ({compiled.instructions})"
