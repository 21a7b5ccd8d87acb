"""Programs of unusual shapes: the right op wherever it ran, no harm missed, and only true sentences."""

import collections
import contextlib
import copy
import logging
import os
import random
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker
from paddle.nn.utils import vector_to_parameters

import nanwatch
from nanwatch.capture.record import Scans
from tests.support import (
    Apply,
    Net,
    adam,
    assert_blames,
    batch,
    command,
    fault_of,
    is_finite,
    python,
    state,
    tensor,
    train,
)

INF, NAN = float("inf"), float("nan")
UNTOUCHED = "Weights, running statistics and optimizer state are as they were before this step."


@pytest.fixture(params=["step", "layer", "op"])
def level(request):
    return request.param


def sgd(model, rate=0.1):
    return paddle.optimizer.SGD(rate, parameters=model.parameters())


def log(x):
    return paddle.log(x - 100)  # culprit


def unit(x):
    return x / x.abs().sum()  # culprit


class TestWhereTheOpRan:
    def test_in_an_unwatched_teacher(self, level):
        student, teacher = Net(), Net(log, norm=True)

        def run():
            with paddle.no_grad():
                target = teacher(batch())
            before.extend(state(teacher))
            F.mse_loss(student(batch()), target).backward()

        before = []
        assert_blames(fault_of(student, run, level=level), "log", None)
        assert state(teacher) == before

    def test_in_a_large_teacher_target(self, level):
        student, teacher, x = nn.Linear(4, 4), nn.Linear(4, 4), paddle.randn([9000, 4])

        def run():
            with paddle.no_grad():
                target = log(F.softmax(teacher(x)))
            F.mse_loss(student(x), target).backward()

        assert_blames(fault_of(student, run, level=level), "log", None)

    def test_in_a_rollout_several_updates_ago(self, level):
        model = Net()
        optimizer = sgd(model)

        def run():
            with paddle.no_grad():
                values = model(batch())
                returns = paddle.log(values.abs() * tensor([[1]] * 5 + [[0]]))  # culprit
            for row in range(6):
                F.mse_loss(model(batch()[row : row + 1]), returns[row : row + 1]).backward()
                optimizer.step()

        fault = fault_of(model, run, level=level)
        assert_blames(fault, "log", None)
        assert fault.step == 5

    def test_hundreds_of_calls_before_the_backward(self, level):
        cell = nn.GRUCell(4, 4)

        def run():
            target, hidden = log(batch()), None
            for seed in range(300):
                output, hidden = cell(batch(seed), hidden)
            F.mse_loss(output, target).backward()

        assert_blames(fault_of(cell, run, level=level), "log", None)

    def test_in_an_attribute_that_the_loop_sets(self, level):
        model = Net(lambda x: x * model.temperature)

        def run():
            model.temperature = log(tensor([1]))
            model(batch()).sum().backward()

        assert_blames(fault_of(model, run, level=level), "log", None)

    def test_in_a_closure_that_the_loop_fills(self, level):
        given = {}
        model = Net(lambda x: x * given["scale"])

        def run():
            given["scale"] = log(tensor([1]))
            model(batch()).sum().backward()

        assert_blames(fault_of(model, run, level=level), "log", None)

    @pytest.mark.parametrize("how", ["set_value", "assign", "copy_", "in place"])
    def test_in_a_write_to_a_weight_after_the_update(self, how, level):
        model = Net()
        optimizer, bias = sgd(model), model.last.bias

        def run():
            train(model, optimizer, [batch()])
            with paddle.no_grad():
                value = unit(bias * 0)
                {
                    "set_value": lambda: bias.set_value(value),
                    "assign": lambda: paddle.assign(value, bias),
                    "copy_": lambda: bias.copy_(value, True),
                    "in place": lambda: bias.add_(value),
                }[how]()
            model(batch())

        fault = fault_of(model, run, level=level)
        assert_blames(fault, "divide", None, "optimizer")
        assert (fault.subject, fault.step, "already been applied" in fault.state) == ("last.bias", 0, True)

    def test_in_an_update_by_hand_whose_gradients_are_gone(self, level):
        model = Net(lambda x: x * 0)

        def run():
            model(batch()).sum().backward()
            with paddle.no_grad():
                for weight in model.parameters():
                    weight.set_value(weight - 0.1 * unit(weight.grad))
            model.clear_gradients()
            model(batch())

        assert_blames(fault_of(model, run, level=level), "divide", None, "optimizer")

    @pytest.mark.parametrize("how", ["setter", "set_value", "in place"])
    def test_in_a_write_to_a_gradient(self, how, level):
        model = Net(lambda x: x * 0, norm=True)
        optimizer, before = sgd(model), state(model)

        def run():
            model(batch()).sum().backward()
            weight = model.first.weight
            if how == "setter":
                weight.grad = unit(weight.grad)
            elif how == "set_value":
                weight.grad.set_value(unit(weight.grad))
            else:
                with paddle.no_grad():
                    weight.grad.divide_(weight.grad.abs().sum())  # culprit
                    weight.grad.scale_(2)
            optimizer.step()

        fault = fault_of(model, run, level=level)
        assert_blames(fault, "divide", None, "backward")
        assert (fault.step, fault.state, state(model)) == (0, UNTOUCHED, before)

    def test_in_a_buffer_that_a_method_rebinds(self, level):
        model = Net()
        model.register_buffer("spread", paddle.ones([4]))
        before = state(model)

        def run():
            x = batch()
            model.spread = 0.5 * model.spread + log(x).mean(0)
            model(x).sum().backward()

        fault = fault_of(model, run, level=level)
        assert_blames(fault, "log", None)
        assert (fault.harm, state(model)) == ("spread", before)

    @pytest.mark.parametrize("when", ["before the loss", "before the update", "after the update"])
    @pytest.mark.parametrize("write", [setattr, lambda model, name, value: getattr(model, name).set_value(value)])
    @pytest.mark.parametrize("weight_in_loss", [None, 1e-38])
    def test_in_a_buffer_that_overflows_outside_the_model(self, when, write, weight_in_loss, level, warned):
        model = Net()
        model.register_buffer("scale", paddle.full([1], 1e20))
        optimizer = sgd(model)

        def reach(point, y):
            if point == when:
                write(model, "scale", 1e5 * model.scale + y.detach().mean())  # culprit

        def run():
            for _ in range(6):
                y = model(batch())
                reach("before the loss", y)
                (y if weight_in_loss is None else y + weight_in_loss * model.scale).square().mean().backward()
                reach("before the update", y)
                optimizer.step()
                optimizer.clear_grad()
                reach("after the update", y)

        fault = fault_of(model, run, level=level)
        warned()
        assert_blames(fault, "multiply", None)
        assert (fault.cause.kind, fault.cause.subject) == ("carried_state", "scale")
        assert (fault.state == UNTOUCHED) == bool(paddle.isfinite(model.scale))

    def test_in_a_buffer_that_overflows_just_before_a_save(self, level):
        model = Net()
        model.register_buffer("scale", paddle.full([1], 1e20))
        optimizer = sgd(model)

        def run():
            model(batch()).sum().backward()
            model.scale.set_value(model.scale.square())  # culprit
            optimizer.step()
            paddle.save(model.state_dict(), "model.pdparams")

        assert_blames(fault_of(model, run, level=level), "square", None)
        assert not os.path.exists("model.pdparams")

    def test_in_an_object_with_slots(self, level):
        class Box:
            __slots__ = ("x",)

        class Boxing(nn.Linear):
            def forward(self, box):
                box.x = paddle.log(box.x)
                box.x = super().forward(paddle.sqrt(box.x))  # culprit
                return box

        model, box = Boxing(4, 4), Box()
        box.x = paddle.full([2, 4], 0.5)
        assert_blames(fault_of(model, lambda: model(box).x.sum().backward(), level=level), "sqrt", "")

    def test_behind_a_layers_own_generator_and_log(self, level):
        class Noisy(nn.Layer):
            def __init__(self):
                super().__init__()
                self.numpy, self.python, self.seen = np.random.default_rng(0), random.Random(0), []

            def forward(self, x):
                self.seen.append(self.numpy.normal() + self.python.random())
                return log(x * self.seen[-1]) if len(self.seen) == 4 else x * self.seen[-1]

        model = nn.Sequential(nn.Linear(4, 4), Noisy())
        fault = fault_of(model, lambda: train(model, sgd(model), [batch()] * 9), level=level)
        assert_blames(fault, "log", "1")
        assert len(model[1].seen) == 4

    def test_behind_pythons_global_generator(self, level):
        """`gauss` draws two numbers and keeps one for the next call."""

        def noisy(x):
            scale = random.gauss(0, 1) + random.random()
            return log(x * scale) if scale == scales[3] else x * scale

        random.seed(1)
        scales = [random.gauss(0, 1) + random.random() for _ in range(5)]
        random.seed(1)
        model = Net(noisy)
        assert_blames(fault_of(model, lambda: train(model, sgd(model), [batch()] * 9), level=level), "log")
        assert random.gauss(0, 1) + random.random() == scales[4]

    def test_under_fleets_tracker(self, level, monkeypatch):
        tracker = get_rng_state_tracker()
        monkeypatch.setattr(tracker, "states_", {})
        monkeypatch.setattr(tracker, "seeds_", set())
        tracker.add("local", 3)

        def dropping(x):
            with tracker.rng_state("local"):
                return x / F.dropout(paddle.ones([4]), 0.05)  # culprit

        model = Net(dropping)
        assert_blames(fault_of(model, lambda: train(model, sgd(model, 0.0), [batch()] * 200), level=level), "divide")

    def test_with_a_backward_inside_forward(self, level):
        class SelfTraining(nn.Linear):
            def forward(self, x):
                log(super().forward(x)).sum().backward()

        model = SelfTraining(4, 4)
        assert_blames(fault_of(model, lambda: model(batch()), level=level), "log", "")

    @pytest.mark.parametrize(
        ("function", "op", "derivatives"),
        [
            (lambda x: x**1.5, "pow", 1),  # culprit
            (lambda x: x**1.5, "pow", 2),  # culprit
            (lambda x: x**2.5, "pow", 2),  # culprit
        ],
    )
    def test_in_a_higher_derivative(self, function, op, derivatives, level):
        first = nn.Linear(1, 1, bias_attr=False, weight_attr=nn.initializer.Constant(1))
        model = nn.Sequential(first, Apply(function), nn.Linear(1, 1))
        x = paddle.linspace(0, 1, 5).reshape([5, 1])
        x.stop_gradient = False

        def run():
            result = model(x)
            for _ in range(derivatives):
                (result,) = paddle.grad(result, x, create_graph=True)
            (result + 1).square().mean().backward()

        assert_blames(fault_of(model, run, level=level), op, "1", "backward")

    def test_a_replay_with_other_magnitudes_names_no_op(self):
        factors = iter([1, 50, 50, 50])
        model = nn.Sequential(nn.Linear(4, 4), Apply(lambda x: x * next(factors)), Apply(log))
        fault = fault_of(model, lambda: model(batch()).sum().backward())
        assert (fault.op, fault.verdict, fault.layer) == (None, "unknown", "2")

    def test_a_value_made_too_long_ago_is_not_called_data(self):
        model = Net()

        def run():
            target = log(batch())[:, :2]
            for _ in range(5000):
                target = target + 0
            F.mse_loss(model(batch()), target).backward()

        fault = fault_of(model, run)
        assert (fault.op, fault.verdict, "too long before" in fault.reason) == (None, "unknown", True)

    def test_a_second_derivatives_bundle_reproduces(self):
        model = nn.Sequential(nn.Linear(1, 1), Apply(lambda x: x**1.5))
        x = paddle.zeros([2, 1])
        x.stop_gradient = False
        fault = fault_of(model, lambda: (paddle.grad(model(x), x, create_graph=True)[0] + 1).sum().backward())
        assert python(os.path.join(fault.path, "repro.py")).stdout.endswith("\nReproduced\n")
        assert command("replay", fault.path).returncode == 1


