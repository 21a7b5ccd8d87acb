import argparse
import json
import os
import pickle
import tracemalloc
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


def weights(value=1.0, dtype="float32"):
    return {"w": paddle.to_tensor([1.0, value]).astype(dtype)}


def write(path, value=1.0):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if path.endswith(".safetensors"):
        pytest.importorskip("safetensors.numpy").save_file({"w": np.float32([1, value])}, path)
    else:
        paddle.save(weights(value), path)


LAYOUTS = [
    ["{}/model-00001-of-00002.safetensors", "{}/model-00002-of-00002.safetensors"],
    ["{}/model_state.tp00.pdparams", "{}/model_state.tp01.pdparams"],
    ["{}/rank_0/model.pdparams", "{}/rank_1/model.pdparams"],
    ["{}/model_state/0_0.distcp", "{}/optimizer_state/0_0.distcp"],
    ["{}/net.pdparams", "{}/adam.pdopt"],
    ["{}/generator.pdparams", "{}/discriminator.pdparams"],
    ["netG_{}.pdparams", "netD_{}.PDPARAMS"],
    ["model_{}.pdparams", "optimizer_{}.pdopt"],
    ["{}.pdparams", "{}.pdema"],
]


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout[1])
def test_a_checkpoint_is_all_of_its_files(layout, capsys):
    for epoch in (1, 2, 3):
        for name in layout:
            write("out/" + name.format(f"epoch_{epoch}"), np.nan if (epoch, name) == (3, layout[1]) else 1)
    status, result = scan(capsys, "out")
    assert (status, len(result["checkpoints"]), "epoch_2" in result["newest_clean"]) == (1, 3, True)
    status, result = scan(capsys, "out/" + layout[0].format("epoch_3"))
    assert (status, len(result["files"]), result["newest_clean"]) == (0, 1, None)


@pytest.mark.parametrize("layout", LAYOUTS[:3], ids=lambda layout: layout[1])
def test_a_missing_part_is_not_clean(layout, capsys):
    for name in [layout[0].format("epoch_1"), layout[1].format("epoch_1"), layout[0].format("epoch_2")]:
        write(f"out/{name}")
    status, result = scan(capsys, "out")
    assert (status, result["newest_clean"], len(result["checkpoints"][1]["missing"])) == (2, "out/epoch_1", 1)


def test_a_file_with_no_tensors_neither_spoils_a_checkpoint_nor_is_one(capsys):
    write("checkpoint-5/model_state.pdparams")
    paddle.save({"last_epoch": 5}, "checkpoint-5/scheduler.pdparams")
    assert scan(capsys, ".")[1]["newest_clean"] == "checkpoint-5"
    assert scan(capsys, "checkpoint-5/scheduler.pdparams")[0] == 2


def test_an_index_names_a_part_that_is_missing(capsys):
    write("checkpoint-5/model.safetensors")
    Path("checkpoint-5/optimizer.safetensors.index.json").write_text('{"weight_map": {"m": "optimizer.safetensors"}}')
    assert scan(capsys, ".")[1]["checkpoints"][0]["missing"] == ["optimizer.safetensors"]


@pytest.mark.skipif(paddle.__version__ < "3", reason="the writers are Paddle 3's")
@pytest.mark.parametrize("value", [1.0, np.nan])
def test_paddles_other_writers(value, capsys):
    bits = paddle.to_tensor(np.uint8([0x38, 0x7E if value == 1 else 0x7F]))  # a cast would turn NaN into 448
    paddle.save({"w": bits.view("float8_e4m3fn")}, "float8_e4m3fn/state.bin", safetensors=True)
    for dtype in ("bfloat16", "float8_e5m2"):
        paddle.save(weights(value, dtype), f"{dtype}/state.bin", safetensors=True)
    paddle.distributed.save_state_dict(weights(value), "distributed")
    files = scan(capsys, ".")[1]["files"]
    assert [(file["tensors"], len(file["bad"])) for file in files] == [(1, value != 1)] * 4
    Path("distributed/0_0.distcp").rename("distributed/1_0.distcp")
    Path("distributed").rename("step_1")
    assert scan(capsys, "step_1")[1]["checkpoints"][0]["missing"] == ["0_0.distcp"]


def test_bfloat16_as_the_toolkits_write_it(capsys):
    pytest.importorskip("safetensors.numpy").save_file({"w": weights(np.nan, "bfloat16")["w"].numpy()}, "a.safetensors")
    (tensor,) = scan(capsys, ".")[1]["files"][0]["bad"]
    assert (tensor["dtype"], tensor["nan"], tensor["max"]) == ("bfloat16", 1, 1.0)


def test_an_exported_model(capsys):
    model = Net(norm=True)
    model.last.bias.set_value(np.float32([0, np.inf]))
    paddle.jit.save(model, "out/model", [paddle.static.InputSpec([2, 4])])
    (file,) = scan(capsys, "out")[1]["files"]
    assert (file["tensors"], [(each["shape"], each["first_bad"]) for each in file["bad"]]) == (8, [([2], [1])])


@pytest.mark.parametrize("value", [1.0, np.nan])
def test_state_beside_and_inside_other_objects(value, capsys):
    model = Net()
    model.register_buffer("lowest", paddle.full([2], np.inf))
    others = {"args": argparse.Namespace(path=Path("x")), "random": paddle.get_rng_state(), "seen": {Path("y"): 1}}
    paddle.save({"model": model.state_dict(), "ema": argparse.Namespace(**weights(value)), **others}, "a.pdparams")
    (file,) = scan(capsys, ".")[1]["files"]
    assert (file["tensors"], file["masks"], len(file["bad"])) == (6, ["model/lowest"], value != 1)


def test_linked_folders_are_read_once(capsys):
    write("disk/epoch_2/model.pdparams")
    write("out/epoch_1/model.pdparams")
    for link, target in {"epoch_2": "../disk/epoch_2", "a_link": "epoch_1", "loop": "."}.items():
        os.symlink(target, f"out/{link}")
    paths = [file["path"] for file in scan(capsys, "out")[1]["files"]]
    assert paths == ["out/epoch_1/model.pdparams", "out/epoch_2/model.pdparams"]


@pytest.mark.parametrize("order", ["C", "F"])
def test_the_first_bad_rows_of_a_tensor_that_is_read_in_pieces(order, capsys):
    values = np.ones((3000, 1000), "float32", order)
    values[[2900, 1500, 7], :5] = values[[2000, 7, 3], -5:] = values[2990:, 500] = np.nan
    Path("a.pdparams").write_bytes(pickle.dumps({"weight": values}, protocol=4))
    (tensor,) = scan(capsys, "a.pdparams")[1]["files"][0]["bad"]
    assert (tensor["nan"], tensor["samples"]) == (40, [3, 7, 1500, 2000, 2900, 2990, 2991, 2992])


@pytest.mark.parametrize(("name", "limit"), [("a.safetensors", 0.3), ("a.pdparams", 1.4)])
def test_memory_against_the_files_size(name, limit, capsys):
    arrays = {str(index): np.full(8 << 20, np.nan if index else 1, "float32") for index in range(4)}
    (paddle.save if name.endswith("params") else pytest.importorskip("safetensors.numpy").save_file)(arrays, name)
    tracemalloc.start()
    status, peak = scan(capsys, name)[0], tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (status, peak < limit * Path(name).stat().st_size) == (1, True), peak
