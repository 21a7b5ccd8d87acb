"""Scans before and after an update, before a save and at the end keep the state safe, whatever wrote to it."""

import io
import sys
import types
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn

import nanwatch
from tests.support import (
    WRITES,
    Apply,
    Net,
    adam,
    batch,
    fault_of,
    is_finite,
    needs_paddle_3_3,
    state,
    tensor,
    train,
    warn_but_refuse_saves,
    write_to_memory,
)

stops = pytest.mark.parametrize("stop_at", ["backward", "update"])
writes = pytest.mark.parametrize("write", WRITES)


def moment_of(optimizer):
    return next(iter(optimizer._accumulators["moment1"].values()))


def make_rate_huge(model, optimizer):
    optimizer.set_lr(1e38)
    model.middle.function = lambda h: h * 100


@pytest.mark.parametrize(
    "spoil",
    [
        make_rate_huge,
        lambda model, optimizer: optimizer.set_lr(float("nan")),
        lambda model, optimizer: setattr(optimizer, "_momentum", float("inf")),
        lambda model, optimizer: setattr(optimizer, "_grad_clip", nn.ClipGradByValue(float("inf"), float("inf"))),
    ],
)
def test_a_harmful_update_has_its_own_step_number(spoil):
    model = Net()
    optimizer = paddle.optimizer.Momentum(0.01, parameters=model.parameters())

    def run():
        train(model, optimizer, [batch()] * 10)
        spoil(model, optimizer)
        train(model, optimizer, [batch()] * 10)

    fault = fault_of(model, run)
    assert (fault.phase, fault.step) == ("optimizer", 10)


OPTIMIZERS = "SGD Momentum Adam AdamW Adadelta Adagrad Adamax Lamb RMSProp NAdam RAdam ASGD Rprop"


@pytest.mark.parametrize("name", OPTIMIZERS.split())
def test_the_state_of_each_optimizer_is_silent_in_a_healthy_run(name):
    if not hasattr(paddle.optimizer, name):
        pytest.skip("this Paddle lacks it")
    model = Net(norm=True)
    optimizer = getattr(paddle.optimizer, name)(0.01, parameters=model.parameters())
    with nanwatch.attach(model) as watch:
        train(model, optimizer, map(batch, range(8)))
    assert watch.faults == []


@stops
@writes
@pytest.mark.parametrize("part", ["gradient", "moment"])
def test_a_value_written_after_backward_never_reaches_the_weights(part, write, stop_at):
    model = Net()
    optimizer = adam(model)
    before = []

    def run():
        train(model, optimizer, [batch()] * 3)
        model(batch()).sum().backward()
        before.extend(state(model))
        WRITES[write](model.first.weight.grad if part == "gradient" else moment_of(optimizer), np.nan)
        optimizer.step()

    fault = fault_of(model, run, stop_at=stop_at)
    assert state(model) == before
    assert fault.phase == {"gradient": "backward", "moment": "parameter"}[part]


def with_unused_row():
    """No batch uses row 0, so a NaN there reaches neither the loss nor a gradient."""
    model = nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 1))
    return model, adam(model), [tensor([1, 2, 3], "int64")] * 3


@pytest.mark.parametrize("event", ["update", "save", "end"])
def test_a_weight_that_no_op_wrote_is_found_and_no_update_is_blamed(event):
    model, optimizer, batches = with_unused_row()

    def run():
        train(model, optimizer, batches)
        model(batches[0])
        write_to_memory(model[0].weight, np.nan)
        if event == "update":
            train(model, optimizer, batches)
        if event == "save":
            paddle.save(optimizer.state_dict(), "state.pdopt")

    fault = fault_of(model, run)
    assert (fault.phase, fault.subject, fault.line, fault.cause.kind) == ("parameter", "0.weight", None, "unknown")
    assert not Path("state.pdopt").exists()


def test_a_value_that_has_stopped_the_run_does_not_stop_its_end_too():
    model, optimizer, batches = with_unused_row()
    with nanwatch.attach(model) as watch:
        train(model, optimizer, batches)
        write_to_memory(moment_of(optimizer), np.nan)
        with pytest.raises(nanwatch.NonFiniteError):
            train(model, optimizer, batches)
        paddle.save(model.state_dict(), "finite.pdparams")
    assert len(watch.faults) == 1


