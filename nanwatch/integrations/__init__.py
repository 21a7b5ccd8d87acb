"""Callbacks for training toolkits. Each module, and so each toolkit, is imported only when it is used."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name in ("hapi", "paddleclas", "paddledet", "paddlets", "trainer"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
