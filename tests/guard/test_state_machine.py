"""Any order of calls, backward passes, updates, loads, writes and saves, against a twin that nobody watches.

The twin never sees a batch that is stopped or skipped. Under "warn" it sees everything. `STATE_MACHINE_RUNS=5000`
makes a long run, with fresh random numbers.
"""

import contextlib
import io
import os
import warnings
from concurrent.futures import ThreadPoolExecutor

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
from tests.support import WRITES, batch, enabled_scaler, is_finite

RUNS = int(os.environ.get("STATE_MACHINE_RUNS", 0))
ways = st.sampled_from(["call", "forward", "method", "rebinding method"])
flaws = st.sampled_from([None, None, "batch", "loss", "gradient"])
seeds = st.integers(0, 9)
writes = st.sampled_from(sorted(WRITES))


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


def in_another_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


class Run:
    """A model with its optimizers, and the things that a program does with them."""

    def __init__(self, has_scaler, has_head):
        self.model = Model()
        self.optimizers = [paddle.optimizer.Adam(0.01, parameters=self.model.parameters())]
        self.optimizer_of_norm = None
        self.scaler = enabled_scaler(64) if has_scaler else None
        self.head = None
        if has_head:
            self.head = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1D(4))
            self.optimizers.append(paddle.optimizer.Momentum(0.01, parameters=self.head.parameters()))

    def loss(self, way, seed, flaw=None):
        paddle.seed(seed)
        function = self.model if way == "call" else getattr(self.model, way.replace(" ", "_"))
        output = function(batch(seed, np.nan if flaw == "batch" else None))
        if self.head is not None:
            output = self.head(output)
        if flaw == "loss":
            return paddle.log(-1 - output.square()).mean()
        if flaw == "gradient":
            return paddle.sqrt(output - output.detach()).mean()
        return output.square().mean()

    def backward(self, way, seed, flaw=None):
        loss = self.loss(way, seed, flaw)
        if self.scaler is not None:
            loss = self.scaler.scale(loss)
        loss.backward()

    def evaluate(self, seed, poison=None):
        paddle.seed(seed)
        with paddle.no_grad():
            self.model(batch(seed, poison))

    def tensor_named(self, part):
        weight = self.model.stages[0].weight
        if part == "gradient":
            return weight.grad
        if part == "moment":
            return self.optimizers[0]._accumulators["moment1"].get(weight.name)
        return self.model.centre if part == "buffer" else weight

    def copy_statistics_of(self, other):
        pairs = list(zip(self.model.state_dict().values(), other.model.state_dict().values()))
        if self.head is not None:
            pairs += zip(self.head.state_dict().values(), other.head.state_dict().values())
        for own, theirs in pairs:
            if own.stop_gradient:
                own.set_value(theirs.numpy())

    def descend_by_grad(self, way, seed, flaw):
        weights = self.model.stages[0].parameters()
        for weight, gradient in zip(weights, paddle.grad(self.loss(way, seed, flaw), weights)):
            weight.set_value(weight - 0.01 * gradient)

    def update(self):
        for optimizer in self.optimizers:
            if self.scaler is None:
                optimizer.step()
            else:
                self.scaler.step(optimizer)
        if self.scaler is not None:
            self.scaler.update()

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
        if self.head is not None:
            values.update({f"head.{name}": value for name, value in self.head.state_dict().items()})
        for number, optimizer in enumerate(self.optimizers):
            moments = [value for value in optimizer.state_dict().values() if paddle.is_tensor(value)]
            values.update({f"optimizer {number}, {index}": value for index, value in enumerate(moments)})
        return {name: value.numpy().tobytes() for name, value in values.items()}