def test_a_weight_that_only_the_optimizer_knows_is_guarded():
    model = Net()
    temperature = paddle.create_parameter([1], "float32", default_initializer=nn.initializer.Constant(1))
    optimizer = paddle.optimizer.SGD(0.1, parameters=[*model.parameters(), temperature])

    def run():
        (model(batch()).sum() + (temperature - temperature.detach()).sqrt()).backward()
        optimizer.step()

    fault_of(model, run)
    assert temperature.tolist() == [1]


def test_each_model_of_one_optimizer_has_its_own_moments(warned):
    first, second = Net(), Net()
    optimizer = paddle.optimizer.Adam(0.01, parameters=[*first.parameters(), *second.parameters()])
    with nanwatch.attach(first) as strict, nanwatch.attach(second, on_fault="warn") as lenient:
        for poison in (None, np.nan, None):
            first(batch()).sum().backward()
            second(batch(poison=poison)).sum().backward()
            optimizer.step()
            optimizer.clear_grad()
    assert (len(strict.faults), len(lenient.faults), len(warned()) > 0) == (0, 1, True)


BY_HAND = {
    "set_value": lambda weight: weight.set_value(weight - 0.1 * weight.grad),
    "data": lambda weight: weight.data.subtract_(0.1 * weight.grad),
    "setter": lambda weight: setattr(weight, "data", weight - 0.1 * weight.grad),
    "memory": lambda weight: write_to_memory(weight, (weight - 0.1 * weight._grad_ivar()).numpy().flat[0]),
}


@stops
@pytest.mark.parametrize("policy", ["raise", "skip"])
@pytest.mark.parametrize("move", ["set_value", "data", "memory", pytest.param("setter", marks=needs_paddle_3_3)])
def test_an_update_by_hand_never_takes_a_bad_batch(move, policy, stop_at, warned):
    def descend(model, batches):
        for inputs in batches:
            model(inputs).square().mean().backward()
            with paddle.no_grad():
                for weight in model.parameters():
                    BY_HAND[move](weight)
            model.clear_gradients()

    model, twin = Net(), Net()
    descend(twin, [batch()] * 2)
    with nanwatch.attach(model, on_fault=policy, stop_at=stop_at) as watch:
        try:
            descend(model, [batch(), batch(), batch(poison=np.nan)])
        except nanwatch.NonFiniteError:
            assert policy == "raise"
    assert [fault.action for fault in watch.faults] == [policy]
    assert state(model) == state(twin)
    warned()


def ruin(model):
    train(model, paddle.optimizer.SGD(np.nan, parameters=model.parameters()), [batch()])


SAVES = {
    "keywords in any order": lambda model: paddle.save(path="saved", protocol=4, obj=model.state_dict()),
    "inside an object": lambda model: paddle.save({"run": types.SimpleNamespace(net=model.state_dict())}, "saved"),
    "a copy with a prefix": lambda model: paddle.save(
        {f"module.{name}": each.astype("float64") for name, each in model.state_dict().items()}, "saved"
    ),
    "a list of aliases": lambda model: paddle.save([each.detach() for each in model.parameters()], "saved"),
    "a list of arrays": lambda model: paddle.save([each.numpy() for each in model.parameters()], "saved"),
    "a reference from before the watch": lambda model, save=paddle.save: save(model.state_dict(), "saved"),
    "flex": lambda model: dist.save_state_dict(model.sharded_state_dict(), "saved"),
}


@pytest.mark.parametrize("policy", ["raise", warn_but_refuse_saves])
@pytest.mark.parametrize("save", [*list(SAVES)[:-1], pytest.param("flex", marks=needs_paddle_3_3)])
def test_each_way_to_save_is_guarded(save, policy, warned):
    model = Net()
    fault_of(model, lambda: (ruin(model), SAVES[save](model)), on_fault=policy)
    assert not Path("saved").exists()
    warned()


@needs_paddle_3_3
def test_a_healthy_flex_checkpoint_is_the_last_checkpoint():
    model = Net()
    fault = fault_of(model, lambda: (SAVES["flex"](model), train(model, adam(model), [batch(poison=np.nan)])))
    assert fault.last_checkpoint == str(Path("saved").absolute())


def test_a_name_for_save_in_a_module_of_another_class_is_guarded_in_each_watch(monkeypatch):
    """Paddle's proxy for torch is such a module. It may be imported under an earlier watch."""
    proxy = type("Proxy", (types.ModuleType,), {})("proxy")
    with nanwatch.attach(Net()):
        proxy.save = paddle.save
    monkeypatch.setitem(sys.modules, "proxy", proxy)
    model = Net()
    fault_of(model, lambda: (ruin(model), proxy.save(model.state_dict(), "saved")))
    assert not Path("saved").exists()


