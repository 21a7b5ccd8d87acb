"""Tells a listener about loads, and about the other writes to weights and buffers that run no op."""

from __future__ import annotations

import functools
from typing import Any, Callable, Protocol

import paddle
from paddle.base import core

from ..aliases import replace_aliases
from ..layers import Layer, Structure, buffers_of, is_built
from ..observers import current, is_watched, unobserved
from ..optimizers import Optimizer
from ..patches import Patches
from ..tensors import Tensor
from .arguments import content_and_path, first_argument

# Most are aliases, but each is bound to the original function and so needs its own patch. Not every Paddle has all.
_LOAD_METHODS = ("set_state_dict", "set_dict", "load_dict", "load_state_dict")


class WriteListener(Protocol):
    """Hears of loads, and of other writes to weights and buffers."""

    def before_load(self) -> None:
        """Note that a state dict is about to be loaded into a layer, an optimizer or a dict of tensors."""

    def on_load(self, layer: Layer, given: Any) -> None:
        """Note that a layer has loaded the state dict `given`, or has failed while doing so."""

    def on_load_in_place(self, content: Any, path: Any) -> None:
        """Note that `paddle.distributed.load_state_dict` has filled the tensors of `content`, or has failed."""

    def on_file_read(self, path: Any, content: Any) -> None:
        """Note that `paddle.load` has read a file."""

    def on_new_tensor(self, tensor: Tensor) -> None:
        """Note that a tensor is about to become a parameter or a new buffer of a layer."""

    def on_optimizer_load(self, optimizer: Optimizer, given: Any) -> None:
        """Note that an optimizer has loaded the state dict `given`, or has failed while doing so."""

    def on_raw_write(self) -> None:
        """Note that memory is about to be written in a way that does not show whose it is."""

    def on_rebind(self, layer: Layer, name: str, tensor: Tensor) -> None:
        """Note that a layer's buffer is about to be bound to another tensor."""


class WriteEvents:
    """Makes the patches behind a WriteListener."""

    def __init__(self, listener: WriteListener, patches: Patches) -> None:
        self._listener = listener
        self._patches = patches

    def install(self) -> None:
        """Make all the patches."""
        self._cover_loads()
        self._cover_assignments()
        self._cover_raw_writes()
        self._cover_vector_to_parameters()

    def _cover_loads(self) -> None:
        self._patches.wrap(paddle, "load", self._around_file_read)
        around_layer_load = functools.partial(self._around_load, self._listener.on_load)
        around_optimizer_load = functools.partial(self._around_load, self._listener.on_optimizer_load)
        for name in _LOAD_METHODS:
            if name in vars(Layer):
                self._patches.wrap(Layer, name, around_layer_load)
            if name in vars(Optimizer):
                self._patches.wrap(Optimizer, name, around_optimizer_load)
        if hasattr(paddle.distributed, "load_state_dict"):  # a release before 2.6.2 may lack it
            original = paddle.distributed.load_state_dict
            self._patches.wrap(paddle.distributed, "load_state_dict", self._around_load_in_place)
            replace_aliases(self._patches, {id(original): paddle.distributed.load_state_dict})

    def _around_file_read(self, read: Any, /, *args: Any, **kwargs: Any) -> Any:
        content = read(*args, **kwargs)
        if is_watched():
            if args:
                path = args[0]
            else:
                path = kwargs["path"]
            self._listener.on_file_read(path, content)
        return content

    def _around_load(
        self, on_load: Callable[[Any, Any], None], load: Any, owner: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if not is_watched():
            return load(owner, *args, **kwargs)
        self._listener.before_load()
        try:
            with unobserved():
                return load(owner, *args, **kwargs)
        finally:
            on_load(owner, first_argument(args, kwargs))

    def _around_load_in_place(self, load: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_watched():
            return load(*args, **kwargs)
        self._listener.before_load()
        try:
            with unobserved():
                return load(*args, **kwargs)
        finally:
            content, path = content_and_path(args, kwargs)
            self._listener.on_load_in_place(content, path)

    def _cover_assignments(self) -> None:
        """Patch the ways to give a layer a sublayer, a parameter or a buffer."""
        assign = Layer.__setattr__
        listener = self._listener

        def __setattr__(layer: Layer, name: str, value: Any) -> None:
            if isinstance(value, (Layer, Tensor)) and is_built(layer):
                rebinds_buffer = type(value) is Tensor and buffers_of(layer).get(name) is not None
                if not rebinds_buffer:
                    Structure.note_change()
                    if isinstance(value, Tensor) and is_watched():
                        listener.on_new_tensor(value)
                elif is_watched():
                    listener.on_rebind(layer, name, value)
            assign(layer, name, value)

        self._patches.set(Layer, "__setattr__", __setattr__)
        self._patches.wrap(Layer, "add_parameter", self._around_addition)
        self._patches.wrap(Layer, "add_sublayer", self._around_addition)
        self._patches.wrap(Layer, "register_buffer", self._around_addition)
        self._patches.wrap(paddle.nn.LayerList, "insert", self._around_addition)

    def _around_addition(self, add: Any, /, *args: Any, **kwargs: Any) -> Any:
        Structure.note_change()
        for value in [*args, *kwargs.values()]:
            if isinstance(value, Tensor) and is_watched():
                self._listener.on_new_tensor(value)
        return add(*args, **kwargs)

    def _cover_raw_writes(self) -> None:
        """Patch `weight.get_tensor().set(...)`, and the replay of a CUDA graph, which may hold whole steps."""
        if hasattr(core, "DenseTensor"):
            self._patches.wrap(core.DenseTensor, "set", self._around_dense_tensor_set)
        else:  # Paddle 2.6
            self._patches.wrap(core.LoDTensor, "set", self._around_dense_tensor_set)
        if hasattr(core, "CUDAGraph") and hasattr(core.CUDAGraph, "replay"):  # older CPU wheels lack it
            self._patches.wrap(core.CUDAGraph, "replay", self._around_raw_write)

    def _around_dense_tensor_set(self, write: Any, dense: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        before_write = current.observer.before_write
        if before_write is not None and dense._is_initialized():
            with unobserved():
                alias = Tensor(value=dense, place=dense._place())
            before_write(alias)
        return self._around_raw_write(write, dense, *args, **kwargs)

    def _around_raw_write(self, write: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_watched():
            self._listener.on_raw_write()
        return write(*args, **kwargs)

    def _cover_vector_to_parameters(self) -> None:
        """Patch `vector_to_parameters`, which gives each weight other memory and so runs no op that writes."""
        original = paddle.nn.utils.vector_to_parameters
        self._patches.wrap(paddle.nn.utils, "vector_to_parameters", _around_vector_to_parameters)
        replace_aliases(self._patches, {id(original): paddle.nn.utils.vector_to_parameters})


def _around_vector_to_parameters(write: Any, /, vec: Tensor, parameters: Any, *args: Any, **kwargs: Any) -> Any:
    """Tell the observer of each weight. `vec` and `parameters` are Paddle's keywords, which the program may use."""
    __tracebackhide__ = True
    before_write = current.observer.before_write
    if before_write is not None and isinstance(parameters, (list, tuple)):
        for parameter in parameters:
            before_write(parameter)
    return write(vec, parameters, *args, **kwargs)