class Training(RuleBasedStateMachine):
    policy = "raise"

    @initialize(
        level=st.sampled_from(["step", "layer", "op"]),
        stop_at=st.sampled_from(["backward", "update"]),
        with_optimizer=st.booleans(),
        has_scaler=st.booleans(),
        has_head=st.booleans(),
    )
    def begin(self, level, stop_at, with_optimizer, has_scaler, has_head):
        self.watched = Run(has_scaler, has_head)
        self.twin = Run(has_scaler, has_head)
        self.both = [self.watched, self.twin]
        self.options = {"level": level, "stop_at": stop_at, "on_fault": self.policy, "max_skips": 99}
        self.with_optimizer = with_optimizer
        self.watches = []
        self.attach()
        self.has_gradients = self.had_skip = self.is_spoiled = self.has_open_dry_run = False

    def attach(self):
        optimizer = self.watched.optimizers[0] if self.with_optimizer else None
        self.watches.append(nanwatch.attach(self.watched.model, optimizer, **self.options))
        if self.watched.head is not None:
            self.watches.append(nanwatch.attach(self.watched.head, **self.options))

    def teardown(self):
        with contextlib.ExitStack() as stack:
            for watch in getattr(self, "watches", []):
                stack.callback(watch.detach)

    def faults(self):
        """One fault may be listed by both watches."""
        return {id(fault): fault for watch in self.watches for fault in watch.faults}

    def expect_fault(self, work, stops):
        known = self.faults()
        with pytest.raises(nanwatch.NonFiniteError) if stops else contextlib.nullcontext():
            work()
        (fault,) = [fault for key, fault in self.faults().items() if key not in known]
        return fault

    def meet_late_stop(self, event):
        """Under `stop_at="update"` a backward is checked only at one of these."""
        if self.options["stop_at"] == "backward":
            return
        if event == "save":
            paddle.save(self.watched.model.stages[0].state_dict(), io.BytesIO())
        elif event == "update" and self.policy == "raise":
            self.watched.optimizers[0].step()
        else:
            self.watched.model.stages[2](batch() * 0)
            self.has_open_dry_run = True

    @rule(way=ways, seed=seeds, flaw=flaws, event=st.sampled_from(["update", "call", "save"]), threaded=st.booleans())
    def backward(self, way, seed, flaw, event, threaded):
        if flaw == "gradient" and self.watched.scaler is not None:
            flaw = None  # the scaler skips such an update by itself

        if way == "rebinding method":  # a thread's ops are followed only from its first layer call on
            threaded = False

        def step():
            self.watched.backward(way, seed, flaw)
            if flaw is not None:
                self.meet_late_stop("call" if self.policy == "warn" else event)

        work = (lambda: in_another_thread(step)) if threaded else step
        if flaw is None or self.policy == "warn":
            work()
            self.twin.backward(way, seed, flaw)
            self.has_gradients = True
            self.has_open_dry_run &= threaded
            self.is_spoiled |= flaw is not None
            return
        fault = self.expect_fault(work, self.policy == "raise")
        assert (fault.action, fault.op) == (self.policy, {"batch": None, "loss": "log", "gradient": "sqrt"}[flaw])
        assert (fault.verdict == "data") == (flaw == "batch")
        self.had_skip = self.policy == "skip"
        if self.policy == "raise":
            self.clear(to_zero=False)

    @precondition(lambda self: self.policy != "warn")
    @rule(seed=seeds, backward_elsewhere=st.booleans())
    def bad_step_over_two_threads(self, seed, backward_elsewhere):
        def forward():
            return self.watched.loss("call", seed, "batch")

        def backward(loss):
            loss.backward()
            self.meet_late_stop("call")

        def work():
            if backward_elsewhere:
                loss = forward()
                in_another_thread(lambda: backward(loss))
            else:
                backward(in_another_thread(forward))

        if not (self.watched.model.training and self.watched.scaler is None):
            return
        known = self.faults()
        had_open_dry_run = self.has_open_dry_run
        with pytest.raises(nanwatch.NonFiniteError) if self.policy == "raise" else contextlib.nullcontext():
            work()
        if not backward_elsewhere and had_open_dry_run:  # the tape cannot show that it had no part in the loss
            assert is_finite(self.watched.model)
            self.twin.copy_statistics_of(self.watched)
        # The first thread sees no backward, so now and then it checks its calls itself, and finds the fault too.
        assert self.policy in [fault.action for key, fault in self.faults().items() if key not in known]
        self.had_skip = self.policy == "skip"
        if self.policy == "raise":
            self.clear(to_zero=False)

    @rule(way=ways, seed=seeds, flaw=st.sampled_from([None, "batch", "gradient"]))
    def grad(self, way, seed, flaw):
        if flaw is None or self.policy == "warn":
            for run in self.both:
                run.descend_by_grad(way, seed, flaw)
            self.is_spoiled |= flaw is not None
        elif self.policy == "raise" or self.watched.model.training:
            self.expect_fault(lambda: self.watched.descend_by_grad(way, seed, flaw), stops=True)
            self.clear(to_zero=False)

    @rule(seed=seeds, poison=st.sampled_from([None, np.nan, np.inf]))
    def evaluate(self, seed, poison):
        if poison is None or self.policy == "warn":
            for run in self.both:
                run.evaluate(seed, poison)
            self.is_spoiled |= poison is not None
            return
        fault = self.expect_fault(lambda: self.watched.evaluate(seed, poison), self.policy == "raise")
        assert (fault.training, fault.verdict) == (False, "data")

    @rule(part=st.sampled_from(["weight", "buffer", "moment"]), write=writes, seed=seeds)
    def write_a_finite_value(self, part, write, seed):
        for run in self.both:
            tensor = run.tensor_named(part)
            if tensor is not None:
                WRITES[write](tensor, seed / 10)

    @precondition(lambda self: self.policy != "warn" and self.has_gradients and not self.had_skip)
    @rule(
        part=st.sampled_from(["weight", "gradient", "moment"]),
        write=writes,
        event=st.sampled_from(["update", "save"]),
    )
    def write_nan(self, part, write, event):
        """It is found before it can spread. The program then puts the value back, and drops its gradients."""
        tensor = self.watched.tensor_named(part)
        if tensor is None or (part, event) == ("gradient", "save"):
            return
        earlier = tensor.numpy().flat[0]

        def work():
            WRITES[write](tensor, np.nan)
            if event == "update":
                self.watched.optimizers[0].step()
            else:
                paddle.save(self.watched.model.state_dict(), io.BytesIO())

        fault = self.expect_fault(work, stops=self.policy == "raise" or part != "gradient")
        assert fault.cause.kind != "optimizer"
        if part != "gradient":
            WRITES[write](tensor, earlier)
        if event == "update":  # the statistics of the steps behind that update are undone with it
            self.twin.copy_statistics_of(self.watched)
        self.clear(to_zero=False)

    @rule(way=ways, seed=seeds, with_gradients=st.booleans())
    def dry_run(self, way, seed, with_gradients):
        for run in self.both:
            with paddle.set_grad_enabled(with_gradients):
                run.loss(way, seed)
        self.has_open_dry_run |= with_gradients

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

    @rule(seed=seeds, by_hand=st.booleans())
    def load(self, seed, by_hand):
        for run in self.both:
            run.load(seed, by_hand)

    @rule()
    def save(self):
        state, file = self.watched.model.state_dict(), io.BytesIO()
        is_poisoned = not all(np.isfinite(value.numpy()).all() for value in state.values())
        is_refused = is_poisoned and self.policy != "warn"
        with pytest.raises(nanwatch.NonFiniteError) if is_refused else contextlib.nullcontext():
            paddle.save(state, file)
        assert bool(file.getvalue()) != is_refused

    @rule(stage=st.sampled_from([None, 1, 2]), training=st.booleans())
    def set_mode(self, stage, training):
        for run in self.both:
            layer = run.model if stage is None else run.model.stages[stage]
            layer.train() if training else layer.eval()

    @precondition(lambda self: len(self.twin.optimizers) < 4 and not (self.has_gradients or self.had_skip))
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
            assert bool(self.faults()) == self.is_spoiled


