import json
import os
import re
import shutil
from pathlib import Path

import paddle
import pytest

import nanwatch
from tests.support import command, is_finite, python, state

pytest.importorskip("ppdet")
det_job = pytest.importorskip("tests.toolkits.det_job")
NanWatchCallback = nanwatch.integrations.paddledet.NanWatchCallback


def test_a_healthy_run_is_identical():
    det_job.write_data()
    plain = det_job.trainer_for()
    plain.train()
    trainer = det_job.trainer_for()
    callback = NanWatchCallback(trainer)
    trainer.register_callbacks([callback])
    trainer.train()
    assert (state(trainer.model), callback.watch.step, callback.faults) == (state(plain.model), 6, [])
    assert not Path("nanwatch_runs").exists()


@pytest.mark.parametrize("way", ["callback", "callback without its trainer", "attach"])
def test_a_nan_pixel_is_named_by_image_and_skipped(way, monkeypatch, warned, capfd):
    monkeypatch.setenv("SPOIL", "104 1")
    det_job.write_data("nanwatch: {On_Fault: Skip}")
    trainer = det_job.trainer_for()
    if way == "attach":
        with nanwatch.attach(trainer) as watcher:
            trainer.train()
    else:
        watcher = NanWatchCallback(trainer if way == "callback" else None)
        trainer.register_callbacks([watcher])
        trainer.train()
    warned()
    (fault,) = watcher.faults
    (sample,) = fault.samples
    assert (fault.action, fault.position, is_finite(trainer.model)) == ("skip", {"epoch": 1, "iteration": 1}, True)
    assert (sample.position, sample.index, sample.labels["im_id"]) == (1, 3, 104)
    assert (sample.name, sample.doubt) == (trainer.dataset.roidbs[3]["im_file"], None)
    assert fault.last_checkpoint == os.path.abspath("output/tiny/0")
    assert "1 of 6 steps were skipped" in capfd.readouterr().err


def final_weights():
    return {name: value.tolist() for name, value in paddle.load("output/tiny/model_final.pdparams").items()}


def test_a_run_resumed_from_the_rescue_files_has_its_twins_weights():
    det_job.write_data()
    det_job.trainer_for().train()
    expected = final_weights()
    shutil.rmtree("output")
    stopped = command("run", det_job.__file__, "tiny.yml", env={"SPOIL": "101 1"})
    assert (stopped.returncode, "(epoch 1, iteration 0)" in stopped.stderr) == (1, True), stopped.stderr[-3000:]
    (prefix,) = re.findall(r"To resume from the start of epoch 1 with these weights: -r (\S+)", stopped.stderr)
    assert python(det_job.__file__, "tiny.yml", prefix).returncode == 0
    assert final_weights() == expected
    command("run", det_job.__file__, "tiny.yml", prefix, env={"SPOIL": "103 1"})
    (fault,) = json.loads(command("report", "--json").stdout)["faults"]
    assert (fault["step"], fault["position"]) == (3, {"epoch": 2, "iteration": 1})


def test_a_run_with_too_high_a_rate_finishes_under_rollback_with_a_sound_ema():
    det_job.write_data("use_ema: true")
    config = Path("tiny.yml").read_text().replace("base_lr: 0.001", "base_lr: 30.0").replace("epoch: 3,", "epoch: 40,")
    Path("tiny.yml").write_text(config.replace("snapshot_epoch: 1", "snapshot_epoch: 40").replace("[2]", "[99]"))
    run = command("run", "--on-fault", "rollback", "--max-rollbacks", 20, det_job.__file__, "tiny.yml")
    assert (run.returncode, "were rolled back to step" in run.stderr) == (0, True), run.stderr[-3000:]
    average = paddle.load("output/tiny/model_final.pdparams")
    weights = paddle.load("output/tiny/model_final.pdema")
    for name in weights:
        if name.endswith("conv.weight"):
            assert average[name].abs().max() < 10 * weights[name].abs().max()
