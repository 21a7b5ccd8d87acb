"""Starts nanwatch in every Python process under `nanwatch run`, at its first layer call.

It must not import Paddle itself: scripts set CUDA_VISIBLE_DEVICES and FLAGS_* before they do.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any, Optional


def _arm(paddle: Any) -> None:
    layer_class, call = paddle.nn.Layer, paddle.nn.Layer.__call__
    started = False

    def first_call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal started
        if started:
            return call(self, *args, **kwargs)
        started = True
        is_outermost = vars(layer_class)["__call__"] is first_call
        if is_outermost:
            layer_class.__call__ = call
        try:
            script = importlib.import_module("nanwatch.integrations.script")
        except ImportError as error:
            print(f"nanwatch: this process is not watched: {error}", file=sys.stderr)
        else:
            script.watch_everything(os.environ.get("NANWATCH_OPTIONS", "{}"))
        return (layer_class.__call__ if is_outermost else call)(self, *args, **kwargs)

    layer_class.__call__ = first_call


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

            def execute_and_arm(module: ModuleType) -> None:
                execute(module)
                _arm(module)

            spec.loader.exec_module = execute_and_arm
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
