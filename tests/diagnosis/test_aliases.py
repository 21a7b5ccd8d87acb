"""Writes through `out=`, `.data`, `detach()` and views: the op and the line are right, and the step is undone."""

import numpy as np
import paddle
import pytest
from paddle import nn

import nanwatch
from tests.support import Net, adam, assert_blames, batch, fault_of, needs_paddle_3_3, state, train

levels = pytest.mark.parametrize("level", ["layer", "op"])


def log_through_out(x):
    result = paddle.empty_like(x)
    result.stop_gradient = True  # Paddle passes a gradient through `out` only once this has been read or set
    paddle.log(x, out=result)  # culprit
    return result


def log_through_out_in_place(x):
    x = x.detach().clone()
    paddle.log(x, out=x)  # culprit
    return x


def log_through_data(x):
    result = paddle.zeros_like(x)
    result.data = paddle.log(x)  # culprit
    return result


def log_through_apply(x):
    result = x.detach().clone()
    result.apply_(lambda same: paddle.log(same))  # culprit
    return result


def log_through_sparse(x):
    return paddle.log(x).detach().to_sparse_csr().to_dense()  # culprit


DETOURS = [
    pytest.param(log_through_out, marks=needs_paddle_3_3),
    pytest.param(log_through_out_in_place, marks=needs_paddle_3_3),
    pytest.param(log_through_apply, marks=needs_paddle_3_3),
    log_through_data,
    log_through_sparse,
]


@levels
@pytest.mark.parametrize("detour", DETOURS)
def test_blame_follows_a_value_inside_the_model(detour, level):
    assert_blames(fault_of(Net(lambda x: x + detour(x)), level=level), "log")


@levels
@pytest.mark.parametrize("detour", DETOURS)
def test_blame_follows_a_value_outside_the_model(detour, level):
    model = Net()

    def run():
        output = model(batch())
        (output + detour(output)).mean().backward()

    assert_blames(fault_of(model, run, level=level), "log", layer=None)


@needs_paddle_3_3
@levels
def test_a_loss_that_is_only_its_out_tensor_is_checked_in_both_passes(level):
    model = Net()

    def root_of(x):
        result = paddle.empty_like(x)
        paddle.sqrt(x, out=result)  # culprit
        return result.mean()

    forward = fault_of(model, lambda: root_of(model(batch()) - 100).backward(), level=level)
    assert_blames(forward, "sqrt", layer=None)
    model.clear_gradients()
    backward = fault_of(model, lambda: root_of(model(batch()) * 0).backward(), level=level)
    assert_blames(backward, "sqrt", layer=None, phase="backward")


@needs_paddle_3_3
def test_a_healthy_run_through_out_is_unchanged():
    def run(model):
        train(model, adam(model), map(batch, range(3)))
        return state(model)

    model, twin = (Net(lambda x: log_through_out(x.abs() + 1)) for _ in range(2))
    untrained = state(twin)
    expected = run(twin)
    with nanwatch.attach(model):
        assert run(model) == expected
    assert expected[0] != untrained[0]


def through_data(weight):
    weight.data.divide_(paddle.zeros_like(weight))  # culprit


def through_detach(weight):
    weight.detach().divide_(paddle.zeros_like(weight))  # culprit


def through_a_row(weight):
    weight[1].divide_(paddle.zeros_like(weight[1]))  # culprit


def through_the_setter(weight):
    weight.data = weight / paddle.zeros_like(weight)  # culprit


def through_out(weight):
    paddle.divide(weight, paddle.zeros_like(weight), out=weight)  # culprit


@pytest.mark.parametrize(
    "write",
    [
        through_data,
        through_detach,
        through_a_row,
        through_the_setter,
        pytest.param(through_out, marks=needs_paddle_3_3),
    ],
)
def test_a_write_to_a_weights_memory_gets_its_op_and_line(write):
    model = Net()
    optimizer = adam(model)
    written = []

    def run():
        train(model, optimizer, [batch()] * 2)
        with paddle.no_grad():
            write(model.last.weight)
        written.extend(state(model))
        train(model, optimizer, [batch()])

    fault = fault_of(model, run)
    assert (fault.op, "# culprit" in fault.source) == ("divide", True)
    assert state(model) == written


def rebind(layer, new):
    layer.table = new


UPDATES = {
    "an element": lambda layer, new: layer.table.__setitem__(slice(0, 6), new[:6]),
    "data": lambda layer, new: layer.table.data.copy_(new, True),
    "detach": lambda layer, new: layer.table.detach().add_(new),
    "a view": lambda layer, new: layer.table[:6].add_(new[:6]),
    "the setter": lambda layer, new: setattr(layer.table, "data", new),
    "another tensor": rebind,
}


class Memory(nn.Layer):
    """Its table follows the data, as a codebook or MoCo's queue does."""

    def __init__(self, rows, update):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("table", paddle.ones([rows, 4]))
        self.update = update

    def forward(self, x):
        y = self.linear(x)
        with paddle.no_grad():
            self.update(self, 0.9 * self.table + 0.1 * y.mean(0))
        return y


@pytest.mark.parametrize("way", ["__call__", "forward"])
@pytest.mark.parametrize("rows", [8, 2 << 20], ids=["small", "32 MiB"])
@pytest.mark.parametrize("update", UPDATES)
def test_a_skip_undoes_a_buffer_of_any_ordinary_size(update, rows, way, warned):
    model = Memory(rows, UPDATES[update])
    optimizer = adam(model)
    with nanwatch.attach(model, on_fault="skip") as watch:
        train(getattr(model, way), optimizer, [batch()])
        before = state(model)
        train(getattr(model, way), optimizer, [batch(poison=np.nan)])
    (fault,) = watch.faults
    assert (fault.action, fault.verdict, "as they were" in fault.state) == ("skip", "data", True)
    assert state(model) == before
    warned()


def test_a_skip_undoes_a_write_to_a_large_buffers_dense_tensor(warned):
    model = Memory(2 << 20, lambda layer, new: layer.table.get_tensor().set(new.numpy(), paddle.CPUPlace()))
    optimizer = adam(model)
    with nanwatch.attach(model, on_fault="skip"):
        train(model, optimizer, [batch()])
        before = state(model)
        train(model, optimizer, [batch(poison=np.nan)])
    assert (state(model), len(warned())) == (before, 1)


@pytest.mark.parametrize("way", ["__call__", "forward"])
def test_an_undo_leaves_alone_the_tensor_whose_memory_a_buffer_was_given(way):
    class Remembering(nn.Linear):
        def forward(self, x):
            self.last.data = x
            return super().forward(x)

    model = Remembering(4, 4)
    model.register_buffer("last", paddle.ones([6, 4]))
    inputs = batch(poison=np.nan)
    fault = fault_of(model, lambda: getattr(model, way)(inputs).sum().backward())
    assert fault.verdict == "data"
    assert (model.last.numpy() == 1).all()
    assert inputs.numpy().tobytes() == batch(poison=np.nan).numpy().tobytes()


@pytest.mark.parametrize("update", ["data", "a view"])
def test_the_op_behind_a_buffer_that_alone_is_harmed(update):
    def log_then_update(layer, new):
        UPDATES[update](layer, paddle.log(-new.abs()))  # culprit

    assert_blames(fault_of(Memory(8, log_then_update)), "log", layer="")
