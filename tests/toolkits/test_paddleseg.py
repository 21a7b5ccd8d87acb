import importlib.util
import json
import os
import re
import shutil
from pathlib import Path

import paddle
import pytest

from tests.support import command, python

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("paddleseg"), reason="needs paddleseg")
JOB = Path(__file__).with_name("seg_job.py")


def final_weights():
    return {name: value.tolist() for name, value in paddle.load("output/iter_8/model.pdparams").items()}


def newest_fault():
    return json.loads(command("report", "watched", "--json").stdout)["faults"][0]


def test_a_run_resumed_from_the_rescue_folder_has_its_twins_weights():
    assert python(JOB, 0).returncode == 0
    expected = final_weights()
    shutil.rmtree("output")
    stopped = command("run", JOB, 11)
    (folder,) = re.findall(r"To resume at iteration 6: --resume_model (\S+)", stopped.stderr)
    fault = newest_fault()
    assert (fault["position"], fault["last_checkpoint"]) == (
        {"epoch": 2, "iteration": 6},
        os.path.abspath("output/iter_4"),
    )
    assert command("run", JOB, 0, folder).returncode == 0
    assert final_weights() == expected
    command("run", JOB, 3, folder)
    assert newest_fault()["position"] == {"epoch": 2, "iteration": 7}
