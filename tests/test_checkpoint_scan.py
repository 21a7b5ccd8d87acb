import json
import os
import pickle
from pathlib import Path

import numpy as np
import paddle
import pytest

from nanwatch.cli import main
from tests.support import Net, adam, batch, train


def scan(capsys, *paths):
    status = main(["scan", *paths, "--json"])
    return status, json.loads(capsys.readouterr().out)


def test_names_the_bad_tensors_and_the_newest_clean_checkpoint(capsys):
    model = Net()
    model.register_buffer("mask", paddle.full([2], float("-inf")))
    optimizer = adam(model)
    for epoch, poison in [(9, None), (10, None), (11, 1e30), (12, np.nan)]:
        model.first(batch(poison=poison)).sum().backward()
        optimizer.step()
        paddle.save(model.state_dict(), f"out/epoch_{epoch}.pdparams")
        paddle.save(optimizer.state_dict(), f"out/epoch_{epoch}.pdopt")
    status, result = scan(capsys, "out")
    bad = {
        Path(file["path"]).name: [tensor["name"] for tensor in file["bad"]] for file in result["files"] if file["bad"]
    }
    assert (status, result["newest_clean"]) == (1, "out/epoch_10.pdparams")
    assert (sorted(bad), bad["epoch_12.pdparams"]) == (
        ["epoch_11.pdopt", "epoch_12.pdopt", "epoch_12.pdparams"],
        ["first.weight"],
    )
    assert scan(capsys, "out/epoch_9.pdparams")[0] == 0


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "complex64"])
def test_every_type_and_nesting(dtype, protocol, capsys):
    paddle.save(
        {"model": {"good": batch().astype(dtype), "list": [batch(poison=np.nan).astype(dtype)]}, "epoch": 3},
        "a.pdparams",
        protocol,
    )
    (file,) = scan(capsys, "a.pdparams")[1]["files"]
    (tensor,) = file["bad"]
    assert (file["tensors"], tensor["name"], tensor["dtype"], tensor["first_bad"]) == (2, "model/list/0", dtype, [2, 1])


def test_safetensors(capsys):
    header = json.dumps({"__metadata__": {}, "w": {"dtype": "BF16", "shape": [2], "data_offsets": [0, 4]}}).encode()
    Path("a.safetensors").write_bytes(
        len(header).to_bytes(8, "little") + header + np.array([0x3F80, 0x7F80], "<u2").tobytes()
    )
    assert scan(capsys, ".")[1]["files"][0]["bad"][0]["posinf"] == 1


class Calls:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize(
    "call", [(os.mkdir, ("ran",)), (eval, ("__import__('os').mkdir('ran')",)), (np.save, ("ran", 1))]
)
def test_it_runs_no_code(call, capsys):
    Path("a.pdparams").write_bytes(pickle.dumps({"w": Calls(*call)}))
    assert (main(["scan", "a.pdparams"]), os.listdir()) == (2, ["a.pdparams"])
    assert capsys.readouterr().err.startswith("nanwatch scan: a.pdparams: it ")


def test_a_truncated_checkpoint_is_not_the_newest_clean_one(capsys):
    model = Net()
    train(model, adam(model), [batch()])
    paddle.save(model.state_dict(), "1.pdparams")
    Path("2.pdparams").write_bytes(Path("1.pdparams").read_bytes()[:200])
    status, result = scan(capsys, ".")
    assert (status, result["newest_clean"], "truncated" in result["files"][1]["error"]) == (2, "1.pdparams", True)