def test_minus_infinity_in_a_running_statistic_is_no_mask():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1D(4))

    def run():
        train(model, adam(model), [batch()])
        write_to_memory(model[1]._mean, -np.inf)
        paddle.save(model.state_dict(), "saved")

    assert fault_of(model, run).subject == "1._mean"
    assert not Path("saved").exists()


def test_an_evaluation_that_returns_a_read_only_mapping():
    model = Apply(lambda x: types.MappingProxyType({"score": paddle.log(x)}))
    assert fault_of(model, paddle.no_grad()(lambda: model(batch()))).op == "log"


def test_a_save_from_a_gradient_hook_is_guarded():
    model = Net(norm=True)
    file = io.BytesIO()

    def run():
        loss = model(batch(poison=np.nan)).sum()
        loss.register_hook(lambda gradient: paddle.save(model.state_dict(), file))
        loss.backward()

    with pytest.raises(Exception, match="NaN"), nanwatch.attach(model):
        run()
    assert not file.getvalue()


@pytest.mark.parametrize("policy", ["raise", warn_but_refuse_saves])
@pytest.mark.parametrize("order", [("pdparams", "pdopt"), ("pdopt", "pdparams")])
@pytest.mark.parametrize("harmed", ["moment", "weight"])
def test_a_refused_save_leaves_both_old_files(harmed, order, policy, warned):
    model, optimizer, batches = with_unused_row()
    owners = {"pdparams": model, "pdopt": optimizer}
    old = []

    def train_and_save():
        train(model, optimizer, batches)
        for suffix in order:
            paddle.save(owners[suffix].state_dict(), f"latest.{suffix}")

    def run():
        train_and_save()
        old.extend(Path(f"latest.{suffix}").read_bytes() for suffix in order)
        if harmed == "weight":
            write_to_memory(model[0].weight, np.nan)
        else:
            write_to_memory(next(iter(optimizer._accumulators["moment2"].values())), np.inf)
        train_and_save()

    fault_of(model, run, on_fault=policy)
    assert [Path(f"latest.{suffix}").read_bytes() for suffix in order] == old
    warned()


def load_in_place(owner, values):
    dist.save_state_dict(values, "checkpoint")
    return lambda: dist.load_state_dict({name: owner.state_dict()[name] for name in values}, "checkpoint")


@needs_paddle_3_3
@pytest.mark.parametrize("way", ["load_state_dict", "distributed"])
@pytest.mark.parametrize("part", ["weights", "moments"])
def test_a_poisoned_load_is_called_a_load(part, way):
    model = Net()
    optimizer = adam(model)
    train(model, optimizer, [batch()])
    owner = model if part == "weights" else optimizer
    values = {name: each * np.nan for name, each in owner.state_dict().items()}
    load = load_in_place(owner, values) if way == "distributed" else lambda: owner.load_state_dict(values)

    def run():
        train(model, optimizer, [batch()] * 2)
        load()
        train(model, optimizer, [batch()])

    fault = fault_of(model, run)
    assert (fault.phase, fault.cause.kind) == ("parameter", "initial")
    assert is_finite(model) == (part == "moments")


def test_optimizer_state_that_is_harmed_again_after_a_stop_is_reported_again_at_a_save():
    model = Net()
    optimizer = adam(model)
    with pytest.raises(nanwatch.NonFiniteError, match="moment1") as second, nanwatch.attach(model):
        train(model, optimizer, [batch()])
        moment = optimizer._accumulators["moment1"][model.first.weight.name]
        WRITES["memory"](moment, np.nan)
        with pytest.raises(nanwatch.NonFiniteError) as first:
            train(model, optimizer, [batch()])
        WRITES["memory"](moment, 0.0)
        model(batch()).sum().backward()
        WRITES["memory"](moment, np.nan)
        paddle.save(model.state_dict(), "model.pdparams")
    assert second.value.fault is not first.value.fault
    assert not Path("model.pdparams").exists()


def test_a_refused_save_keeps_the_statistics_of_a_clean_call_before_it():
    model = Net(norm=True)
    with nanwatch.attach(model):
        model(batch())
        mean = model.norm._mean.tolist()
        WRITES["memory"](model.first.weight, np.nan)
        with pytest.raises(nanwatch.NonFiniteError):
            paddle.save(model.state_dict(), io.BytesIO())
        WRITES["memory"](model.first.weight, 0.0)
    assert model.norm._mean.tolist() == mean != [0.0] * 4
