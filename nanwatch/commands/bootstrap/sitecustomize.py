"""Starts nanwatch in every Python process under `nanwatch run`, as soon as that has imported Paddle.

It must not import Paddle itself: scripts set CUDA_VISIBLE_DEVICES and FLAGS_* before they do.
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
        script = importlib.import_module("nanwatch.integrations.script")
    except (ImportError, AttributeError) as error:
        print(f"nanwatch: this process is not watched: {error}", file=sys.stderr)
    else:
        script.watch_everything()


class _AfterPaddleImport:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Optional[importlib.machinery.ModuleSpec]:
        if name != "paddle":
            return None
        specs = (
            finder.find_spec(name, path)
            for finder in sys.meta_path
            if finder is not self and hasattr(finder, "find_spec")
        )
        spec: Any = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_watch(module: ModuleType) -> None:
                execute(module)
                _start_watching()

            spec.loader.exec_module = execute_and_watch
        return spec


def _run_the_one_that_this_hides() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AfterPaddleImport())
    _run_the_one_that_this_hides()
