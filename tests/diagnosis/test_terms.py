"""The loss term, the stack and the calling line."""

import gc
import inspect
import runpy
import weakref
from pathlib import Path

import paddle
import pytest
from paddle import nn

import nanwatch
from nanwatch.report import whereabouts
from nanwatch.storage.bundle import read_report
from tests.support import Net, batch, fault_of


def bad_log(output):
    return paddle.log(output.abs() * 0).mean()


def bad_slope(output):
    return paddle.sqrt(output.abs() * 0).mean()


def by_key(output, bad):
    losses = {}
    for name, function in [("cls", paddle.mean), ("bbox", bad), ("mask", paddle.sum)]:
        losses[f"loss_{name}"] = function(output)
    return {**losses, "loss": paddle.add_n(list(losses.values()))}


def by_variable(output, bad):
    loss_cls = output.mean()
    loss_bbox = bad(output)
    loss = loss_cls + 0.5 * loss_bbox
    loss = loss + output.sum()
    return {"loss": loss / 4}


def by_constant_key(output, bad):
    losses = {"loss_cls": output.mean()}
    losses["loss_bbox"] = bad(output)
    return {"loss": paddle.stack(list(losses.values())).sum()}


class WithLoss(nn.Linear):
    def forward(self, x, loss, bad):
        return loss(super().forward(x), bad)


@pytest.mark.parametrize("level", ["layer", "op"])
@pytest.mark.parametrize("is_in_model", [False, True])
@pytest.mark.parametrize("bad", [bad_log, bad_slope])
@pytest.mark.parametrize("loss", [by_key, by_variable, by_constant_key])
def test_the_term_and_its_line_are_named(loss, bad, is_in_model, level):
    model = WithLoss(4, 2)

    def step():
        if is_in_model:
            losses = model(batch(), loss, bad)
        else:
            losses = loss(model(batch(), lambda output, _: output, None), bad)
        losses["loss"].backward()

    fault = fault_of(model, step, level=level)
    assert (fault.term, fault.phase) == ("loss_bbox", {bad_log: "forward", bad_slope: "backward"}[bad])
    functions = [frame.function for frame in fault.stack if frame.file == __file__]
    assert functions[1:] == ["step", *["forward"] * is_in_model, loss.__name__, bad.__name__]
    assert (fault.stack[-1].line, fault.caller) == (fault.line, fault.stack[-2])
    assert "Loss term: loss_bbox" in whereabouts.lines(fault)
    assert read_report(Path(fault.path)).stack == fault.stack


def test_a_gradient_that_two_terms_share_has_no_term():
    model = Net(lambda x: paddle.sqrt(x.abs() * 0))

    def step():
        output = model(batch())
        losses = {"first": output.mean(), "second": output.sum()}
        sum(losses.values()).backward()

    fault = fault_of(model, step)
    assert (fault.op, fault.term) == ("sqrt", None)


def test_a_sum_so_far_is_no_term_and_the_loop_is_no_helper():
    model = Net()

    def step():
        output = model(batch())
        total = output.mean() + paddle.log(output.abs() * 0).mean()
        total = total + output.sum()
        total.backward()

    assert whereabouts.lines(fault_of(model, step)) == []


def test_the_caller_is_where_the_calls_of_a_helper_part():
    def inner(values):
        return paddle.log(values).mean()

    def outer(values):
        return inner(values)

    def step():
        output = model(batch()).abs()
        first = outer(output + 1)
        second = outer(output * 0)
        (first + second).backward()

    model = Net()
    fault = fault_of(model, step)
    assert (fault.term, fault.caller.source) == ("second", "second = outer(output * 0)")


def test_an_op_in_an_installed_package_gets_the_users_line_and_other_advice():
    library = Path("site-packages/losses/entropy.py").absolute()
    library.parent.mkdir(parents=True)
    library.write_text("import paddle\ndef entropy(x):\n    return paddle.log(paddle.nn.functional.sigmoid(x)).mean()")
    entropy = runpy.run_path(str(library))["entropy"]
    model = Net()
    fault = fault_of(model, lambda: entropy(model(batch()) - 200).backward())
    line = inspect.currentframe().f_lineno - 1
    assert (fault.file, fault.caller.file, fault.caller.line) == (str(library), __file__, line)
    assert "installed package losses" in fault.advice


def test_the_stack_keeps_no_variable_alive():
    def loss_of(output):
        local = Net()
        return output.mean(), weakref.ref(local)

    model = Net()
    with nanwatch.attach(model):
        loss, reference = loss_of(model(batch()))
        gc.collect()
        assert reference() is None
        loss.backward()
