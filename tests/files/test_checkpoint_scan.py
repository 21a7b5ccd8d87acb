import argparse
import copy
import cProfile
import json
import os
import pickle
import pstats
import shutil
import socket
import tracemalloc
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import nn

from nanwatch.cli import main
from tests.support import Net, adam, batch, python, train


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
            value = 1
            if epoch == 3 and name == layout[1]:
                value = np.nan
            write("out/" + name.format(f"epoch_{epoch}"), value)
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
    values[[2900, 1500, 7], :5] = np.nan
    values[[2000, 7, 3], -5:] = np.nan
    values[2990:, 500] = np.nan
    Path("a.pdparams").write_bytes(pickle.dumps({"weight": values}, protocol=4))
    (tensor,) = scan(capsys, "a.pdparams")[1]["files"][0]["bad"]
    assert (tensor["nan"], tensor["samples"]) == (40, [3, 7, 1500, 2000, 2900, 2990, 2991, 2992])


@pytest.mark.parametrize(("name", "limit"), [("a.safetensors", 0.3), ("a.pdparams", 1.4)])
def test_memory_against_the_files_size(name, limit, capsys):
    arrays = {str(index): np.full(8 << 20, value, "float32") for index, value in enumerate([1, np.nan, np.nan, np.nan])}
    if name.endswith("params"):
        paddle.save(arrays, name)
    else:
        pytest.importorskip("safetensors.numpy").save_file(arrays, name)
    tracemalloc.start()
    status = scan(capsys, name)[0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (status, peak < limit * Path(name).stat().st_size) == (1, True), peak


# Which is the newest


def stamp(paths, seconds_apart=1):
    for index, path in enumerate(paths):
        time = 1e9 + index * seconds_apart
        os.utime(path, (time, time))


def write_in_order(*names):
    paths = [f"out/{name}.pdparams" for name in names]
    for path in paths:
        write(path)
    stamp(paths)
    return paths


def recommended(capsys):
    return scan(capsys, "out")[1]["newest_clean"]


@pytest.mark.parametrize("seconds_apart", [0, -1])
@pytest.mark.parametrize(
    ("older", "newer"),
    [
        ("epoch_9", "epoch_11"),
        ("9", "11"),
        ("model9", "model11"),
        ("mnist_9", "mnist_11"),
        ("9_net_G", "11_net_G"),
        ("9/model", "11/model"),
        ("iter_900/model", "iter_1000/model"),
        ("checkpoint-900/model_state", "checkpoint-1000/model_state"),
        ("epoch_9/model_epoch_9", "epoch_11/model_epoch_11"),
        ("ckpt_900/model_900", "ckpt_1000/model_1000"),
        ("step_900/export/model", "step_1000/export/model"),
        ("step_900", "step_10k"),
        ("900steps", "1000steps"),
        ("modelEpoch9", "modelEpoch11"),
        ("e9_s500", "e11_s20"),
        ("e9_b500", "e10_b100"),
        ("ep9-i500", "ep9-i1000"),
        ("epoch_9_23-59-10", "epoch_11_00-09-10"),
        ("model_9_23-59-10", "model_11_00-09-10"),
        ("model_12-31_900", "model_12-31_10000"),
        ("model-10-500", "model-11-100"),
        ("epoch-10-20", "epoch-11-05"),
        ("epoch_1_step_900", "epoch_2_step_100"),
        ("epoch_2_step_900", "epoch_2_step_1000"),
        ("step_900_epoch_1", "step_100_epoch_2"),
        ("epoch_9/step_900", "epoch_11/step_100"),
        ("epoch_9_step_900", "epoch_11"),
        ("best_epoch_9", "epoch_11"),
        ("resnet50_v2_lr0.001_epoch_9", "resnet50_v2_lr0.001_epoch_11"),
        ("epoch=9-val_loss=0.52", "epoch=11-val_loss=0.31"),
        ("top1_93_epoch_9", "top1_91_epoch_11"),
        ("model_9_0.93", "model_11_0.91"),
        ("epoch_9_2024-01-05_10-30", "epoch_11_2024-01-05_11-30"),
    ],
)
def test_the_step_counts_before_the_time(older, newer, seconds_apart, capsys):
    paths = write_in_order(older, newer)
    stamp(paths, seconds_apart)
    newest = Path(recommended(capsys))
    assert newest in (Path(paths[1]), Path(paths[1]).parent)
    assert newest != Path("out")


@pytest.mark.parametrize(
    "names",
    [
        ("resnet50", "resnet101"),
        ("model_v2", "model_v10"),
        ("lr0.001", "lr0.01"),
        ("seed_1", "seed_2"),
        ("fold_1/model", "fold_2/model"),
        ("model_acc_91", "model_acc_93"),
        ("model_0.91", "model_0.93"),
        ("model_20240101", "model_20240301"),
        ("model_23-59-10", "model_00-09-10"),
        ("ckpt-23:59", "ckpt-00:09"),
        ("model_12-31", "model_01-01"),
        ("model_12-31_23-59", "model_01-01_00-10"),
        ("model_12-31_2359", "model_01-01_0010"),
        ("model_12-31-2024", "model_01-01-2025"),
        ("model_12-31_900", "model_01-01_950"),
        ("23-59-10/model", "00-09-10/model"),
        ("epoch_9_efficientnet_b0", "epoch_3_efficientnet_b4"),
        ("epoch_90_lr_0.01", "epoch_3_lr_0.001"),
        ("epoch_11", "latest"),
        ("epoch_11", "best"),
        ("epoch_11", "step_900"),
        ("run_1/epoch_3", "run_2/epoch_90"),
        ("1/epoch_3", "2/epoch_90"),
        ("2024-01-01/epoch_3", "2024-02-01/epoch_90"),
        ("small_epoch_3", "large_epoch_90"),
        ("lr0.1_epoch_3", "lr0.01_epoch_90"),
    ],
    ids="+".join,
)
def test_the_time_decides_where_steps_cannot_be_compared(names, capsys):
    paths = write_in_order(*names)
    assert recommended(capsys) == paths[1]
    stamp(paths[::-1])
    assert recommended(capsys) == paths[0]


def test_with_one_time_final_is_after_the_numbers_and_best_before_them(capsys):
    paths = write_in_order("step_9", "step_11", "weights_best", "final")
    stamp(paths, seconds_apart=0)
    assert recommended(capsys) == "out/final.pdparams"
    os.remove("out/final.pdparams")
    assert recommended(capsys) == "out/step_11.pdparams"


def test_two_runs_in_one_folder_do_not_spoil_each_other(capsys):
    write("out/large_epoch_2.pdparams", np.nan)
    write_in_order("large_epoch_1", "large_epoch_3", "small_epoch_2", "small_epoch_1")
    assert recommended(capsys) == "out/small_epoch_2.pdparams"


# Which is whole


@pytest.mark.parametrize(
    "names",
    [
        ["lora_rank8"],
        ["model_part2"],
        ["mp3_encoder"],
        ["rank_8/model"],
        ["opt_125m"],
        ["fold-2-of-5"],
        ["lora_rank1", "lora_rank2", "lora_rank4", "lora_rank8"],
        ["net_dp00", "net_dp05"],
        ["net_tp1", "net_tp2"],
        ["lora_rank16_epoch_1", "lora_rank8_epoch_2"],
    ],
    ids="+".join,
)
def test_a_whole_checkpoint_is_clean_whatever_its_name(names, capsys):
    paths = write_in_order(*names)
    status, result = scan(capsys, "out")
    assert [checkpoint["flaw"] for checkpoint in result["checkpoints"]] == [None] * len(names)
    assert (status, result["newest_clean"]) == (0, paths[-1])


def test_a_model_is_weights_under_the_name_of_optimizer_state(capsys):
    paddle.save(Net().state_dict(), "out/master.pdparams")
    assert recommended(capsys) == "out/master.pdparams"


def test_optimizer_state_is_not_weights_under_any_name(capsys):
    model = Net()
    optimizer = adam(model)
    train(model, optimizer, [batch()])
    paddle.save(optimizer.state_dict(), "out/adam.pdparams")
    assert recommended(capsys) is None


@pytest.mark.parametrize(
    ("names", "missing"),
    [
        (["model_rank0", "model_rank1", "model_rank3"], "the weights of rank 2"),
        (["model_rank1", "model_rank2"], "the weights of rank 0"),
        (["model_part1", "model_part3"], "the weights of part 2"),
        (["model_state.tp01"], "the weights of tp 0"),
        (["m.tp00_pp00", "m.tp00_pp01", "m.tp01_pp00"], "the weights of tp 1, pp 1"),
        (["epoch_1/rank_0/model", "epoch_1/rank_1/model", "epoch_2/rank_1/model"], "the weights of rank 0"),
        (["rank_0/epoch_1/model", "rank_1/epoch_1/model", "rank_0/epoch_2/model"], "the weights of rank 1"),
        (["netD_1", "netG_1", "netG_2"], "a file like netD_1.pdparams"),
    ],
)
def test_the_other_files_show_what_is_missing(names, missing, capsys):
    write_in_order(*names)
    status, result = scan(capsys, "out")
    assert status == 2
    assert [name for checkpoint in result["checkpoints"] for name in checkpoint["missing"]] == [missing]


@pytest.mark.parametrize(("weights", "state"), [("lenet5", "opt5"), ("lenet_epoch_5_acc0.9", "adam_5")])
def test_optimizer_state_is_matched_by_its_number(weights, state, capsys):
    write(f"out/{weights}.pdparams")
    write(f"out/{state}.pdopt", np.nan)
    assert recommended(capsys) is None


TWO_RANKS = """
import paddle
import paddle.distributed as dist

dist.init_parallel_env()
state = {f"w{dist.get_rank()}": paddle.ones([2])}
dist.save_state_dict(state, "step_900", safetensors=True)
"""


@pytest.fixture(scope="module")
def saved_by_two_ranks(tmp_path_factory):
    if paddle.__version__ < "3.3":
        pytest.skip("Paddle 3.3 added safetensors=True")
    folder = tmp_path_factory.mktemp("ranks")
    (folder / "save.py").write_text(TWO_RANKS)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        master = f"127.0.0.1:{probe.getsockname()[1]}"
    options = ["--nproc_per_node", "2", "--master", master, "--host", "127.0.0.1"]
    run = python("-m", "paddle.distributed.launch", *options, "save.py", env={"GLOO_SOCKET_IFNAME": "lo"}, cwd=folder)
    assert run.returncode == 0, run.stderr[-3000:]
    return folder / "step_900"


@pytest.mark.parametrize(
    ("damage", "status", "missing"),
    [
        (lambda: None, 0, []),
        (lambda: write("1_0.safetensors", np.nan), 1, []),
        (lambda: os.remove("1_0.safetensors"), 2, ["1_0.safetensors"]),
        (lambda: [os.remove(f"{rank}_0.safetensors") for rank in (0, 1)], 2, ["0_0.safetensors", "1_0.safetensors"]),
        (lambda: os.remove("0.metadata"), 2, ["a .metadata file"]),
        (lambda: os.truncate("0.metadata", 40), 2, ["a readable 0.metadata"]),
    ],
    ids=["whole", "poisoned", "no rank 1", "no ranks", "no metadata", "cut metadata"],
)
def test_distributed_safetensors_are_one_checkpoint(damage, status, missing, saved_by_two_ranks, capsys, monkeypatch):
    for folder in ("out/step_1000", "out/step_900"):
        shutil.copytree(saved_by_two_ranks, folder)
    with monkeypatch.context() as inside:
        inside.chdir("out/step_1000")
        damage()
    found, result = scan(capsys, "out")
    assert found == status
    assert [checkpoint["missing"] for checkpoint in result["checkpoints"]] == [[], missing]
    assert result["newest_clean"] == {0: "out/step_1000"}.get(status, "out/step_900")


# Which Inf is intended


def masked_model():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1D(2))
    model.register_buffer("causal", paddle.triu(paddle.full([2, 2], -np.inf), 1))
    model.register_buffer("attn_bias", paddle.to_tensor([[0.5, -np.inf]]))
    model.register_buffer("running_min", paddle.full([2], np.inf))
    return model