class TestUndo:
    @pytest.mark.parametrize("way", ["attribute", "closure"])
    def test_a_call_that_hands_on_its_result_unseen(self, way):
        class Hiding(Net):
            def forward(self, x):
                y = super().forward(x)
                self.y = y if way == "attribute" else None
                return lambda: y

        model = Hiding(norm=True)
        before = state(model)

        def run():
            give = model(batch())
            y = model.y if way == "attribute" else give()
            paddle.sqrt(y - y.detach()).sum().backward()  # culprit

        fault = fault_of(model, run)
        assert_blames(fault, "sqrt", None, "backward")
        assert (fault.state, state(model)) == (UNTOUCHED, before)

    @pytest.mark.parametrize("load", ["set_state_dict", "set_value", "assign"])
    def test_a_skip_keeps_a_load_that_followed_a_dry_run(self, load, warned):
        model = Net(norm=True)
        model.first.weight.stop_gradient = True
        loaded = {name: value + 1 for name, value in model.state_dict().items()}
        with nanwatch.attach(model, on_fault="skip"):
            model(batch())
            if load == "set_state_dict":
                model.set_state_dict(loaded)
            for name, value in () if load == "set_state_dict" else model.state_dict().items():
                value.set_value(loaded[name]) if load == "set_value" else paddle.assign(loaded[name], value.detach())
            train(model, sgd(model), [batch(poison=NAN)])
        assert state(model) == [value.numpy().tobytes() for value in loaded.values()]
        assert len(warned()) == 1

    def test_a_skip_keeps_the_target_networks_last_average(self, warned):
        def run(batches, watching):
            model = nn.LayerDict({"online": Net(norm=True), "target": Net(norm=True)})
            optimizer = sgd(model["online"])
            for each in model["target"].parameters():
                each.stop_gradient = True
            with watching(model):
                for x in batches:
                    F.mse_loss(model["online"](x), model["target"](x)).backward()
                    optimizer.step()
                    optimizer.clear_grad()
                    if not x.isnan().any():
                        for slow, fast in zip(model["target"].parameters(), model["online"].parameters()):
                            slow.set_value(0.9 * slow + 0.1 * fast)
            return state(model)

        skipping = run([batch(0), batch(poison=NAN), batch(1)], lambda model: nanwatch.attach(model, on_fault="skip"))
        assert (skipping, len(warned())) == (run([batch(0), batch(1)], contextlib.nullcontext), 1)

    def test_a_weight_that_the_first_batch_initialises(self, warned):
        class Lazy(nn.Linear):
            is_ready = False

            def forward(self, x):
                if not self.is_ready:
                    self.bias.set_value(x.mean(0))
                    self.is_ready = True
                return super().forward(x)

        model = Lazy(4, 4)
        twin = copy.deepcopy(model)
        train(twin, sgd(twin), [batch()])
        with nanwatch.attach(model, on_fault="skip"):
            train(model, sgd(model), [batch(poison=NAN), batch()])
        assert (state(model), len(warned())) == (state(twin), 1)

    def test_a_buffer_too_large_to_copy_is_named_and_not_skipped(self, monkeypatch):
        monkeypatch.setattr("nanwatch.capture.recorder._STATE_WRITE_BYTES", 1 << 20)

        class Bank(nn.Linear):
            def forward(self, x):
                self.bank[:6] = x
                return super().forward(x)

        model = Bank(4, 4)
        model.register_buffer("bank", paddle.zeros([300_000, 4]))
        fault = fault_of(model, lambda: train(model, sgd(model), [batch(poison=NAN)]), on_fault="skip")
        assert fault.state == "The step could not be fully undone. Still non-finite: bank."

    def test_an_earlier_clean_call_is_kept_and_said_to_be(self):
        model, twin = Net(norm=True), Net(norm=True)
        twin(batch())
        fault = fault_of(model, lambda: (model(batch()), model(batch(poison=NAN)).sum().backward()))
        assert (state(model), "keep the changes from earlier, clean calls" in fault.state) == (state(twin), True)

    def test_a_skipped_gradient_edit(self, warned):
        def run(steps, watching):
            model = Net(norm=True)
            optimizer = adam(model)
            with watching(model):
                for factor in steps:
                    model(batch()).square().sum().backward()
                    model.last.bias.grad = model.last.bias.grad * factor
                    optimizer.step()
                    optimizer.clear_grad()
            return state(model, optimizer)

        skipping = run([1, NAN, 1], lambda model: nanwatch.attach(model, on_fault="skip"))
        assert (skipping, len(warned())) == (run([1, 1], contextlib.nullcontext), 1)

    def test_an_update_after_a_caught_stop_is_left_out(self):
        model = Net()
        optimizer = adam(model)
        with nanwatch.attach(model):
            train(model, optimizer, [batch()])
            before = state(model, optimizer)
            with pytest.raises(nanwatch.NonFiniteError):
                model(batch(poison=NAN)).sum().backward()
            optimizer.step()
        assert state(model, optimizer) == before

    def test_a_skip_leaves_an_unwatched_heads_update_out_too(self, warned):
        model, head = Net(), nn.Linear(2, 2)
        optimizer = adam(head)
        with nanwatch.attach(model, on_fault="skip"):
            train(nn.Sequential(model, head), optimizer, [batch()])
            before = state(head, optimizer)
            train(nn.Sequential(model, head), optimizer, [batch(poison=NAN)])
        assert (state(head, optimizer), len(warned())) == (before, 1)


