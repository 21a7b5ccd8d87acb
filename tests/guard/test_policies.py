"""What becomes of the run, its state and its checkpoints."""

import json
import pickle
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import nn, save

import nanwatch
from tests.support import (
    Net,
    adam,
    batch,
    enabled_scaler,
    fault_of,
    is_finite,
    state,
    tensor,
    train,
    warn_but_refuse_saves,
)

BAD = {"poison": np.nan}


def test_a_stop_loses_nothing_and_training_can_go_on():
    plain, model = Net(norm=True), Net(norm=True)
    plain_optimizer, optimizer = adam(plain), adam(model)
    train(plain, plain_optimizer, [batch(0), batch(1)])
    with nanwatch.attach(model, optimizer) as watch:
        train(model, optimizer, [batch(0)])
        before = state(model, optimizer)
        with pytest.raises(nanwatch.NonFiniteError):
            (model(batch(5)) + model(batch(**BAD))).sum().backward()
        assert state(model, optimizer) == before
        train(model, optimizer, [batch(1)])
    assert (state(model, optimizer), watch.step, len(watch.faults)) == (state(plain, plain_optimizer), 3, 1)


def test_forward_calls_with_no_backward_cannot_poison_the_statistics():
    model = Net(norm=True)
    fault = fault_of(model, lambda: [model(batch(poison=np.nan if step == 3 else None)) for step in range(40)])
    assert (fault.phase, is_finite(model)) == ("input", True)


def test_statistics_of_a_layer_in_a_plain_list_are_put_back():
    norm = nn.BatchNorm1D(4)
    model = Net(lambda x: norm(x))
    model.stages = [paddle.tanh, [norm]]
    fault_of(model, lambda: model(batch(**BAD)).sum().backward())
    assert is_finite(norm)


def test_the_error_pickles_with_its_whole_report():
    model = Net(lambda x: paddle.log(x - 100))
    with pytest.raises(FloatingPointError) as stop, nanwatch.attach(model):
        model(batch()).sum().backward()
    copy = pickle.loads(pickle.dumps(stop.value))
    assert (type(copy), str(copy), copy.fault) == (nanwatch.NonFiniteError, str(stop.value), stop.value.fault)
    for part in ("NaN in forward, step 0: log in middle", "test_policies.py:", "paddle.log(x - 100)", "Next:"):
        assert part in str(copy.fault)
    saved = json.loads(Path(copy.fault.path, "report.json").read_text())
    assert saved == {"format": "nanwatch-report", "version": 3, "sentences": saved["sentences"], **copy.fault.to_dict()}


@pytest.mark.parametrize("given", [True, False])
def test_a_bad_update_is_reported_at_once_or_at_the_next_call(given):
    model, reached = Net(), []
    optimizer = paddle.optimizer.SGD(float("inf"), parameters=model.parameters())

    def run():
        train(model, optimizer, [batch()])
        reached.append("the end of the step")
        model(batch())
        reached.append("past the next call")

    fault = fault_of(model, run, optimizer if given else None)
    assert (fault.phase, fault.step) == ("optimizer", 0)
    if paddle.get_device() == "cpu":  # a GPU's answer is taken when it is ready, and never waited for
        assert len(reached) == (0 if given else 1)
    assert "already been applied" in fault.state
    assert fault.cause.why == "the learning rate itself is inf."


def test_a_bad_last_update_is_not_lost():
    model = Net()
    optimizer = paddle.optimizer.SGD(float("inf"), parameters=model.parameters())
    assert fault_of(model, lambda: train(model, optimizer, [batch()])).phase == "optimizer"


def test_an_update_made_by_hand():
    model = Net()

    def run():
        model(batch()).sum().backward()
        with paddle.no_grad():
            model.last.weight.subtract_(model.last.weight.grad * 1e30 * 1e30)
        model(batch())

    fault = fault_of(model, run)
    assert (fault.phase, fault.step, fault.subject) == ("optimizer", 0, "last.weight")


