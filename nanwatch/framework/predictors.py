"""Hears of each run of a `paddle.inference` Predictor, with its inputs and outputs."""

from __future__ import annotations

import contextlib
import os
import weakref
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np
import paddle
from paddle import inference

from .observers import unobserved
from .patches import Patches


class Source(NamedTuple):
    """Says what a Predictor was made from."""

    program_path: str | None  # None if the model was not loaded from a file
    weights_path: str | None
    uses_tensorrt: bool = False
    versions: tuple = ()  # of the files, when the Predictor read them

    def has_files(self) -> bool:
        """Return whether the files still are those that the Predictor read."""
        return self.program_path is not None and self.versions == _versions_of(self.program_path, self.weights_path)


def _versions_of(*paths: str | None) -> tuple:
    versions = []
    for path in filter(None, paths):
        with contextlib.suppress(OSError):
            status = os.stat(path)
            versions.append((status.st_mtime_ns, status.st_size))
    return tuple(versions)


class Prediction(NamedTuple):
    """One run of a Predictor. An input or output that cannot be read as an array is left out."""

    source: Source
    inputs: dict[str, np.ndarray]
    outputs: dict[str, np.ndarray]


def intercept_predictors(patches: Patches, listener: Callable[[Prediction], None]) -> None:
    """Have the listener told after each run."""
    sources: weakref.WeakKeyDictionary[Any, Source] = weakref.WeakKeyDictionary()

    def around_create(create: Any, config: Any) -> Any:
        source = _source_of(config)  # before the Predictor takes the config over
        predictor = create(config)
        sources[predictor] = source
        return predictor

    def around_clone(clone: Any, predictor: Any, *args: Any) -> Any:
        twin = clone(predictor, *args)
        if predictor in sources:
            sources[twin] = sources[predictor]
        return twin

    def around_run(run: Any, predictor: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        given = [*args, *kwargs.values()]
        # The inputs are copied first, since an optimized program may write to them.
        inputs = _arrays(predictor.get_input_names(), predictor.get_input_handle, *given)
        result = run(predictor, *args, **kwargs)
        if given:
            outputs = _arrays(predictor.get_output_names(), predictor.get_output_handle, result)
        else:
            outputs = _arrays(predictor.get_output_names(), predictor.get_output_handle)
        listener(Prediction(sources.get(predictor, Source(None, None)), inputs, outputs))
        return result

    patches.wrap(inference, "create_predictor", around_create)
    patches.wrap(inference.Predictor, "clone", around_clone)
    patches.wrap(inference.Predictor, "run", around_run)


def _source_of(config: Any) -> Source:
    with contextlib.suppress(Exception):
        if not config.model_from_memory() and config.prog_file():
            weights_path = None
            if config.params_file():
                weights_path = os.path.abspath(config.params_file())
            program_path = os.path.abspath(config.prog_file())
            versions = _versions_of(program_path, weights_path)
            return Source(program_path, weights_path, config.tensorrt_engine_enabled(), versions)
    return Source(None, None)


def _arrays(names: Sequence[str], handle_of: Any, tensors: Sequence[paddle.Tensor] | None = None) -> dict[str, Any]:
    """Copy the named tensors to the host: those that are given, or else those behind the Predictor's handles."""
    arrays = {}
    for index, name in enumerate(names):
        with contextlib.suppress(Exception), unobserved():
            if tensors is None:
                arrays[name] = handle_of(name).copy_to_cpu()
            else:
                arrays[name] = tensors[index].numpy()
    return arrays
