"""Reads the program and the weights of a layer that `paddle.jit.load` has made."""

from __future__ import annotations

import contextlib
import importlib
import weakref
from types import ModuleType
from typing import Any

from ...core.paddle_errors import plain_cause
from ...messages import say
from ..layers import Layer
from ..tensors import Tensor
from .program import CannotInterpret, Program
from .reading import read_program

_MODULE_NAMES = ("paddle.jit.translated_layer", "paddle.jit.pir_translated_layer")  # Paddle 2.6 has only the first

_programs: weakref.WeakKeyDictionary[Any, Program] = weakref.WeakKeyDictionary()  # by Paddle's holder of each


def modules_of_loaded_layers() -> list[ModuleType]:
    """List the modules that define a class of loaded layers. Each runs them with its function `_run_dygraph`."""
    modules = []
    for name in _MODULE_NAMES:
        with contextlib.suppress(ImportError):
            modules.append(importlib.import_module(name))
    return modules


def is_loaded(layer: Layer) -> bool:
    """Return whether `paddle.jit.load` has made the layer."""
    return type(layer).__module__ in _MODULE_NAMES


def program_in(holder: Any) -> Program:
    """Return the program of one method of a loaded layer. Raise CannotInterpret if it cannot be read."""
    if not hasattr(holder, "output_vars"):
        raise CannotInterpret(say("unknown.exported_old"))
    if holder not in _programs:
        try:
            program = read_program(
                holder.infer_program, holder.input_vars, holder.output_vars, holder._suffix_varname_dict, {}
            )
        except Exception as error:
            raise CannotInterpret(say("unknown.exported_unread", error=plain_cause(error))) from None
        _programs[holder] = program
    return _programs[holder]


def input_names_of(layer: Layer) -> list[str]:
    """Name the inputs of a loaded layer's `forward`. Paddle 2.6 adds a suffix to the names, so none are given there."""
    holder = layer._program_holder_dict.get("forward")
    return [value.name for value in getattr(holder, "input_vars", ())]


def weights_of(layer: Layer) -> dict[str, Tensor]:
    """Return the parameters and buffers of a loaded layer, by their names in the file."""
    return {name: getattr(layer, attribute) for name, attribute in layer._persistable_var_name_dict.items()}


def may_write_infinity(layer: Layer) -> bool:
    """Return whether a loaded layer has an infinite constant, or a program that cannot be read."""
    try:
        return any(program_in(holder).has_infinite_constant for holder in layer._program_holder_dict.values())
    except CannotInterpret:
        return True