@pytest.mark.parametrize("given", [True, False])
def test_warn_changes_nothing_and_reports_each_place_once(given, warned, capfd):
    plain, model = Net(norm=True), Net(norm=True)
    batches = [batch(0), batch(**BAD), batch(1), batch(**BAD), batch(2)]
    train(plain, adam(plain), batches)
    optimizer = adam(model)
    with nanwatch.attach(model, optimizer if given else None, on_fault="warn") as watch:
        train(model, optimizer, batches)
    assert state(model) == state(plain)
    assert ([fault.step for fault in watch.faults], len(warned()), capfd.readouterr().err.count("Next:")) == ([1], 1, 1)


def test_warn_reports_a_second_place(warned):
    model = Net()
    with nanwatch.attach(model, on_fault="warn") as watch:
        for spoil in (paddle.log, paddle.log, paddle.sqrt, paddle.log):
            (model(batch()).sum() + spoil(tensor(-1))).backward()
    assert ([fault.op for fault in watch.faults], len(warned())) == (["log", "sqrt"], 2)


OPTIMIZERS = {
    "Adam": adam,
    "AdamW": lambda model: paddle.optimizer.AdamW(
        0.01, parameters=model.parameters(), grad_clip=nn.ClipGradByGlobalNorm(1)
    ),
    "Momentum": lambda model: paddle.optimizer.Momentum(0.01, parameters=model.parameters(), weight_decay=0.1),
}


@pytest.mark.parametrize("given", [True, False])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_skip_is_as_if_the_batch_had_never_come(kind, given, warned):
    plain, model = Net(norm=True), Net(norm=True)
    plain_optimizer, optimizer = OPTIMIZERS[kind](plain), OPTIMIZERS[kind](model)
    train(plain, plain_optimizer, [batch(0), batch(1)])
    with nanwatch.attach(model, optimizer if given else None, on_fault="skip") as watch:
        train(model, optimizer, [batch(**BAD), batch(0), batch(**BAD), batch(1)])
    assert state(model, optimizer) == state(plain, plain_optimizer)
    assert ([fault.step for fault in watch.faults], len(warned())) == ([0, 2], 2)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("position", [0, 1, 2])
def test_skip_keeps_the_other_accumulated_gradients(position, sparse, warned):
    if sparse and paddle.get_device() != "cpu":
        pytest.skip("sparse gradients go wrong where their kernels fall back to the CPU")

    def run(skipping):
        paddle.seed(0)
        model = nn.Sequential(nn.Embedding(9, 4, sparse=sparse), nn.BatchNorm1D(4), nn.Linear(4, 1))
        optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
        with nanwatch.attach(model, on_fault="skip"):
            for micro in range(6):
                if micro % 3 != position or skipping:
                    weight = np.nan if micro % 3 == position else 1
                    (model(tensor([micro, 7, 8], "int64")).square() * tensor(weight)).sum().backward()
                if micro % 3 == 2:
                    optimizer.step()
                    optimizer.clear_grad()
        return np.concatenate([parameter.numpy().ravel() for parameter in model.parameters()])

    np.testing.assert_allclose(run(True), run(False), rtol=1e-5 if sparse else 0)
    assert len(warned()) == 2


def test_a_skipped_update_is_not_run_at_all(warned):
    class Counting(paddle.optimizer.SGD):
        def minimize(self, loss):
            updates.append(loss)
            return super().minimize(loss)

    model, updates = Net(), []
    optimizer = Counting(0.1, parameters=model.parameters())
    with nanwatch.attach(model, on_fault="skip"):
        loss = model(batch(**BAD)).sum()
        loss.backward()
        assert (optimizer.minimize(loss), updates, len(warned())) == (([], []), [], 1)


def test_skip_gives_up(warned):
    model = Net()
    batches = [batch(**BAD), batch(**BAD), batch(), *[batch(**BAD)] * 5]
    fault = fault_of(model, lambda: train(model, adam(model), batches), on_fault="skip", max_skips=2)
    assert (fault.step, len(warned()), is_finite(model)) == (5, 4, True)
    assert "gives up after 2" in " ".join(fault.notes)


def test_a_callable_decides_for_each_fault(warned):
    model, seen = Net(), []

    def policy(fault):
        seen.append(Path(fault.path).name)
        return "skip" if fault.step < 1 else "raise"

    assert fault_of(model, lambda: train(model, adam(model), [batch(**BAD)] * 3), on_fault=policy).step == 1
    assert (seen, len(warned())) == (["step0-rank0", "step1-rank0"], 1)


