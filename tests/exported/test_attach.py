"""A fault inside a `paddle.jit.load` model gets its op, or a true reason why the op is unknown."""

import os
import re
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import nn

import nanwatch
from nanwatch.core.child import ChildFailed, call_in_child
from nanwatch.framework.exported import rehearsal
from nanwatch.framework.exported.loaded import program_in
from tests.exported.models import After, Normalized, export, masked, needs_paddle_3, rows
from tests.support import Apply, fault_of, state, tensor

IS_PADDLE_2 = paddle.__version__ < "3"

needs_gradients = pytest.mark.skipif(IS_PADDLE_2, reason="a loaded model gets no gradients in Paddle 2.6.2")


def with_a_file(y):
    """Has an op that nanwatch does not run."""
    return y - paddle.vision.ops.read_file("data").astype("float32").sum()


def load(model):
    Path("data").write_text("1")
    return paddle.jit.load(export(model))


def predict(model, values, **options):
    model.eval()
    return fault_of(model, lambda: model(tensor(values)), **options)


def fine_tune(model, values, **options):
    model.train()
    return fault_of(model, lambda: model(tensor(values)).sum().backward(), **options)


@pytest.mark.parametrize("level", ["step", "layer", "op"])
@pytest.mark.parametrize("run", [predict, fine_tune])
def test_the_op_with_its_layer_and_parameter(run, level):
    source = Normalized()
    fault = run(nn.Sequential(load(source), nn.Linear(2, 2)), rows(empty=1), level=level)
    assert fault.phase == "forward"
    if IS_PADDLE_2:
        assert (fault.op, fault.verdict, "Paddle 3" in fault.reason) == (None, "unknown", True)
        return
    assert (fault.op, fault.verdict, fault.file) == ("divide", "math", None)
    assert re.fullmatch(r"0\.Sequential(_\d+)?\.Normalize(_\d+)?", fault.layer)
    assert [sample.position for sample in fault.samples] == [1]
    assert any(source.first.weight.name in note for note in fault.notes)
    assert any(trial.finite for trial in fault.trials)


@needs_gradients
def test_a_fault_in_backward():
    model = load(After(lambda y: paddle.sqrt(y * y)))
    before = state(model)
    fault = fine_tune(model, rows(empty=0))
    assert (fault.phase, fault.op, state(model)) == ("backward", "sqrt", before)


@needs_gradients
def test_a_fault_in_the_backward_of_a_model_that_is_not_interpreted():
    fault = fine_tune(load(After(lambda y: with_a_file(paddle.sqrt(y * y)))), rows(empty=0))
    assert (fault.phase, fault.op, "read_file" in fault.reason) == ("backward", None, True)


def test_a_fault_after_the_loaded_model_is_found_on_any_paddle():
    model = nn.Sequential(load(After(paddle.abs)), Apply(lambda y: paddle.log(y - 99)))
    fault = fine_tune(model, rows())
    assert (fault.op, fault.layer, fault.file) == ("log", "1", __file__)


@needs_gradients
@pytest.mark.parametrize("function", [paddle.tanh, with_a_file])
def test_a_replay_adds_nothing_to_the_gradients(function, warned):
    """The step goes on with the fault, in which only the gradient of the second layer is non-finite."""

    class Two(nn.Layer):
        def __init__(self):
            super().__init__()
            self.loaded = load(After(function))
            self.zero = self.create_parameter([1], default_initializer=nn.initializer.Constant(0))

        def forward(self, x):
            return self.loaded(x).sum() + self.zero.sqrt()

    model = Two()
    model.loaded.train()
    (weight,) = model.loaded.parameters()
    model(tensor(rows())).backward()
    expected = weight.grad.numpy().copy()
    model.clear_gradients()
    with nanwatch.attach(model, on_fault="warn") as watch:
        model(tensor(rows())).backward()
    assert (watch.faults[0].op, len(warned())) == ("sqrt", 1)
    np.testing.assert_array_equal(weight.grad.numpy(), expected)


@needs_paddle_3
def test_nan_in_the_input_is_named_as_the_file_names_it():
    values = rows()
    values[2, 0] = np.nan
    fault = predict(load(Normalized()), values)
    assert (fault.phase, fault.subject, fault.verdict) == ("input", "x", "data")


@needs_paddle_3
def test_a_weight_gets_its_name_in_the_file():
    source = nn.BatchNorm1D(4)
    source._variance.set_value(-np.ones(4, "float32"))
    fault = predict(load(source), rows())
    assert f"In the exported model, {fault.cause.subject} is named {source._variance.name}." in fault.notes


def test_a_mask_is_silent_and_the_users_code_runs_once():
    calls = []
    model = nn.Sequential(load(After(masked)), Apply(lambda y: calls.append(1) or y))
    model.eval()
    with nanwatch.attach(model) as watch:
        assert np.isneginf(model(tensor(rows())).numpy()).any()
    with nanwatch.attach(model[0]) as alone:
        model[0](tensor(rows()))
    assert (watch.faults, alone.faults, calls) == ([], [], [1])


@needs_paddle_3
def test_the_log_of_zero_is_no_mask():
    assert predict(load(After(lambda y: paddle.log(y * y))), rows(empty=1)).op == "log"


@needs_paddle_3
def test_an_op_that_is_not_run_gives_an_unknown():
    model = load(After(lambda y: paddle.log(with_a_file(y))))
    fault = predict(model, rows())
    assert (fault.op, fault.verdict, "read_file" in fault.reason) == (None, "unknown", True)


@needs_paddle_3
def test_a_replay_that_differs_from_the_executor_is_not_believed():
    model = load(After(lambda y: paddle.log(nn.functional.leaky_relu(y))))
    for instruction in program_in(model._program_holder_dict["forward"]).instructions:
        if instruction.name == "leaky_relu":
            instruction.attributes["negative_slope"] = -1.0
    fault = predict(model, rows())
    assert (fault.op, "result was different" in fault.reason) == (None, True)


@needs_paddle_3
def test_an_unusual_op_is_tried_in_a_child_process_first():
    fault = predict(load(After(paddle.atanh)), rows() * 100)
    assert (fault.op, rehearsal._failures) == ("atanh", {"atanh": None})


def test_a_child_process_that_aborts_is_only_an_error():
    with pytest.raises(ChildFailed, match="crashed"):
        call_in_child(os.abort, patience=240)
