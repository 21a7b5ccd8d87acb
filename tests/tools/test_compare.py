"""`compare` and `record` on the CPU, against float64. tests/second_device compares two devices."""

import json
import os
import runpy

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

import nanwatch
from tests.support import ROOT, Apply, Net, batch, command, state, tensor

MODELS = {
    "ResNet-18": lambda: (paddle.vision.models.resnet18(num_classes=5), paddle.randn([2, 3, 48, 48])),
    "transformer": lambda: (
        nn.Transformer(32, 4, 2, 2, 64),
        paddle.randn([2, 7, 32]),
        paddle.randn([2, 5, 32]),
        None,
        nn.Transformer.generate_square_subsequent_mask(None, 5),
    ),
    "LSTM": lambda: (nn.LSTM(8, 16, 2), paddle.randn([3, 20, 8])),
    "MobileNetV3": lambda: (paddle.vision.models.mobilenet_v3_small(num_classes=5), paddle.randn([2, 3, 48, 48])),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_healthy_model_has_no_origin_against_float64(name):
    paddle.seed(0)
    result = nanwatch.compare(*MODELS[name](), against="float64")
    assert result.origins == []
    assert {op.op for op in result.ops if op.skipped} <= {"dropout", "empty", "uniform"}
    assert 0 < np.median([op.made for op in result.ops if op.made]) < 1e-6
    assert {op.phase for op in result.ops} == {"forward", "backward"}
    assert "all is rounding" in str(result)
    assert os.listdir() == []


def test_the_model_is_left_as_it_was():
    model = Net(F.dropout, norm=True)
    x = batch()
    x.stop_gradient = False
    model.first(batch()).sum().backward()
    state_before = state(model)
    gradient_before = model.first.weight.grad.tolist()
    random_state = paddle.get_rng_state()
    next_random_numbers = paddle.rand([3]).tolist()
    paddle.set_rng_state(random_state)

    with nanwatch.attach(model) as watch:
        nanwatch.compare(model, x, loss=paddle.mean, against="float64")

    assert state(model) == state_before
    assert model.first.weight.grad.tolist() == gradient_before
    assert paddle.rand([3]).tolist() == next_random_numbers
    assert model.last.weight.grad is None
    assert x.grad is None
    assert watch.step == 0


def test_a_loss_that_is_an_empty_container_of_layers_is_still_the_loss():
    model = nn.Linear(2, 1)
    x = tensor([[0.1, 0.7], [0.3, -0.2]])
    with_container = nanwatch.compare(model, x, loss=nn.Sequential(), against="float64")
    with_function = nanwatch.compare(model, x, loss=lambda output: output, against="float64")
    assert with_container.layers == with_function.layers


def test_reciprocal_is_named_as_the_amplifier():
    example = runpy.run_path(str(ROOT / "examples" / "compare_reciprocal.py"))
    model, x = example["build"]()
    result = nanwatch.compare(model, x, loss=paddle.sum, against="float64")
    (amplifier,) = result.amplifiers
    assert result.origin is None
    assert (amplifier.op, amplifier.layer) == ("reciprocal", "")
    assert "paddle.reciprocal" in amplifier.source
    (conv,) = [layer for layer in result.layers if layer.layer == "conv"]
    assert conv.gradient_absolute > 1
    assert conv.gradient_relative < 1e-3


def test_huge_gradients_are_traced_to_their_op_when_forward_agrees():
    model = nn.Linear(1, 1, bias_attr=False)
    model.weight.set_value(np.ones((1, 1), "float32"))
    x = tensor(np.random.RandomState(0).choice([2.0**-12, 2.0**-5, 2.0**12, 1], (999, 1)))
    result = nanwatch.compare(model, x, loss=lambda y: (paddle.reciprocal(y) * 1.5).sum(), against="float64")
    assert result.origin is None
    assert [op.op for op in result.amplifiers] == ["reciprocal"]
    assert "makes gradients 1.7e+07 times larger" in str(result)


def test_a_slightly_wrong_kernel_is_the_origin_and_round_its_amplifier(monkeypatch):
    real_sin = paddle._C_ops.sin

    def sin_that_is_wrong_in_float32(x):
        factor = 1.0005 if x.dtype == paddle.float32 else 1
        return real_sin(x) * factor

    monkeypatch.setattr(paddle._C_ops, "sin", sin_that_is_wrong_in_float32)
    model = nn.Sequential(Apply(paddle.sin), Apply(lambda x: paddle.round(x * 10)))
    result = nanwatch.compare(model, tensor(np.linspace(0, 3, 5000)), against="float64")
    assert [(op.op, op.layer, op.cause) for op in result.origins] == [("sin", "0", "kernel")]
    assert [(op.op, op.absolute) for op in result.amplifiers] == [("round", 1.0)]


def test_a_recording_gives_the_same_answer_with_no_model_code():
    model = Net(lambda x: paddle.reciprocal(x[:, ::-1] + 1e-3), norm=True)
    nanwatch.record("step.rec", model, batch())
    run = command("compare", "step.rec", "--against", "float64", "--json")
    assert run.returncode == 0, run.stderr
    from_model = nanwatch.compare(model, batch(), against="float64").to_dict()
    assert json.loads(run.stdout)["ops"] == from_model["ops"]


def test_a_recording_has_a_size_cap():
    with pytest.raises(ValueError, match="use a smaller batch"):
        nanwatch.record("step.rec", Net(), batch(), limit=200)
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("keywords", "message"), [({"against": "abacus"}, "no device 'abacus'"), ({"loss": 3}, "loss must be")]
)
def test_bad_arguments(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nanwatch.compare(Net(), batch(), **keywords)