def test_a_callable_with_a_wrong_answer():
    model = Net(norm=True)
    with pytest.raises(ValueError, match="must return"), nanwatch.attach(model, on_fault=lambda fault: None):
        model(batch(**BAD)).sum().backward()
    assert is_finite(model)


CONTENTS = {
    "state": lambda model, optimizer: model.state_dict(),
    "nested": lambda model, optimizer: {"model": model.state_dict(), "epoch": 3},
    "copies": lambda model, optimizer: {name: value.numpy() for name, value in model.state_dict().items()},
    "optimizer": lambda model, optimizer: optimizer.state_dict(),
}


@pytest.mark.parametrize("content", CONTENTS)
def test_a_good_checkpoint_is_never_overwritten(content, warned):
    model = Net()
    optimizer = adam(model)
    with nanwatch.attach(model, on_fault=warn_but_refuse_saves):
        train(model, optimizer, [batch()])
        paddle.save(model.state_dict(), "good")
        good = Path("good").read_bytes()
        train(model, optimizer, [batch(**BAD)])
        for function in (paddle.save, save):
            with pytest.raises(nanwatch.NonFiniteError, match="in the model's state") as stop:
                function(CONTENTS[content](model, optimizer), "good")
    assert (Path("good").read_bytes(), stop.value.fault.last_checkpoint) == (good, str(Path("good").absolute()))
    assert len(warned()) == 1


def test_saving_right_after_a_bad_update_names_the_update():
    model = Net()
    optimizer = paddle.optimizer.SGD(float("inf"), parameters=model.parameters())
    fault = fault_of(model, lambda: train(model, optimizer, [batch()]) or paddle.save(model.state_dict(), "file"))
    assert (fault.phase, Path("file").exists()) == ("optimizer", False)


def test_healthy_files_are_unchanged_and_other_nans_may_be_saved():
    model = Net(norm=True)
    paddle.save(model.state_dict(), "plain")
    with nanwatch.attach(model):
        paddle.save(model.state_dict(), "watched")
        paddle.save({"predictions": batch(**BAD), "best": float("inf")}, "results")
    assert Path("plain").read_bytes() == Path("watched").read_bytes()
    assert np.isnan(paddle.load("results")["predictions"].numpy()).sum() == 1


@pytest.mark.parametrize("bad_step", [0, 2])
def test_a_named_optimizer_is_watched_although_it_trains_no_weight_of_the_model(bad_step):
    model = Net()
    centre = paddle.create_parameter([2], "float32", default_initializer=nn.initializer.Constant(1.0))
    optimizers = [adam(model), paddle.optimizer.Adam(0.1, parameters=[centre])]

    def run():
        for step in range(3):
            target = paddle.zeros([2])
            if step == bad_step:
                target = centre.detach().clone()
            (model(batch(step)).mean() + (centre - target).square().sum().sqrt()).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.clear_grad()

    fault = fault_of(model, run, optimizers)
    assert (fault.op, fault.phase, fault.step) == ("sqrt", "backward", bad_step)
    assert np.isfinite(centre.numpy()).all()


def test_the_gradients_can_be_read_all_through_a_skipped_step(warned):
    model = Net()
    optimizer = adam(model)
    before = state(model)
    with nanwatch.attach(model, on_fault="skip"):
        model(batch(**BAD)).sum().backward()
        assert float(model.first.weight.grad.norm()) == 0
        optimizer.step()
        assert float(model.first.weight.grad.norm()) == 0
    assert state(model) == before
    warned()


@pytest.mark.parametrize("bad_comes_first", [True, False])
@pytest.mark.parametrize("stop_at", ["backward", "update"])
def test_a_weight_that_only_a_skipped_batch_reached_does_not_move(bad_comes_first, stop_at, warned):
    model = nn.LayerList([nn.Linear(4, 2), nn.Linear(4, 2)])
    optimizer = paddle.optimizer.AdamW(0.1, parameters=model.parameters(), weight_decay=0.5)
    before = [state(branch) for branch in model]
    micro_batches = [(model[0], batch()), (model[1], batch(**BAD))]
    if bad_comes_first:
        micro_batches.reverse()
    with nanwatch.attach(model, on_fault="skip", stop_at=stop_at):
        for branch, inputs in micro_batches:
            branch(inputs).sum().backward()
        optimizer.step()
    assert state(model[0]) != before[0]
    assert state(model[1]) == before[1]
    warned()


