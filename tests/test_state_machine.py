"""Any order of calls, backward passes, updates, loads and saves, against a twin that nobody watches.

The twin never sees a batch that is stopped or skipped. Under "warn" it sees everything. `STATE_MACHINE_RUNS=5000`
makes a long run, with fresh random numbers.
"""

import contextlib
import io
import os
import warnings

import numpy as np
import paddle
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from paddle import nn

import nanwatch
from tests.support import batch

RUNS = int(os.environ.get("STATE_MACHINE_RUNS", 0))
ways = st.sampled_from(["call", "forward", "method", "rebinding method"])
flaws = st.sampled_from([None, None, "batch", "loss", "gradient"])


class Model(nn.Layer):
    def __init__(self):
        super().__init__()
        paddle.seed(0)
        self.stages = nn.LayerList([nn.Linear(4, 4), nn.BatchNorm1D(4), nn.Dropout(0.1)])
        self.register_buffer("centre", paddle.zeros([4]))

    def forward(self, x):
        for stage in self.stages:
            x = stage(x)
        return x - self.centre

    def method(self, x):
        h = self.stages[1](self.stages[0](x))
        self.centre.set_value(0.9 * self.centre + 0.1 * h.detach().mean(0))
        return h - self.centre

    def rebinding_method(self, x):
        self.centre = 0.9 * self.centre + 0.1 * x.mean(0)
        return self.stages[0](x - self.centre)


class Run:
    """A model with its optimizers, and the things that a program does with them."""

    def __init__(self):
        self.model = Model()
        self.optimizers = [paddle.optimizer.Adam(0.01, parameters=self.model.parameters())]
        self.optimizer_of_norm = None

    def loss(self, way, seed, flaw=None):
        paddle.seed(seed)
        function = self.model if way == "call" else getattr(self.model, way.replace(" ", "_"))
        output = function(batch(seed, np.nan if flaw == "batch" else None))
        if flaw == "loss":
            return paddle.log(-1 - output.square()).mean()
        if flaw == "gradient":
            return paddle.sqrt(output - output.detach()).mean()
        return output.square().mean()

    def descend_by_grad(self, way, seed, flaw):
        weights = self.model.stages[0].parameters()
        for weight, gradient in zip(weights, paddle.grad(self.loss(way, seed, flaw), weights)):
            weight.set_value(weight - 0.01 * gradient)

    def update(self):
        for optimizer in self.optimizers:
            optimizer.step()

    def clear(self, to_zero):
        for optimizer in self.optimizers:
            optimizer.clear_grad(to_zero)

    def load(self, seed, by_hand):
        random = np.random.RandomState(seed)
        held = self.model.state_dict()
        values = {name: random.uniform(0.5, 1, value.shape).astype("float32") for name, value in held.items()}
        if not by_hand:
            self.model.set_state_dict(values)
            return
        for name, value in held.items():
            value.set_value(values[name])

    def add_layer(self, replace_norm):
        paddle.seed(1)
        layer = nn.BatchNorm1D(4)
        if replace_norm:
            # An optimizer that holds no weight of a skipped batch goes on, so the old layer's goes with it.
            self.optimizers = [each for each in self.optimizers if each is not self.optimizer_of_norm]
            self.model.stages[1] = layer
        else:
            self.model.stages.append(layer)
        self.optimizers.append(paddle.optimizer.Momentum(0.01, parameters=layer.parameters()))
        if replace_norm:
            self.optimizer_of_norm = self.optimizers[-1]

    def state(self):
        values = dict(self.model.state_dict())
        for number, optimizer in enumerate(self.optimizers):
            moments = [value for value in optimizer.state_dict().values() if paddle.is_tensor(value)]
            values.update({f"optimizer {number}, {index}": value for index, value in enumerate(moments)})
        return {name: value.numpy().tobytes() for name, value in values.items()}


