"""Causes that are easily mistaken for a high learning rate, for the batch, or for a type that is too narrow."""

import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

import nanwatch
from tests.corpora import misleading_runs
from tests.diagnosis.test_cases import stop
from tests.support import CASES, Apply, batch, fault_of, load_case, tensor


@pytest.fixture(autouse=True)
def enough_time(monkeypatch):
    """What a diagnosis finds must not depend on how busy this machine is."""
    monkeypatch.setattr("nanwatch.diagnose.incident._SECONDS_ALLOWED", 60)


def fault_of_case(name):
    (path,) = [path for path in CASES if path.name.startswith(name)]
    _, fault = stop(load_case(path), False)
    return fault


@pytest.mark.parametrize("level", ["layer", "op"])
@pytest.mark.parametrize("name", misleading_runs.MISLEADING_RUNS)
def test_the_cause_and_its_words(name, level, warned):
    _, kind, words = misleading_runs.MISLEADING_RUNS[name]
    with pytest.raises(nanwatch.NonFiniteError) as stopped:
        misleading_runs.train(name, lambda model: nanwatch.attach(model, level=level))
    warned()
    fault = stopped.value.fault
    assert fault.cause.kind == kind, stopped.value
    assert words in f"{fault.cause.why} {fault.advice}"


def test_a_broken_target_is_named_with_the_line_of_its_loss():
    fault = fault_of_case("masks_of_0_and_255")
    assert (fault.cause.subject, fault.cause.op) == ("batch['mask']", "sigmoid_cross_entropy_with_logits")
    assert fault.trials == []


def test_the_offending_element_is_quoted_and_not_the_largest():
    assert fault_of_case("converted_checkpoint").cause.why.startswith("norm._variance holds -0.000999,")


def test_a_wider_type_starts_where_the_precision_was_lost():
    fault = fault_of_case("one_pass_variance")
    assert fault.cause.op == "subtract"
    assert fault.trials[0] == nanwatch.Trial("mean to rsqrt in float64", True)


def test_a_wider_type_is_not_recommended_for_a_value_that_drifts():
    fault = fault_of_case("softplus_sigma")
    assert any(trial.finite and "float64" in trial.change for trial in fault.trials)
    assert fault.advice.startswith("put a floor under the result of softplus")


def test_an_exponent_that_training_raises_is_limited():
    model = nn.Linear(4, 1, bias_attr=nn.initializer.Constant(80.0))
    optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())

    def run():
        for _ in range(200):
            (-model(0.1 * batch()).exp().log().mean()).backward()
            optimizer.step()
            optimizer.clear_grad()

    assert fault_of(model, run).advice.startswith("limit the input of exp")


def test_a_table_with_one_bad_element_gives_their_count():
    table = paddle.to_tensor([1.0, 2.0, -3.0, 4.0, 5.0])
    model = nn.Linear(4, 5)
    fault = fault_of(model, lambda: (model(batch()) * table.log()).sum().backward())
    assert "holds -3, outside the failing op's domain. 1 of 5 elements" in fault.cause.why


@pytest.mark.parametrize("is_tested_first, words", [(False, "first used by matmul"), (True, "passed on by matmul")])
def test_the_first_use_of_a_bad_input_is_not_the_shortcut_around_it(is_tested_first, words):
    def block(x):
        if is_tested_first:
            x.isnan()
        return x + model.inner(x)

    model = Apply(block)
    model.inner = nn.Linear(4, 4)
    fault = fault_of(model, lambda: model(batch(poison=float("nan"))).sum().backward())
    assert any(words in note for note in fault.notes), fault.notes


def test_a_saturated_cross_entropy_quotes_its_largest_score_and_gets_no_wider_type():
    model = nn.Linear(3, 3, bias_attr=False)
    model.weight.set_value(paddle.eye(3))
    optimizer = paddle.optimizer.SGD(1e-6, parameters=model.parameters())

    def run():
        for score in (1.0, 1.0, 14.0):
            error = F.cross_entropy(model(tensor([[-6, score, -5]])), paddle.to_tensor([1]), reduction="none")
            ((1 - paddle.exp(-error)) ** 0.5 * error).mean().backward()
            optimizer.step()
            optimizer.clear_grad()

    fault = fault_of(model, run)
    assert fault.cause.why.endswith("at input 14.")
    assert "float64" not in fault.advice
