import json
import os
import re
from pathlib import Path

import paddle
import pytest

import nanwatch
from nanwatch.integrations.paddleclas import NanWatchCallback
from tests.support import command, is_finite, state

pytest.importorskip("paddleclas")
clas_engine = pytest.importorskip("tests.toolkits.clas_engine")
PLAIN_CALL = paddle.nn.Layer.__call__


@pytest.mark.parametrize("attached", [False, True])
def test_one_nan_pixel_stops_the_run_with_all_state_finite(attached):
    engine = clas_engine.Engine({"bad_pixel": [2, 1]})
    with pytest.raises(nanwatch.NonFiniteError, match=r"step 3 \(epoch 2, global step 4\): x, sample 2") as stop:
        if attached:
            with nanwatch.attach(engine):
                engine.train()
        else:
            NanWatchCallback().install(engine)
            engine.train()
    assert (len(engine.model.state_dict()), is_finite(engine.model)) == (146, True)
    assert stop.value.fault.last_checkpoint == os.path.abspath("output/latest")
    assert paddle.nn.Layer.__call__ is PLAIN_CALL


def test_a_deep_copy_and_a_static_export_in_mid_training():
    plain = clas_engine.Engine({})
    plain.train()
    engine = clas_engine.Engine({"export": True})
    callback = NanWatchCallback().install(engine)
    engine.train()
    assert (state(engine.model), callback.faults, callback.watch.step) == (state(plain.model), [], 4)
    assert paddle.jit.load("output/inference")(engine.batch(0, 0)[0]).shape == [4, 2]


def test_a_section_of_the_yaml_under_nanwatch_run():
    Path("config.yaml").write_text("bad_pixel: [2, 0]\nNanWatch:\n  on_fault: skip\n  out_dir: watched\n")
    run = command("run", clas_engine.__file__, "config.yaml")
    assert run.returncode == 0, run.stderr
    (fault,) = json.loads(command("report", "watched", "--json").stdout)["faults"]
    assert (fault["action"], fault["position"]) == ("skip", {"epoch": 2, "global step": 3})
    assert command("scan", "output/latest.pdparams").returncode == 0


@pytest.mark.parametrize("config", [{"ema": True}, {"loss_weight": True}])
def test_the_log_has_the_report_and_an_option_that_resumes_from_the_rescue(config):
    Path("config.yaml").write_text(json.dumps({**config, "bad_pixel": [2, 0]}))
    run = command("run", clas_engine.__file__, "config.yaml")
    log = Path("output/train.log").read_text()
    assert log.count("NaN in the input") == 1
    assert (run.stdout + run.stderr).count("To resume") == 1
    assert "does not load everything" not in run.stderr

    checkpoints = re.search(r"start of epoch 2 .* -o Global.checkpoints=(.*)", log).group(1)
    with paddle.utils.unique_name.guard():  # an optimizer's state goes by the names that a new process gives
        resumed = clas_engine.Engine(config)
        assert resumed.load(checkpoints) == 1
        paddle.seed(1)  # for the dropout
        resumed.train(epochs=[2])
    plain = clas_engine.Engine(config)
    plain.train(epochs=[1])
    paddle.seed(1)
    plain.train(epochs=[2])
    assert state(resumed.model) == state(plain.model)
    assert state(resumed.train_loss_func) == state(plain.train_loss_func)