def in_float16(state):
    return {name: tensor.astype("float16") for name, tensor in state.items()}


def save_safetensors(state, path):
    Path(path).parent.mkdir(exist_ok=True)
    pytest.importorskip("safetensors.numpy").save_file({name: each.numpy() for name, each in state.items()}, path)


def bad_names(capsys):
    files = scan(capsys, "out")[1]["files"]
    return [(Path(file["path"]).stem, tensor["name"]) for file in files for tensor in file["bad"]]


def save_cast_in_place(model):
    model.to(dtype="float16")
    paddle.save(model.state_dict(), "out/m.pdparams")


def save_with_only_the_first_layer_cast(model):
    state = model.state_dict()
    state["0.weight"] = state["0.weight"].astype("float16")
    paddle.save(state, "out/m.pdparams")


@pytest.mark.parametrize("value", [1e5, -1e5])
@pytest.mark.parametrize(
    "save",
    [
        lambda model: paddle.save(in_float16(model.state_dict()), "out/m.pdparams"),
        lambda model: save_safetensors(in_float16(model.state_dict()), "out/m.safetensors"),
        save_cast_in_place,
        save_with_only_the_first_layer_cast,
    ],
    ids=["copy", "safetensors", "in place", "mixed"],
)
def test_an_overflow_in_a_float16_export_is_poison(save, value, capsys):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[0].weight.set_value(np.float32([[1, value], [1, 1]]))
    save(model)
    assert bad_names(capsys) == [("m", "0.weight")]