class TestNoHarmIsMissed:
    def test_a_loss_from_another_thread(self):
        model = Net(norm=True)

        def run():
            with ThreadPoolExecutor(1) as pool:
                loss = pool.submit(lambda: paddle.log(-model(batch()).exp()).mean()).result()
            loss.backward()

        fault = fault_of(model, run)
        assert (fault.harm, fault.op) == ("the loss", None)
        assert "running statistics keep the changes from that call" in fault.state

    def test_weights_that_are_set_from_a_vector(self):
        model = Net()

        def run():
            train(model, sgd(model), [batch()] * 3)
            vector = nn.utils.parameters_to_vector(model.parameters())
            vector_to_parameters(vector.detach() / 0, model.parameters())  # culprit
            model(batch())

        fault = fault_of(model, run)
        assert (fault.step, fault.phase, "# culprit" in fault.source) == (3, "parameter", True)

    @pytest.mark.parametrize("container", ["ParameterList", "LayerList", "insert", "add_parameter", "plain list"])
    def test_a_weight_added_later(self, container):
        model = Net()
        model.weights, model.layers, model.plain = nn.ParameterList(), nn.LayerList([nn.Tanh()]), []
        model.middle.function = lambda x: sum((layer(x) for layer in model.plain), x)

        def run():
            train(model, sgd(model), [batch()])
            layer = nn.Linear(4, 4)
            {
                "ParameterList": lambda: model.weights.append(layer.bias),
                "LayerList": lambda: model.layers.append(layer),
                "insert": lambda: model.layers.insert(0, layer),
                "add_parameter": lambda: model.last.add_parameter("extra", layer.bias),
                "plain list": lambda: model.plain.append(layer),
            }[container]()
            (model(batch()).sum() + paddle.sqrt(layer.bias).sum()).backward()  # culprit

        assert_blames(fault_of(model, run), "sqrt", None, "backward")

    @pytest.mark.parametrize("when", ["before attach", "before use", "after use"])
    @pytest.mark.parametrize("as_numpy", [False, True])
    def test_nan_in_loaded_optimizer_state(self, when, as_numpy):
        model = Net()
        donor, optimizer = adam(model), adam(model)
        train(model, donor, [batch()])
        saved = {key: value.clone() for key, value in donor.state_dict().items()}
        saved[next(key for key in saved if "moment2" in key)][0] = NAN
        saved = {key: value.numpy() if as_numpy else value for key, value in saved.items()}
        optimizer = donor if when == "after use" else optimizer
        if when == "before attach":
            optimizer.set_state_dict(saved)

        def run():
            train(model, optimizer, [batch()] * (when == "after use"))
            if when != "before attach":
                optimizer.set_state_dict(saved)
            train(model, optimizer, [batch()])

        fault = fault_of(model, run)
        assert (fault.verdict, "first.weight" in fault.subject, is_finite(model)) == ("data", True, True)

    def test_gradients_that_no_backward_made(self):
        model = Net()

        def run():
            for weight in model.parameters():
                weight.grad = paddle.full(weight.shape, NAN)
            sgd(model).step()

        fault_of(model, run)
        assert is_finite(model)

    @pytest.mark.parametrize("saver", ["jit", "async"])
    def test_other_ways_to_save(self, saver):
        model = nn.Sequential(nn.Linear(4, 4))
        model[0].bias.set_value(np.full(4, NAN, "float32"))
        if saver == "jit":
            fault_of(model, lambda: paddle.jit.save(model, "file", [paddle.static.InputSpec([None, 4])]))
        else:
            fault_of(model, lambda: paddle.async_save(model.state_dict(), "file"))
        assert os.listdir() == ["nanwatch_runs"]

    @pytest.mark.parametrize("method", ["forward", "predict"])
    def test_evaluation_through_a_method(self, method, level):
        class Predicting(Net):
            def predict(self, x):
                return {"scores": self.forward(x) * 2}

        model = Predicting(log)
        model.eval()
        with paddle.no_grad():
            assert_blames(fault_of(model, lambda: getattr(model, method)(batch()), level=level), "log")
        assert sys.getprofile() is None

    def test_a_bad_last_update_fails_the_process(self):
        code = "from tests.support import *; m = Net(); nanwatch.attach(m); train(m, adam(m, np.inf), [batch()])"
        run = python("-c", code + "; open('late', 'w').write('flushed')")
        assert (run.returncode, "from the update" in run.stderr, Path("late").read_text()) == (1, True, "flushed")


