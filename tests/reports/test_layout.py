"""A report begins with its cause and next step, and leaves out what says nothing."""

import paddle
import pytest
from paddle import nn

import nanwatch
from nanwatch.core.paddle_errors import plain_cause
from nanwatch.report.fault_report import log_text
from tests.support import batch, fault_of


def test_the_cause_and_the_next_step_come_first_and_once(capsys):
    model = nn.Linear(4, 4)
    with pytest.raises(nanwatch.NonFiniteError) as stop, nanwatch.attach(model):
        paddle.log(model(paddle.ones([2, 4])).abs() * 0).mean().backward()
    lines = [line.strip() for line in capsys.readouterr().err.splitlines() if line]
    assert [line.split()[0] for line in lines[2:5]] == ["Why:", "Next:", "shape"]
    assert "device" not in "\n".join(lines[2:-1])
    assert [line.strip() for line in str(stop.value).splitlines()] == [lines[0], lines[-1]]
    assert "input: shape [2, 4], dtype float32, min 0" in log_text(stop.value.fault)


def test_the_verdict_is_there_for_another_device():
    model = nn.Linear(4, 4)
    fault = fault_of(model, lambda: paddle.log(model(paddle.ones([2, 4])) - 500).mean().backward())
    fault.device = "gpu:0"
    assert "Math: not device-specific" in str(fault)


def test_a_known_cause_on_the_cpu_needs_no_verdict():
    model = nn.Linear(4, 4)
    fault = fault_of(model, lambda: (model(paddle.ones([2, 4])) + 200).exp().mean().backward())
    assert (fault.verdict, "Why:" in str(fault), "Precision" in str(fault)) == ("precision", True, False)


def test_single_numbers_get_no_table():
    model = nn.Linear(batch().shape[-1], 4)
    report = str(fault_of(model, lambda: ((model(batch()).sum() * 0 + 3) / paddle.zeros([])).backward()))
    assert "The op's inputs: 3, 0" in report and "dtype" not in report


@pytest.mark.parametrize(
    ("run", "words"),
    [
        (lambda: paddle._C_ops.digamma(paddle.ones([2], "bool")), "no kernel"),
        (lambda: paddle.matmul(paddle.ones([2, 3]), paddle.ones([2, 3])), "did not accept"),
        (lambda: {}["key"], "KeyError: 'key'"),
    ],
)
def test_an_error_of_paddle_is_put_into_plain_words(run, words):
    with pytest.raises((RuntimeError, ValueError, KeyError)) as raised:
        run()
    assert words in plain_cause(raised.value)