@pytest.mark.parametrize("value", [np.inf, -np.inf])
@pytest.mark.parametrize("name", ["0.weight", "1._mean", "1._variance"])
def test_buffers_stay_clean_beside_an_overflow(name, value, capsys):
    state = masked_model().state_dict()
    values = state[name].numpy()
    values.flat[0] = value
    state[name].set_value(values)
    paddle.save(state, "out/m.pdparams")
    (file,) = scan(capsys, "out")[1]["files"]
    assert [tensor["name"] for tensor in file["bad"]] == [name]
    assert file["masks"] == ["causal", "attn_bias", "running_min"]


@pytest.mark.parametrize("duplicate", [paddle.clone, copy.deepcopy])
def test_an_ema_inherits_the_models_masks_and_nothing_more(duplicate, capsys):
    state = masked_model().state_dict()
    ema = {name: duplicate(tensor) for name, tensor in state.items()}
    ema["0.bias"].set_value(np.float32([1, -np.inf]))
    paddle.save({"model": state, "ema": ema}, "out/m.pdparams")
    assert bad_names(capsys) == [("m", "ema/0.bias")]


def test_an_export_inherits_the_masks_of_the_model_beside_it(capsys):
    state = masked_model().state_dict()
    save_safetensors(in_float16(state), "out/export.safetensors")
    assert bad_names(capsys) == [("export", "attn_bias")]
    paddle.save(state, "out/model.pdparams")
    assert bad_names(capsys) == []


