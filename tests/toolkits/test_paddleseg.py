import importlib.util
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import paddle
import pytest

from tests.support import command, fault_of, python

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


def test_a_blank_image_is_named_with_its_labels():
    import cv2
    from paddleseg.datasets import Dataset

    def standardize(data):
        data["img"] = (data["img"] - data["img"].mean()) / data["img"].std()
        return data

    for number in range(4):
        cv2.imwrite(f"{number}.png", np.eye(8, dtype="uint8") * (number != 2))
    cv2.imwrite("label.png", np.eye(8, dtype="uint8"))
    Path("list.txt").write_text("".join(f"{number}.png label.png\n" for number in range(4)))
    tiles = Dataset(mode="train", dataset_root=".", transforms=[standardize], num_classes=2, train_path="list.txt")
    model = paddle.nn.Conv2D(3, 2, 1)

    def epoch():
        for data in paddle.io.DataLoader(tiles, batch_size=2, shuffle=True):
            model(data["img"]).mean().backward()

    (sample,) = fault_of(model, epoch).samples
    assert (sample.index, sample.name, sample.doubt) == (2, "./2.png, ./label.png", None)