class NormalizesItsLoss(nn.Layer):
    def __init__(self, start):
        super().__init__()
        self.net = Net()
        self.usual_loss = start
        self.calls = 0

    def forward(self, x):
        loss = self.net(x).square().mean()
        self.calls += 1
        self.usual_loss = 0.9 * self.usual_loss + 0.1 * float(loss)
        return loss / float(np.sum(self.usual_loss))


@pytest.mark.parametrize("start", [1.0, np.float32(1), np.ones(2)])
def test_a_skip_puts_back_a_plain_number_that_the_batch_made_nan(start, warned):
    model = NormalizesItsLoss(start)
    plain = NormalizesItsLoss(start)
    train(plain, adam(plain), [batch(0), batch(1)])
    with nanwatch.attach(model, on_fault="skip") as watch:
        train(model, adam(model), [batch(0), batch(**BAD), batch(1)])
    assert (len(watch.faults), model.calls) == (1, 3)
    assert state(model) == state(plain)
    warned()


def rename_the_file(content, step):
    paddle.save(content, "out/new.tmp")
    return Path("out/new.tmp").replace(f"out/step{step}.pdparams")


def rename_over_the_last(content, step):
    paddle.save(content, "out/new.tmp")
    return Path("out/new.tmp").replace("out/latest.pdparams")


def rename_the_folder(content, step):
    paddle.save(content, "out/new/model.pdparams")
    return Path("out/new").replace(f"out/step{step}") / "model.pdparams"


def move_to_the_folder_above(content, step):
    paddle.save(content, "out/new/model.pdparams")
    return Path("out/new/model.pdparams").replace(f"out/step{step}.pdparams")


@pytest.mark.parametrize(
    "save_and_rename", [rename_the_file, rename_over_the_last, rename_the_folder, move_to_the_folder_above]
)
def test_the_last_checkpoint_is_named_as_it_is_now_and_only_if_it_exists(save_and_rename, warned):
    model = Net()
    optimizer = adam(model)
    files = []
    with nanwatch.attach(model, on_fault="skip") as watch:
        for step in range(2):
            train(model, optimizer, [batch(step)])
            files.append(save_and_rename(model.state_dict(), step))
        train(model, optimizer, [batch(**BAD)])
        assert watch.faults[-1].last_checkpoint == str(files[-1].absolute())
        for file in set(files):
            file.unlink()
        train(model, optimizer, [batch(**BAD)])
        assert watch.faults[-1].last_checkpoint is None
    warned()


def test_a_saved_backbone_is_not_the_last_checkpoint():
    model = Net()

    def run():
        paddle.save(model.state_dict(), "whole.pdparams")
        paddle.save(model.first.state_dict(), "backbone.pdparams")
        model(batch(**BAD)).sum().backward()

    assert Path(fault_of(model, run).last_checkpoint).name == "whole.pdparams"


def update_with_clipping(model, optimizer, batches):
    for inputs in batches:
        (100 * model(inputs)).square().mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


def update_with_a_scaler(model, optimizer, batches):
    scaler = enabled_scaler(128.0)
    for inputs in batches:
        scaler.scale(model(inputs).square().mean()).backward()
    scaler.step(optimizer)
    scaler.update()


@pytest.mark.parametrize("update", [update_with_clipping, update_with_a_scaler])
def test_a_late_skip_comes_before_what_edits_the_gradients(update, warned):
    plain = Net()
    update(plain, paddle.optimizer.SGD(0.1, parameters=plain.parameters()), [batch(0)])
    model = Net()
    optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
    with nanwatch.attach(model, optimizer, on_fault="skip", stop_at="update"):
        update(model, optimizer, [batch(0), batch(**BAD)])
    assert state(model) == state(plain)
    warned()
