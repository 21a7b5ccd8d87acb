"""Starts nanwatch in every Python process under `nanwatch run`, as soon as that process has imported Paddle.

This module must not import Paddle itself: scripts set CUDA_VISIBLE_DEVICES and FLAGS_* before they import it.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any, Optional


def _start_watching() -> None:
    try:
        needed = importlib.import_module("nanwatch.framework.needed")
    except ImportError as error:  # the script may start a Python that has no nanwatch
        print(f"nanwatch: this process is not watched: {error}", file=sys.stderr)
        return
    if needed.check_paddle():
        request = importlib.import_module("nanwatch.auditing.request").requested()
        if request is not None:
            importlib.import_module("nanwatch.auditing.script").audit_first_steps(request)
        importlib.import_module("nanwatch.integrations.script").watch_everything()


class _PaddleImportHook:
    """Lets the other finders on `sys.meta_path` find Paddle, and starts the watch when Paddle has been loaded."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Optional[importlib.machinery.ModuleSpec]:
        if name != "paddle":
            return None
        spec = self._ask_other_finders(name, path)
        if spec is not None and spec.loader is not None:
            _watch_after_loading(spec.loader)
        return spec

    def _ask_other_finders(self, name: str, path: Any) -> Optional[importlib.machinery.ModuleSpec]:
        for finder in sys.meta_path:
            if finder is self or not hasattr(finder, "find_spec"):
                continue
            spec = finder.find_spec(name, path)
            if spec is not None:
                return spec
        return None


def _watch_after_loading(loader: Any) -> None:
    """Make a loader start the watch after it has run its module."""
    exec_module = loader.exec_module

    def exec_module_and_watch(module: ModuleType) -> None:
        exec_module(module)
        _start_watching()

    loader.exec_module = exec_module_and_watch


def _run_hidden_sitecustomize() -> None:
    """Take this folder off `sys.path`, and run the `sitecustomize` that Python would have run without it, if any."""
    this_folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != this_folder]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _PaddleImportHook())
    _run_hidden_sitecustomize()