@pytest.mark.parametrize("path", ["out/m.pdopt", "out/m.pdparams"])
@pytest.mark.parametrize("name", [None, "named"])
def test_optimizer_state_holds_no_mask(name, path, capsys):
    with paddle.utils.unique_name.guard():
        model = nn.Linear(2, 1, weight_attr=name)
        optimizer = paddle.optimizer.Momentum(0.1, parameters=model.parameters())
        model(paddle.to_tensor([[-np.inf, 0]])).sum().backward()
        optimizer.step()
    paddle.save(optimizer.state_dict(), path)
    (file,) = scan(capsys, "out")[1]["files"]
    assert [(tensor["neginf"], tensor["max"]) for tensor in file["bad"]] == [(1, 0)]


def test_a_master_weight_inherits_only_its_parameters_inf(capsys):
    model = nn.Linear(2, 2)
    model.bias.set_value(np.float32([0, -np.inf]))
    paddle.save({"master_weights": {model.bias.name: model.bias.clone()}}, "out/m.pdopt")
    assert len(bad_names(capsys)) == 1
    paddle.save(model.state_dict(), "out/m.pdparams")
    assert bad_names(capsys) == []


@pytest.mark.parametrize(("first", "bad"), [(0, []), (1, [("m", "tensor 0")])])
def test_minus_inf_in_an_exported_program_must_look_like_a_mask(first, bad, capsys):
    model = nn.Linear(2, 2)
    model.bias.set_value(np.float32([first, -np.inf]))
    paddle.jit.save(model, "out/m", [paddle.static.InputSpec([1, 2])])
    assert bad_names(capsys) == bad


