"""Tests when a layer covers its input.

A GPU leaves a large output unread if the next layer's output would show a NaN or an Inf in it. A program can change
the next layer so that this is no longer true.
"""

import contextlib
import functools
from unittest import mock

import numpy as np
import paddle
import pytest
from paddle import nn

import nanwatch
from nanwatch.framework import layers
from nanwatch.framework.tensors import place_key
from nanwatch.scan.choose import scanner_for
from nanwatch.scan.cuda import CudaScanner
from nanwatch.scan.portable import PortableScanner
from tests.support import fault_of, tensor

LARGE = (CudaScanner.max_pending_elements // 8 + 1, 8)


class Chain(nn.Layer):
    """The output of `first` goes straight into `second`, unless `route` is replaced."""

    def __init__(self, shape):
        super().__init__()
        self.first, self.second, self.third = (nn.Linear(8, 8, bias_attr=False) for _ in range(3))
        self.other = nn.Tanh()
        self.route = lambda hidden: self.second(hidden)
        self.twos = tensor(np.full(shape, 2))

    def forward(self, x):
        return self.third(self.route(self.first(x)))

    def step(self, factor=1):
        """Run one step. A large factor overflows in `first`, and in `third` too if that is given twos."""
        for layer, each in ((self.first, factor), (self.second, 1), (self.third, factor)):
            layer.weight.set_value(np.eye(8, dtype="float32") * np.float32(each))
        self(self.twos).backward(self.twos)


# Each of these keeps the output of `first` from showing in the next output that is scanned.


def pre_hook(model):
    model.second.register_forward_pre_hook(lambda layer, given: model.twos)


def post_hook(model):
    model.second.register_forward_post_hook(lambda layer, given, output: model.twos)


def unregistered_hook(model):
    model.second._forward_pre_hooks[0] = lambda layer, given: model.twos


def forward_of_the_layer(model):
    model.second.forward = lambda hidden: paddle.matmul(model.twos, model.second.weight)


def forward_of_the_class(model):
    forward = nn.Linear.forward

    @functools.wraps(forward)
    def replaced(layer, hidden):
        if layer is model.second:
            return forward(layer, model.twos)
        return forward(layer, hidden)

    return mock.patch.object(nn.Linear, "forward", replaced)


def another_input(model):
    model.route = lambda hidden: model.second(model.twos)


def another_layer(model):
    model.route = lambda hidden: model.other(hidden) * 2


def error_in_the_next_layer(model):
    def route(hidden):
        with contextlib.suppress(TypeError):
            model.second(hidden, "one argument too many")
        return model.other(hidden) * 2

    model.route = route


def apply_detour(detour, model):
    """Change the model, and return a context manager for the time that the change is to last."""
    patch = detour(model)
    if patch is None:
        return contextlib.nullcontext()
    return patch


each_detour = pytest.mark.parametrize(
    "detour",
    [
        pre_hook,
        post_hook,
        unregistered_hook,
        forward_of_the_layer,
        forward_of_the_class,
        another_input,
        another_layer,
        error_in_the_next_layer,
    ],
)


class DeferringScanner(PortableScanner):
    """Reads everything, and notes the indices that a GPU's scanner would have been free to leave unread."""

    deferred = None

    def __init__(self, place):
        super().__init__(place, scanner_for)
        self.count = 0
        self.covered = []

    def add(self, tensor):
        super().add(tensor)
        self.deferred = None
        self.count = self.count + 1

    def add_deferred(self, tensor):
        self.add(tensor)
        self.deferred = tensor

    def cover_deferred(self):
        self.covered.append(self.count - 1)


def covered_indices(model):
    scanner = DeferringScanner(place_key(model.twos))
    with mock.patch("nanwatch.capture.outputs.scanner_for", return_value=scanner):
        model.step()
    return scanner.covered


@each_detour
def test_an_output_is_covered_only_in_a_call_that_cannot_clean_it(detour):
    model = Chain((2, 8))
    with nanwatch.attach(model):
        model.step()
        assert covered_indices(model) == [0, 1]
        with apply_detour(detour, model):
            assert 0 not in covered_indices(model)


def test_a_forward_that_was_replaced_before_the_import_is_not_taken_for_paddles():
    assert layers.has_builtin_forward(nn.Linear)
    with forward_of_the_class(Chain((2, 8))):
        assert not layers.has_builtin_forward(nn.Linear)


@each_detour
def test_an_infinity_that_the_next_layer_never_shows_does_not_spoil_the_replay(detour):
    def run():
        model.step()
        model.step()
        changes.enter_context(apply_detour(detour, model))
        model.step(3e38)

    model = Chain(LARGE)
    with contextlib.ExitStack() as changes:
        fault = fault_of(model, run)
    assert (fault.step, fault.layer, fault.op) == (2, "third", "matmul")
