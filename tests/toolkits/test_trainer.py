"""The real Trainer of PaddleFormers or of PaddleNLP, whichever is installed, with a tiny Llama."""

import importlib
import importlib.util
import json
import os
import re
import runpy
from pathlib import Path

import numpy as np
import paddle
import pytest

import nanwatch
from nanwatch.cli import main
from nanwatch.integrations.trainer import NanWatchCallback
from tests.fleet.launch import HERE, launch
from tests.support import ROOT, command, fault_of, python, state

if not any(map(importlib.util.find_spec, ("paddleformers", "paddlenlp"))):
    pytest.skip("needs PaddleFormers or PaddleNLP", allow_module_level=True)
build = runpy.run_path(str(ROOT / "examples" / "with_trainer.py"))["build"]
trainer_job = importlib.import_module("tests.toolkits.trainer_job")
PLAIN_CALL = paddle.nn.Layer.__call__


@pytest.fixture(autouse=True)
def cleaned_up():
    yield
    assert paddle.nn.Layer.__call__ is PLAIN_CALL


def test_a_healthy_run_is_silent_and_gives_the_same_numbers():
    plain = build([], 1e-3, "plain")
    plain.train()
    callback = NanWatchCallback()
    trainer = build([callback], 1e-3, "watched")
    trainer.train()
    assert (state(trainer.model), callback.watch.step) == (state(plain.model), 6)
    assert trainer.evaluate()["eval_loss"] == plain.evaluate()["eval_loss"]
    assert (callback.faults, os.path.exists("nanwatch_runs")) == ([], False)


@pytest.mark.parametrize("way", ["constructor", "add_callback", "attach"])
def test_no_checkpoint_is_poisoned_after_a_huge_learning_rate(way):
    trainer = build([NanWatchCallback()] if way == "constructor" else [], 1e30, "output")
    if way == "add_callback":
        trainer.add_callback(NanWatchCallback())
    watch = nanwatch.attach(trainer) if way == "attach" else None
    with pytest.raises(nanwatch.NonFiniteError, match="global step 2") as stop:
        trainer.train()
    if watch:
        watch.detach()
    assert Path("output/checkpoint-1").is_dir()
    assert stop.value.fault.onset is not None
    assert stop.value.fault.last_checkpoint is None  # that checkpoint is finite, but from after the blow-up
    assert main(["scan", "output"]) == 0


def test_the_trainers_own_loss_check_does_not_get_in_first():
    trainer = build([NanWatchCallback()], 1e-3, "output")
    trainer.model.register_forward_post_hook(lambda layer, inputs, outputs: (paddle.log(-outputs[0]), *outputs[1:]))
    with pytest.raises(nanwatch.NonFiniteError, match="log in the model"):
        trainer.train()


def test_evaluation_by_itself_is_covered():
    trainer = build([NanWatchCallback()], 1e-3, "output")
    trainer.model.lm_head.register_forward_post_hook(lambda layer, inputs, output: paddle.sqrt(output - 99))
    with pytest.raises(nanwatch.NonFiniteError, match="sqrt in lm_head"):
        trainer.evaluate()


def test_someone_elses_exception_ends_the_watch():
    trainer = build([NanWatchCallback()], 1e-3, "output")
    trainer.compute_loss = lambda *args, **kwargs: 1 / 0
    with pytest.raises(ZeroDivisionError):
        trainer.train()


def test_a_skipped_batch_does_not_trip_the_trainers_own_loss_check(warned):
    callback = NanWatchCallback(on_fault="skip")
    trainer = build([callback], 1e-3, "output")
    trainer.model.register_forward_post_hook(
        lambda layer, inputs, outputs: (
            (paddle.log(-outputs[0]), *outputs[1:]) if trainer.state.global_step == 2 else None
        )
    )
    assert np.isfinite(trainer.train().training_loss)
    assert ([fault.action for fault in callback.faults], trainer.state.global_step) == (["skip"], 6)
    warned()


def check_the_resume(kind, stderr):
    """Follow the printed line. The run must end with the weights of one that never stopped."""
    line = re.search(r"To resume at global step 4.*", stderr).group()
    arguments = dict(re.findall(r"(\w+)='([^']*)'", line))
    checkpoint = arguments.pop("resume_from_checkpoint")
    with paddle.utils.unique_name.guard():  # an optimizer's state goes by the names that a new process gives
        resumed = trainer_job.build(kind, **arguments)
        steps = []
        resumed.model.lm_head.register_forward_pre_hook(lambda *_: steps.append(resumed.state.global_step + 1))
        resumed.train(resume_from_checkpoint=checkpoint)
    plain = trainer_job.build(kind)
    plain.train()
    assert set(steps) == {4, 5, 6}
    assert state(resumed.model) == state(plain.model)


@pytest.mark.parametrize("kind", ["full", "lora"])
def test_nanwatch_run_reports_as_the_callback_does_and_the_trainer_resumes_from_its_rescue(kind):
    run = command("run", trainer_job.__file__, kind)
    (reported,) = json.loads(command("report", "nanwatch_runs", "--json").stdout)["faults"]
    with pytest.raises(nanwatch.NonFiniteError) as stop:
        trainer_job.build(kind, bad_step=4, callbacks=[NanWatchCallback(out_dir="with_callback")]).train()
    fault = stop.value.fault
    assert reported["position"] == fault.position == {"epoch": 0, "global step": 4}
    assert reported["step"] == fault.step == 3 * trainer_job.ACCUMULATION
    assert reported["last_checkpoint"] == fault.last_checkpoint == os.path.abspath("output/checkpoint-2")
    check_the_resume(kind, run.stderr)


def test_a_lora_model_under_the_callback_resumes_from_its_rescue():
    run = python(trainer_job.__file__, "lora", "callback")
    check_the_resume("lora", run.stderr)


def test_a_trainer_that_would_not_load_the_rescue_gets_code():
    run = command("run", trainer_job.__file__, "full", "ignore_load_lr_and_optim")
    assert "To resume: " in run.stderr, run.stderr
    assert "resume_from_checkpoint='" not in run.stderr


@pytest.mark.skipif(
    not importlib.util.find_spec("paddleformers"), reason="PaddleNLP needs Paddle 2, which cannot shard here"
)
def test_two_ranks_with_the_default_sharding(tmp_path):
    first, second = launch([HERE / "trainer_job.py"], 2, tmp_path)
    assert first == second
    assert first["healthy"] == first["plain"]
    assert first["plain"]["optimizer"] == "DygraphShardingOptimizerV2"
    for name, action, steps in (("stop", "raise", 2), ("skip", "skip", 4)):
        assert (first[name]["faults"], first[name]["steps"], first[name]["is_finite"]) == (
            [[1, "log", action]],
            steps,
            True,
        )


@pytest.mark.skipif(paddle.__version__.startswith("2."), reason="Paddle 2 raises at the mean of no elements")
def test_a_sample_with_no_label_is_named_inside_the_librarys_loss():
    class Texts(paddle.io.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            labels = np.arange(3, 11)
            if index == 2:
                labels[:] = -100
            return {"input_ids": np.arange(3, 11), "labels": labels}

    model = build([], 1e-3, "output").model

    def epoch():
        for texts in paddle.io.DataLoader(Texts(), batch_size=1):
            model(**texts)[0].backward()

    fault = fault_of(model, epoch, describe_sample="line {}".format)
    assert ([sample.name for sample in fault.samples], fault.caller.function) == (["line 2"], "epoch")
    assert fault.advice.startswith("fix or drop these samples")