class Scoring(nn.Linear):
    """Returns a ratio that is NaN for an absent class beside its loss."""

    def forward(self, x):
        ratio = tensor([0, 1]) / tensor([0, 2])
        return {"loss": super().forward(x).square().mean(), "metrics": {"iou": ratio}}


class TestNoFalseAlarm:
    def evaluate(self, model, x=None):
        model.eval()
        with paddle.no_grad():
            model(batch() if x is None else x)

    def test_an_output_that_did_no_harm_in_training(self, level):
        model = Scoring(4, 4)
        with nanwatch.attach(model, level=level):
            model(batch())["loss"].backward()
            self.evaluate(model)
            with pytest.raises(nanwatch.NonFiniteError) as stop:
                self.evaluate(model, batch(poison=NAN))
        assert stop.value.fault.harm == "the model's output['loss']"

    @pytest.mark.parametrize("allow", ["iou", ["metrics.iou"], ("metr*",)])
    def test_an_allowed_output(self, allow):
        model = Scoring(4, 4)
        assert fault_of(model, lambda: self.evaluate(model), allow=["loss"]).op == "divide"
        with nanwatch.attach(model, allow=allow) as watch:
            self.evaluate(model)
        assert watch.faults == []

    def test_an_allowed_layer(self, level):
        model = nn.Sequential(("body", nn.Linear(4, 4)), ("head", nn.Sequential(Apply(log))))
        with nanwatch.attach(model, allow=["head"], level=level):
            self.evaluate(model)
            model.train()
            with pytest.raises(nanwatch.NonFiniteError, match="log in head.0"):
                model(batch()).sum().backward()

    def test_an_allowed_buffer(self):
        model = Net()
        model.register_buffer("per_class", paddle.full([2], NAN))
        assert fault_of(model).subject == "per_class"
        with nanwatch.attach(model, allow=["per_*"]):
            train(model, sgd(model), [batch()])
            paddle.save(model.state_dict(), "model.pdparams")
            with pytest.raises(nanwatch.NonFiniteError, match="per_class"):
                (model(batch()) * model.per_class).sum().backward()

    def test_a_nan_that_is_mended_before_the_update(self):
        model = Net(lambda x: x * 0)
        with nanwatch.attach(model) as watch, paddle.no_grad():
            with paddle.set_grad_enabled(True):
                model(batch()).sum().backward()
            for weight in model.parameters():
                weight.grad = unit(weight.grad)
                weight.grad = paddle.nan_to_num(weight.grad)
            sgd(model).step()
        assert (watch.faults, is_finite(model)) == ([], True)

    @pytest.mark.parametrize("memory", ["global", "closure", "logger", "ordered dict", "object", "iterator"])
    def test_masked_logits_leave_no_trace_in(self, memory, caplog):
        calls, logger = [], logging.getLogger("model")

        class Remembering(nn.Linear):
            def forward(self, x):
                self.remember(self)
                return super().forward(x) + tensor([0, -INF, 0, 0])

        model = Remembering(4, 4)
        model.book, model.box, model.numbers = collections.OrderedDict(calls=[]), Box(), iter(range(9))
        model.remember, count = {
            "global": (lambda _: CALLS.append(1), lambda: len(CALLS)),
            "closure": (lambda _: calls.append(1), lambda: len(calls)),
            "logger": (lambda _: logger.error("called"), lambda: len(caplog.records)),
            "ordered dict": (lambda layer: layer.book["calls"].append(1), lambda: len(model.book["calls"])),
            "object": (lambda layer: layer.box.calls.append(1), lambda: len(model.box.calls)),
            "iterator": (lambda layer: next(layer.numbers), lambda: next(model.numbers)),
        }[memory]
        if memory != "iterator":
            del model.numbers
        CALLS.clear()
        with nanwatch.attach(model) as watch:
            for _ in range(3):
                self.evaluate(model)
        assert (watch.faults, count()) == ([], 3)

    def test_a_harmless_nan_does_not_run_forward_again(self):
        calls = []
        missing = Apply(lambda x: calls.append(1) or x * tensor([1, NAN, 1, 1]).detach())
        model = nn.Sequential(missing, Apply(paddle.nan_to_num), nn.Linear(4, 1))
        with nanwatch.attach(model) as watch:
            train(model, sgd(model), [batch()] * 8)
        assert (watch.faults, len(calls)) == ([], 8)

    def test_a_recursion_near_the_limit(self):
        class Tree(nn.Linear):
            def forward(self, x, depth):
                return self(x, depth - 1) if depth else super().forward(x)

        model, limit = Tree(4, 4), sys.getrecursionlimit()
        depth = next(depth for depth in range(limit // 2, 0, -10) if fits(lambda: model(batch(), depth)))  # noqa: B023
        with nanwatch.attach(model):
            model(batch(), depth - 30).sum().backward()
        assert (depth > limit // 4, sys.getrecursionlimit()) == (True, limit)

    def test_many_models_hold_no_more_open_files_than_one(self):
        models = [nn.Linear(2, 2) for _ in range(40)]
        with contextlib.ExitStack() as stack:
            stack.enter_context(nanwatch.attach(models[0]))
            files = len(os.listdir("/proc/self/fd"))
            for model in models[1:]:
                stack.enter_context(nanwatch.attach(model))
            assert len(os.listdir("/proc/self/fd")) == files

    def test_a_cache_that_grows_is_held_once(self):
        model, caches = Apply(lambda x, cache: paddle.concat([cache, x])), []
        with nanwatch.attach(model), paddle.no_grad():
            cache = batch()
            for _ in range(20):
                caches.append(weakref.ref(cache))
                cache = model(batch(), cache)
            assert sum(ref() is not None for ref in caches) <= 1


CALLS = []


class Box:
    def __init__(self):
        self.calls = []


def fits(work):
    try:
        work()
    except RecursionError:
        return False
    return True


def test_a_static_function_that_is_switched_off_is_seen_into():
    model = Net(lambda x: paddle.log(x - 100))  # culprit
    loss_of = paddle.jit.to_static(lambda x: model(x).sum())
    paddle.jit.enable_to_static(False)
    try:
        assert_blames(fault_of(model, lambda: loss_of(batch()).backward()), "log")
    finally:
        paddle.jit.enable_to_static(True)


def test_a_loss_that_no_gradient_links_to_the_model():
    model, head = Net(lambda x: paddle.log(-1 - x * x)), nn.Linear(2, 1)  # culprit
    assert_blames(fault_of(model, lambda: head(model(batch()).detach()).sum().backward()), "log")


def test_an_unwatched_recurrent_layer_between_the_model_and_the_loss():
    model, decoder = Net(lambda x: paddle.log(-1 - x * x)), nn.LSTM(2, 2)  # culprit
    assert_blames(fault_of(model, lambda: decoder(model(batch()).reshape([2, 3, 2]))[0].sum().backward()), "log")


def call_one_by_one(blocks, inputs):
    return sum(block(x) for block, x in zip(blocks, inputs)).mean()


def norm_blocks(count):
    return nn.LayerList([nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1D(4)) for _ in range(count)])


@pytest.mark.parametrize("has_gradients", [True, False])
def test_the_scans_grow_linearly_with_blocks_that_are_called_one_by_one(has_gradients, monkeypatch):
    scanned = []
    queue = Scans._queue

    def count_and_queue(scans, scanner):
        scanned.extend(len(group.tensors) for group in scans.groups)
        queue(scans, scanner)

    def tensors_scanned(count):
        blocks = norm_blocks(count)
        with nanwatch.attach(blocks), paddle.set_grad_enabled(has_gradients):
            scanned.clear()
            call_one_by_one(blocks, [batch()] * count)
            return sum(scanned)

    monkeypatch.setattr(Scans, "_queue", count_and_queue)
    assert tensors_scanned(400) < 4.5 * tensors_scanned(100)


@pytest.mark.parametrize("culprit", [0, 16, 17, 40])
def test_bad_statistics_in_one_of_many_blocks_are_found_with_no_backward(culprit):
    blocks = norm_blocks(80)
    inputs = [batch()] * 80
    inputs[culprit] = batch(poison=np.nan)
    with nanwatch.attach(blocks):
        with pytest.raises(nanwatch.NonFiniteError) as stop:
            call_one_by_one(blocks, inputs)
        assert is_finite(blocks)
    assert stop.value.fault.phase == "input"