@pytest.mark.parametrize(("name", "value"), [("bias", -np.inf), ("scores", np.inf)])
def test_inf_that_appears_during_a_run_is_poison(name, value, capsys):
    model = nn.Linear(2, 2)
    model.register_buffer("scores", paddle.ones([2]))
    finite = copy.deepcopy(model.state_dict())
    getattr(model, name).set_value(np.float32([1, value]))
    for epoch in (10, 11):
        paddle.save(model.state_dict(), f"out/epoch_{epoch}.pdparams")
    assert bad_names(capsys) == []
    paddle.save(finite, "out/epoch_9.pdparams")
    assert bad_names(capsys) == [("epoch_10", name), ("epoch_11", name)]


@pytest.mark.parametrize(
    ("name", "dtype", "first", "second", "is_clean"),
    [
        ("transitions", "float32", [1, -np.inf], [2, -np.inf], True),
        ("limits", "float32", [1, np.inf], [2, np.inf], True),
        ("transitions", "float32", [1, -np.inf], [1, -np.inf], False),
        ("transitions", "float32", [1, -np.inf], [-np.inf, 2], False),
        ("transitions", "float16", [1, -np.inf], [2, -np.inf], False),
        ("fc.weight", "float32", [1, np.inf], [2, np.inf], False),
        ("bn._variance", "float32", [1, np.inf], [2, np.inf], False),
        ("ema.transitions", "float32", [1, -np.inf], [2, -np.inf], False),
    ],
)
def test_the_same_inf_throughout_a_run(name, dtype, first, second, is_clean, capsys):
    for step, values in enumerate([first, second]):
        save_safetensors({name: paddle.to_tensor(values).astype(dtype)}, f"out/step_{step}.safetensors")
    assert (bad_names(capsys) == []) is is_clean


# Cost


@pytest.mark.parametrize(
    "layout",
    [
        ["epoch_{}.pdparams", "epoch_{}.pdopt"],
        ["net_{}.pdparams", "adam_{}.pdopt"],
        ["seed{}.pdparams"],
        ["step_{}/model.pdparams", "step_{}/model.pdopt"],
        ["run{}/step_1/model.pdparams"],
        ["step_{}/rank_0/model.pdparams", "step_{}/rank_1/model.pdparams"],
        ["step_{}_rank0.pdparams", "step_{}_rank1.pdparams"],
        ["step_{}-00001-of-00001.pdparams", "step_{}.pdparams.index.json"],
    ],
    ids=lambda layout: layout[-1],
)
def test_the_work_grows_linearly_with_the_checkpoints(layout, capsys):
    calls = []
    for count in (2, 20, 200):  # the first only fills caches
        for step in range(count):
            paths = [Path(f"out{count}", name.format(step)) for name in layout]
            for path in paths:
                path.parent.mkdir(parents=True, exist_ok=True)
                if path.suffix == ".json":
                    path.write_text(json.dumps({"weight_map": {"w": paths[0].name}}))
                else:
                    path.write_bytes(pickle.dumps({"mask": np.float32([0, -np.inf])}))
        with cProfile.Profile() as profile:
            result = scan(capsys, f"out{count}")[1]
        assert len(result["checkpoints"]) == count
        calls.append(pstats.Stats(profile).total_calls)
    assert calls[2] < 14 * calls[1]


