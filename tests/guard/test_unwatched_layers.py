"""A step that runs through layers with running statistics beside the watched model."""

import contextlib
import gc
import weakref

import paddle
import pytest
from paddle import nn
from paddle.nn.utils import spectral_norm

import nanwatch
from tests.support import Apply, Net, adam, assert_blames, batch, fault_of, is_finite, state

NAN = float("nan")
UNTOUCHED = "Weights, running statistics and optimizer state are as they were before this step."


class Centre(nn.Layer):
    """Keeps a running mean in a buffer, and hands its input back."""

    def __init__(self, how="rebinds", size=1):
        super().__init__()
        self.how = how
        self.register_buffer("centre", paddle.zeros([size]))

    def forward(self, x):
        mean = x.detach().mean()
        if self.how == "rebinds":
            self.centre = 0.9 * self.centre + 0.1 * mean
        else:
            self.centre.add_(mean.expand(self.centre.shape))
        return x


class System(Centre):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return super().forward(self.model(x))


def norm_head():
    return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1D(2))


def after(head):
    return lambda model: (head, lambda x: head(model(x)))


def in_a_new_sequential(model):
    head = norm_head()
    return head, lambda x: nn.Sequential(model, head)(x)


def as_a_teacher(model):
    teacher = Net(norm=True)

    def run(x):
        with paddle.no_grad():
            target = teacher(x)
        return model(x) - 2 * target

    return teacher, run


def for_two_views(model):
    head = norm_head()
    return head, lambda x: head(model(batch(9))) + head(model(x))


def before_the_model(model):
    norm = nn.BatchNorm1D(4)
    return norm, lambda x: model(norm(x))


def from_a_closure(model):
    norm = nn.BatchNorm1D(4)
    model.middle = Apply(lambda x: norm(x))
    return norm, model


def around_the_model(model):
    system = System(model)
    return system, system


SHAPES = {
    "head": lambda model: after(norm_head())(model),
    "compiled head": lambda model: after(paddle.jit.to_static(norm_head(), full_graph=True))(model),
    "spectral norm": lambda model: after(nn.Sequential(spectral_norm(nn.Linear(2, 2)), nn.BatchNorm1D(2)))(model),
    "rebound buffer": lambda model: after(Centre())(model),
    "written buffer": lambda model: after(Centre("writes"))(model),
    "new Sequential": in_a_new_sequential,
    "teacher": as_a_teacher,
    "two views": for_two_views,
    "before the model": before_the_model,
    "closure": from_a_closure,
    "around the model": around_the_model,
}


def trained(shape, batches, watch):
    model = Net(norm=True)
    other, run = SHAPES[shape](model)
    optimizer = adam(model)
    with watch(model):
        for inputs in batches:
            (run(inputs) - 1).square().mean().backward()
            optimizer.step()
            optimizer.clear_grad()
    return state(model, optimizer), state(other)


@pytest.mark.parametrize("stop_at", ["backward", "update"])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_skip_takes_the_nan_out_of_them(shape, stop_at, warned, capsys):
    def skipping(model):
        return nanwatch.attach(model, on_fault="skip", stop_at=stop_at)

    found = trained(shape, [batch(0), batch(1), batch(poison=NAN), batch(2)], skipping)
    assert found == trained(shape, [batch(0), batch(1), batch(2)], contextlib.nullcontext)
    assert (len(warned()), "does not apply to" in capsys.readouterr().err) == (1, False)


@pytest.mark.parametrize("level", ["step", "layer", "op"])
def test_a_stop_takes_the_nan_out_of_them(level):
    model, head = Net(lambda x: paddle.log(-1 - x * x)), norm_head()  # culprit
    before = state(head)
    fault = fault_of(model, lambda: head(model(batch())).sum().backward(), level=level)
    assert_blames(fault, "log")
    assert (fault.state, state(head)) == (UNTOUCHED, before)


def test_finite_changes_stay_and_are_named():
    model, head, twin = Net(), nn.BatchNorm1D(2), nn.BatchNorm1D(2)
    twin(model(batch()))
    fault = fault_of(model, lambda: paddle.log(head(model(batch()))).sum().backward())
    assert fault.state.startswith(f"{UNTOUCHED} This does not apply to BatchNorm1D at ")
    assert "test_unwatched_layers.py:" in fault.state
    assert state(head) == state(twin)


def test_one_that_has_no_part_in_the_step_is_left_alone():
    model, other = Net(), norm_head()
    fault = fault_of(model, lambda: [other(batch(poison=NAN)[:, :2]), model(batch(poison=NAN)).sum().backward()])
    assert (fault.state, is_finite(other)) == (UNTOUCHED, False)


def test_one_in_evaluation_mode_is_not_named():
    model, head = Net(), norm_head()
    head.eval()
    assert fault_of(model, lambda: head(model(batch(poison=NAN))).sum().backward()).state == UNTOUCHED


def test_a_load_after_a_dry_run_stands():
    model, head, source = Net(), norm_head(), norm_head()
    source(batch(5)[:, :2])

    def run():
        head(model(batch()))
        head.set_state_dict(source.state_dict())
        head(model(batch(poison=NAN))).sum().backward()

    fault_of(model, run)
    assert state(head) == state(source)


def test_a_skipped_update_names_what_its_clean_steps_left(warned):
    model, head = Net(), norm_head()
    optimizer = adam(model)
    with nanwatch.attach(model, on_fault="skip") as watch:
        head(model(batch())).square().sum().backward()
        with paddle.no_grad():
            model.last.weight.grad.scale_(NAN)
        optimizer.step()
    assert ("This does not apply to Sequential at" in watch.faults[0].state, len(warned())) == (True, 1)


def test_nan_in_a_buffer_that_is_too_large_to_copy_turns_a_skip_into_a_stop():
    model, queue = Net(), Centre("writes", size=2 << 20)
    fault = fault_of(model, lambda: queue(model(batch(poison=NAN))).sum().backward(), on_fault="skip")
    assert "Still non-finite: Centre at" in fault.state


def test_the_copies_keep_no_layer_alive():
    model = Net()
    with nanwatch.attach(model):
        head = nn.BatchNorm1D(2)
        head(model(batch())).sum().backward()
        reference = weakref.ref(head)
        del head
        gc.collect()
        assert reference() is None