@pytest.mark.timeout(0 if RUNS else 300)
@pytest.mark.parametrize("debug", ["1", "0"], ids=["debug", "as users run it"])
@pytest.mark.parametrize("policy", ["raise", "skip", "warn"])
def test_against_an_unwatched_twin(policy, debug, monkeypatch, caplog):
    monkeypatch.setenv("NANWATCH_DEBUG", debug)
    machine = type("Training", (Training,), {"policy": policy})
    chosen = settings(max_examples=RUNS or 40, stateful_step_count=25, derandomize=not RUNS, report_multiple_bugs=False)
    with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
        warnings.simplefilter("ignore")
        run_state_machine_as_test(machine, settings=chosen)
    assert [record for record in caplog.records if record.exc_info] == []


# Long runs have found these. Each is a policy, and then the steps.
FOUND_BY_LONG_RUNS = {
    "the next step is diagnosed by itself": (
        "raise",
        lambda machine: machine.bad_step_over_two_threads(seed=0, backward_elsewhere=True),
        lambda machine: machine.set_mode(stage=None, training=False),
        lambda machine: machine.backward(way="method", seed=0, flaw="batch", event="update", threaded=False),
    ),
    "a later write is not undone": (
        "skip",
        lambda machine: machine.set_mode(stage=1, training=False),
        lambda machine: machine.bad_step_over_two_threads(seed=0, backward_elsewhere=True),
        lambda machine: machine.dry_run(way="method", seed=0, with_gradients=False),
        lambda machine: machine.bad_step_over_two_threads(seed=0, backward_elsewhere=False),
    ),
}


@pytest.mark.parametrize("name", FOUND_BY_LONG_RUNS)
def test_a_call_is_closed_once_its_backward_has_had_a_fault_in_another_thread(name, warned):
    policy, *steps = FOUND_BY_LONG_RUNS[name]
    machine = type("Training", (Training,), {"policy": policy})()
    machine.begin(level="step", stop_at="backward", with_optimizer=False, has_scaler=False, has_head=False)
    try:
        for step in steps:
            step(machine)
            machine.the_state_is_the_twins()
    finally:
        machine.teardown()
    warned()