@pytest.mark.parametrize(
    ("names", "newest"),
    [
        (["rescue.pdparams"], "run/rescue.pdparams"),
        (["rescue.pdparams", "rescue-2.pdparams", "rescue.2.optimizer_weights.pdparams"], "run"),
        (["rescue-incomplete.pdparams"], None),
    ],
)
def test_a_rescue_is_one_checkpoint_and_is_recommended_only_if_whole(names, newest, capsys):
    for name in names:
        paddle.save(Net().state_dict(), f"run/{name}")
    result = scan(capsys, "run")[1]
    assert (len(result["checkpoints"]), result["newest_clean"]) == (1, newest)


def test_a_save_that_ended_before_its_optimizer_state_is_not_whole(capsys):
    for epoch in (1, 2):
        write(f"out/epoch_{epoch}/model.pdparams")
    write("out/epoch_1/model.pdopt")
    assert "epoch_1" in scan(capsys, "out")[1]["newest_clean"]


@pytest.mark.parametrize(
    ("earlier", "later", "is_whole"),
    [
        ("epoch_9", "latest", False),
        ("best", "last", False),
        ("latest/best", "latest/latest", False),
        ("mnist_9", "mnist_latest", False),
        ("epoch_9/model", "latest/model", False),
        ("model_10-30-00", "model_11-30-00", False),
        ("model_20240101", "model_20240301", False),
        ("epoch_9", "best", True),
        ("epoch_9", "final", True),
        ("small_epoch_9", "large_latest", True),
    ],
)
def test_a_checkpoint_without_a_step_can_lack_its_optimizer_state(earlier, later, is_whole, capsys):
    write(f"out/{earlier}.pdopt")
    paths = write_in_order(earlier, later)
    status, result = scan(capsys, "out")
    if is_whole:
        assert (status, result["newest_clean"]) == (0, paths[1])
    else:
        assert (status, result["newest_clean"]) == (2, paths[0])
    write(f"out/{later}.pdopt")
    assert recommended(capsys) == paths[1]


def test_a_file_is_called_clean_only_if_its_checkpoint_is(capsys):
    for epoch, size in enumerate([1, 1, 1e9]):
        paddle.save({"fc.weight": paddle.full([2, 2], size)}, f"grown/{epoch}.pdparams")
    write("lacking/1.pdparams")
    write("lacking/1.pdopt")
    paddle.save(masked_model().state_dict(), "lacking/2.pdparams")
    write("poisoned/1.pdparams")
    write("poisoned/1.pdopt", np.nan)
    write("state/1.pdopt")
    main(["scan", "grown", "lacking", "poisoned", "state"])
    lines = capsys.readouterr().out.splitlines()

    def paths_after(label):
        return [line[len(label) :].split()[0].rstrip(":,") for line in lines if line.startswith(label)]

    assert paths_after("clean") == ["grown/0.pdparams", "grown/1.pdparams", "lacking/1.pdopt", "lacking/1.pdparams"]
    assert paths_after("finite") == ["grown/2.pdparams", "poisoned/1.pdparams", "state/1.pdopt"]
    assert paths_after("no NaN") == ["lacking/2.pdparams"]
    assert paths_after("Not clean:") == [
        "grown/2.pdparams",
        "lacking/2.pdparams",
        "poisoned/1.pdparams",
        "state/1.pdopt",
    ]


def test_a_step_in_chinese_counts_before_the_time(capsys):
    write("out/第11轮.pdparams")
    write("out/第9轮.pdparams")
    os.utime("out/第11轮.pdparams", (0, 0))
    assert scan(capsys, "out")[1]["newest_clean"].endswith("第11轮.pdparams")


@pytest.mark.parametrize(("other", "status"), [(0, 0), (3, 1)])
def test_a_mask_of_plus_infinity_in_an_export(other, status, capsys):
    paddle.save({"attn_mask": np.array([other, np.inf], "float16")}, "export.pdparams")
    assert scan(capsys, "export.pdparams")[0] == status
