"""State that the program writes by hand between two calls: no op or batch is blamed for it, and it hides neither."""

import numpy as np
import paddle
import pytest
from paddle import nn

from tests.support import batch, fault_of

levels = pytest.mark.parametrize("level", ["layer", "op"])


class Centred(nn.Layer):
    def __init__(self):
        super().__init__()
        paddle.seed(0)
        self.first = nn.Linear(4, 4)
        self.norm = nn.BatchNorm1D(4)
        self.dropout = nn.Dropout(0.5)
        self.register_buffer("centre", paddle.zeros([4]))

    def forward(self, x):
        return self.dropout(self.norm(self.first(x))) - self.centre


def fault_after(write, level, way="__call__", poison=None):
    model = Centred()

    def run():
        earlier = model(batch()).sum().detach()
        write(model)
        (earlier + getattr(model, way)(batch(1, poison)).sum()).backward()

    return fault_of(model, run, level=level)


ONE_NAN = np.array([0, np.nan, 0, 0], "float32")
WRITES = {
    "set_value": lambda tensor: tensor.set_value(ONE_NAN),
    "assign": lambda tensor: paddle.assign(ONE_NAN, tensor),
    "an element": lambda tensor: tensor.__setitem__(1, float("nan")),
}


@levels
@pytest.mark.parametrize("way", ["__call__", "forward"])
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("name", ["centre", "norm._mean"])
def test_a_nan_that_is_written_is_found_in_the_state(name, write, way, level):
    fault = fault_after(lambda model: WRITES[write](model.state_dict()[name]), level, way)
    assert (fault.op, fault.verdict, fault.phase, fault.subject) == (None, "data", "parameter", name)
    assert fault.cause.kind != "batch"


@levels
def test_a_write_to_raw_memory_is_not_said_to_precede_the_step(level):
    fault = fault_after(lambda model: model.centre.get_tensor().set(ONE_NAN, paddle.CPUPlace()), level)
    assert (fault.op, fault.subject) == (None, "centre")
    assert fault.cause.kind == "unknown"


def test_a_write_to_raw_memory_before_the_first_call_is_initial():
    model = Centred()

    def run():
        model.centre.get_tensor().set(ONE_NAN, paddle.CPUPlace())
        model(batch()).sum().backward()

    cause = fault_of(model, run).cause
    assert cause.kind == "initial"
    assert "when nanwatch attached" not in str(cause.why)


@levels
@pytest.mark.parametrize("way", ["__call__", "forward"])
def test_a_finite_load_does_not_hide_a_bad_batch(way, level):
    fault = fault_after(lambda model: model.centre.set_value(np.ones(4, "float32")), level, way, np.nan)
    assert (fault.op, fault.verdict, fault.phase) == (None, "data", "input")


@levels
def test_a_write_at_numpy_indices_leads_to_the_op_behind_it(level):
    def write(model):
        model.centre[np.array([1, 2])] = paddle.log(-paddle.ones([2]))

    assert fault_after(write, level).op == "log"


def test_each_call_is_replayed_with_the_mode_that_each_layer_had():
    def run():
        model(batch())
        model.eval()
        model.norm.train()
        with paddle.no_grad():
            model(batch(poison=np.nan))

    model = Centred()
    assert fault_of(model, run).verdict == "data"
    assert (model.training, model.norm.training, model.dropout.training) == (False, True, False)