class Training(RuleBasedStateMachine):
    policy = "raise"

    @initialize(level=st.sampled_from(["step", "layer", "op"]), with_optimizer=st.booleans())
    def attach(self, level, with_optimizer):
        self.watched, self.twin = Run(), Run()
        self.both = [self.watched, self.twin]
        optimizer = self.watched.optimizers if with_optimizer else None
        self.watch = nanwatch.attach(self.watched.model, optimizer, level=level, on_fault=self.policy, max_skips=99)
        self.has_gradients = self.had_skip = self.is_spoiled = False

    def teardown(self):
        if hasattr(self, "watch"):
            self.watch.detach()

    def expect_fault(self, work, stops):
        known = len(self.watch.faults)
        with pytest.raises(nanwatch.NonFiniteError) if stops else contextlib.nullcontext():
            work()
        (fault,) = self.watch.faults[known:]
        return fault

    @rule(way=ways, seed=st.integers(0, 9), flaw=flaws)
    def backward(self, way, seed, flaw):
        if flaw is None or self.policy == "warn":
            for run in self.both:
                run.loss(way, seed, flaw).backward()
            self.has_gradients = True
            self.is_spoiled |= flaw is not None
            return
        fault = self.expect_fault(lambda: self.watched.loss(way, seed, flaw).backward(), self.policy == "raise")
        assert (fault.action, fault.op) == (self.policy, {"batch": None, "loss": "log", "gradient": "sqrt"}[flaw])
        assert (fault.verdict == "data") == (flaw == "batch")
        self.had_skip = self.policy == "skip"
        if self.policy == "raise":
            self.clear(to_zero=False)

    @rule(way=ways, seed=st.integers(0, 9), flaw=st.sampled_from([None, "batch", "gradient"]))
    def grad(self, way, seed, flaw):
        if flaw is None or self.policy == "warn":
            for run in self.both:
                run.descend_by_grad(way, seed, flaw)
            self.is_spoiled |= flaw is not None
        elif self.policy == "raise" or self.watched.model.training:
            self.expect_fault(lambda: self.watched.descend_by_grad(way, seed, flaw), stops=True)

    @rule(way=ways, seed=st.integers(0, 9), with_gradients=st.booleans())
    def dry_run(self, way, seed, with_gradients):
        for run in self.both:
            with paddle.set_grad_enabled(with_gradients):
                run.loss(way, seed)

    @precondition(lambda self: self.has_gradients or self.had_skip)
    @rule(to_zero=st.booleans())
    def update(self, to_zero):
        self.watched.update()
        if self.has_gradients:
            self.twin.update()
        self.clear(to_zero)

    def clear(self, to_zero):
        for run in self.both:
            run.clear(to_zero)
        self.has_gradients = self.had_skip = False

    @rule(seed=st.integers(0, 9), by_hand=st.booleans())
    def load(self, seed, by_hand):
        for run in self.both:
            run.load(seed, by_hand)

    @rule()
    def save(self):
        state, file = self.watched.model.state_dict(), io.BytesIO()
        is_poisoned = not all(np.isfinite(value.numpy()).all() for value in state.values())
        with pytest.raises(nanwatch.NonFiniteError) if is_poisoned else contextlib.nullcontext():
            paddle.save(state, file)
        assert bool(file.getvalue()) != is_poisoned

    @rule(stage=st.sampled_from([None, 1, 2]), training=st.booleans())
    def set_mode(self, stage, training):
        for run in self.both:
            layer = run.model if stage is None else run.model.stages[stage]
            layer.train() if training else layer.eval()

    @precondition(lambda self: len(self.twin.optimizers) < 3 and not (self.has_gradients or self.had_skip))
    @rule(replace_norm=st.booleans())
    def add_layer(self, replace_norm):
        for run in self.both:
            run.add_layer(replace_norm)

    @invariant()
    def the_state_is_the_twins(self):
        assert self.watched.state() == self.twin.state()

    @invariant()
    def only_harm_is_reported(self):
        if self.policy == "warn":
            assert bool(self.watch.faults) == self.is_spoiled


@pytest.mark.timeout(0 if RUNS else 300)
@pytest.mark.parametrize("policy", ["raise", "skip", "warn"])
def test_against_an_unwatched_twin(policy):
    machine = type("Training", (Training,), {"policy": policy})
    chosen = settings(max_examples=RUNS or 40, stateful_step_count=25, derandomize=not RUNS)
    with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
        warnings.simplefilter("ignore")
        run_state_machine_as_test(machine, settings=chosen)
