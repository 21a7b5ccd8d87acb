"""From the op to the cause, the sample, and a remedy that was tried."""

import contextlib
import inspect
import json
import pkgutil
import random
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

import nanwatch
from nanwatch.diagnose.cause import detectors
from nanwatch.diagnose.cause.order import DETECTORS
from nanwatch.diagnose.incident import Incident
from tests.corpora import faulty_losses, faulty_models
from tests.diagnosis.test_cases import stop
from tests.support import (
    CASES,
    Apply,
    Net,
    adam,
    batch,
    command,
    fault_of,
    load_case,
    python,
    state,
    tensor,
    write_script,
)


@pytest.fixture(autouse=True)
def enough_time(monkeypatch):
    """What a diagnosis finds must not depend on how busy this machine is."""
    monkeypatch.setattr("nanwatch.diagnose.incident._SECONDS_ALLOWED", 60)


def fault_in(function, **options):
    with pytest.raises(nanwatch.NonFiniteError) as stopped:
        faulty_losses.train(function, lambda model: nanwatch.attach(model, **options))
    return stopped.value.fault


@pytest.mark.parametrize("name", faulty_losses.FAULTY_LOSSES)
def test_the_kind_of_cause(name):
    function, kinds = faulty_losses.FAULTY_LOSSES[name]
    if function is faulty_losses.mean_of_no_positives and paddle.__version__ < "3":
        pytest.skip("this Paddle raises an error of its own")
    fault = fault_in(function)
    assert (fault.step, fault.cause.kind in kinds) == (faulty_losses.BAD_STEP, True), fault.cause


@pytest.mark.parametrize("name", faulty_models.FAULTY_MODELS)
def test_the_kind_of_cause_in_a_whole_model(name, warned):
    with pytest.raises(nanwatch.NonFiniteError) as stopped:
        faulty_models.train(name, nanwatch.attach)
    warned()
    fault = stopped.value.fault
    (build, kinds, _) = faulty_models.FAULTY_MODELS[name]
    assert fault.cause.kind in kinds, stopped.value
    assert ("# culprit" in inspect.getsource(build)) == ("# culprit" in (fault.source or ""))


@pytest.mark.parametrize("path", [path for path in CASES if "\nCAUSE" in path.read_text()], ids=lambda path: path.stem)
def test_the_cause_of_each_case(path, warned):
    case = load_case(path)
    _, fault = stop(case, "optimizer" in case["EXPECT"]["phase"])
    warned()
    kinds = list(case["CAUSE"])
    if "adversarial" in path.name:
        kinds.append("unknown")
    assert fault.cause.kind in kinds


def test_a_saturated_sigmoid_gets_the_stable_form():
    fault = fault_in(faulty_losses.log_of_a_saturated_sigmoid)
    assert (fault.op, fault.cause.op, fault.cause.line) == ("log", "sigmoid", fault.line)
    assert fault.trials[0] == nanwatch.Trial("log_sigmoid(-x) for log(1 - sigmoid(x))", True)
    assert "log_sigmoid" in fault.advice
    assert [link.name for link in fault.chain if link.role in ("cause", "culprit")] == ["sigmoid", "log"]


@pytest.mark.skipif(paddle.__version__ < "3.2", reason="its casts to float16 round towards 0 on the CPU")
def test_a_cast_that_rounds_shows_enough_digits_of_its_input():
    fault = fault_of(Net(lambda x: paddle.log(1 - (x * 0 + 0.9999).astype("float16").astype("float32"))))
    assert "rounded to exactly 1 in float16, at input 0.9998" in fault.cause.why


def test_only_what_worked_is_recommended():
    fault = fault_in(faulty_losses.log_of_the_rest_of_a_cold_softmax)
    (wider,) = [trial for trial in fault.trials if "float64" in trial.change]
    assert (wider.finite, "float64" in fault.advice, "clip" in fault.advice) == (False, False, True)


@pytest.mark.parametrize("function", [faulty_losses.log_determinant_of_a_reflection, faulty_losses.log_of_a_logit])
def test_a_mistake_in_the_formula_is_not_hidden(function):
    fault = fault_in(function)
    assert (fault.trials, fault.advice.startswith("check the formula")) == ([], True)


def test_a_formula_that_fails_for_every_sample_is_not_blamed_on_the_one_that_was_followed():
    model = Net()
    fault = fault_of(model, lambda: model(paddle.stack(paddle.log(batch() - 9).unbind())).sum().backward())
    assert (fault.cause.kind, "24 of 24" in fault.cause.why) == ("formula", True)


@pytest.mark.parametrize("split", [lambda x: paddle.unstack(x)[2], lambda x: paddle.meshgrid(x[2], x[0])[0]])
def test_a_value_is_followed_through_one_result_of_many(split):
    model = Net()
    x = tensor(batch().numpy() * [[1], [1], [0], [1], [1], [1]])
    fault = fault_of(model, lambda: (model(x).sum() + paddle.log(split(x).abs()).sum()).backward())
    assert (fault.op, fault.cause.kind) == ("log", "batch")


def fault_behind_a_linear(function, x):
    model = nn.Sequential(nn.Linear(4, 16, bias_attr=False), Apply(function))
    return fault_of(model, lambda: model(x).sum().backward())


def with_a_blank_sample():
    return batch() * tensor([[1], [1], [0], [1], [1], [1]])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: paddle.signal.stft(x, 8).abs(),
        lambda x: paddle.fft.irfft(paddle.fft.rfft(x)).abs(),
        lambda x: paddle.as_real(paddle.fft.fft(x + 0j))[:, 1:4].abs(),
        lambda x: F.rrelu(x).abs(),
    ],
    ids=["stft", "irfft", "as_real", "rrelu"],
)
def test_a_blank_sample_is_followed_through_complex_and_random_ops(function):
    fault = fault_behind_a_linear(lambda x: paddle.log(function(x)), with_a_blank_sample())
    assert (fault.cause.kind, [sample.position for sample in fault.samples]) == ("batch", [2])


def test_zeros_that_a_comparison_made_are_not_called_constant():
    fault = fault_behind_a_linear(lambda x: x / (x > 0).astype("float32"), batch())
    assert fault.cause.why.endswith("gives exactly 0 for a whole range of inputs.")


def test_zeros_from_both_factors_of_a_product_do_not_cancel():
    paddle.seed(0)
    fault = fault_behind_a_linear(lambda x: F.dropout2d(x.reshape([6, 16, 1, 1])).abs().log(), with_a_blank_sample())
    assert fault.cause.why.startswith("random sampling")


def test_a_function_that_is_flat_at_one_point_does_not_always_cancel():
    fault = fault_behind_a_linear(lambda x: paddle.log((x**8 + 1).astype("float64") - 1), with_a_blank_sample())
    assert "whatever the batch" not in fault.cause.why


@pytest.mark.parametrize(
    ("function", "poison", "why"),
    [
        (
            lambda x: paddle.logcumsumexp(x, 1).square(),
            np.nan,
            "NaN came in with the batch, in input, and logcumsumexp",
        ),
        (lambda x: paddle.nan_to_num(x).square(), np.inf, "Inf came in with the batch, in input, and nan_to_num"),
    ],
    ids=["logcumsumexp", "nan_to_num"],
)
def test_an_overflow_at_a_number_that_stands_for_a_bad_input_is_the_batchs(function, poison, why):
    fault = fault_behind_a_linear(function, batch(poison=poison))
    assert (fault.op, fault.cause.kind, [sample.position for sample in fault.samples]) == ("square", "batch", [2])
    assert fault.cause.why.startswith(why)


def test_a_nan_that_an_op_hid_names_the_op_that_made_it():
    fault = fault_behind_a_linear(lambda x: paddle.logcumsumexp(paddle.sqrt(-1 - x * x), 1).square(), batch())
    assert (fault.op, fault.cause.kind, fault.cause.why.split()[0]) == ("square", "unknown", "sqrt")


@pytest.mark.parametrize(
    "function", [lambda x: paddle.linalg.slogdet(x.reshape([6, 4, 4]))[1], lambda x: paddle.acosh(2 + x * x)]
)
def test_an_op_with_a_narrow_domain_is_not_blamed_for_the_nan_that_it_is_given(function):
    fault = fault_behind_a_linear(function, batch(poison=np.nan))
    assert (fault.op, fault.phase) == (None, "input")


def fault_at(function, value):
    """Of a batch between 0.2 and 0.8, in which sample 2 is all `value`."""
    x = np.random.RandomState(0).uniform(0.2, 0.8, (6, 4))
    x[2] = value
    model = Apply(lambda x: function(x * model.scale))
    model.scale = model.create_parameter([4], default_initializer=nn.initializer.Constant(1.0))
    return fault_of(model, lambda: model(tensor(x)).sum().backward())


@pytest.mark.parametrize(
    ("function", "value", "kind", "words"),
    [
        (paddle.erfinv, 2, "formula", "well outside its domain"),
        (paddle.exp, 1000, "batch", "holds a value as large as 1e+03"),
        (paddle.lgamma, -3, "batch", "exactly on a singular point"),
        (lambda x: paddle.linalg.slogdet(x.reshape([6, 2, 2]))[1], 2, "batch", "exactly on a singular point"),
        (lambda x: paddle.remainder(paddle.ones_like(x), x), 0, "batch", "are all 0"),
        (lambda x: paddle.acosh(1 + x), 0, "batch", "are all 0"),
        (lambda x: F.log_loss(x[:, :1], paddle.ones([6, 1])), -1, "batch", "outside the op's domain"),
    ],
    ids=["erfinv", "exp", "lgamma", "slogdet", "remainder", "acosh", "log_loss"],
)
def test_the_edge_of_an_unusual_domain(function, value, kind, words):
    cause = fault_at(function, value).cause
    assert (cause.kind, words in cause.why) == (kind, True), cause.why


def test_a_wrong_kernel_is_to_be_reported_though_no_trial_helps():
    fault = fault_at(lambda x: x.prod(1), 0)
    assert (fault.cause.kind, [trial.finite for trial in fault.trials]) == ("kernel", [False])
    assert "Paddle" in fault.advice


def first_eigenpair(matrix):
    """It uses both results, or Paddle 2.6 would crash in backward."""
    values, vectors = map(paddle.real, paddle.linalg.eig(matrix))
    return values[0] + vectors[:, 0]


@pytest.mark.parametrize(
    "function, is_differentiable",
    [
        (first_eigenpair, False),
        (lambda matrix: (900 * matrix).prod(1), True),
    ],
    ids=["equal_eigenvalues", "a_steep_product"],
)
def test_a_slope_along_one_axis_does_not_make_the_kernel_wrong(function, is_differentiable):
    model = nn.Linear(3, 3, nn.initializer.Assign(np.eye(3, dtype="float32")))
    fault = fault_of(model, lambda: function(model(paddle.eye(3))).sum().backward())
    assert (fault.phase, fault.cause.kind == "kernel") == ("backward", is_differentiable), fault.cause


def fault_after_editing(edit, scale):
    """The batch has as many samples as the hidden layer has units, so a bias's gradient has the shape of a label."""
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))
    optimizer = paddle.optimizer.SGD(0.01, parameters=model.parameters())

    def run():
        for factor in (1.0, scale):
            (model(paddle.randn([6, 4])).square().mean() * factor).backward()
            with paddle.no_grad():
                if factor == scale:
                    edit(model[0].bias)
            optimizer.step()
            optimizer.clear_grad()
        model(paddle.randn([6, 4]))

    return fault_of(model, run)


@pytest.mark.parametrize(
    "edit",
    [
        lambda weight: weight.grad.divide_(weight.grad.abs().max()),
        lambda weight: weight.subtract_(weight.grad / weight.grad.square().sum().sqrt()),
    ],
    ids=["into_the_gradient", "into_the_weight"],
)
def test_a_gradient_is_neither_the_batch_nor_a_constant(edit):
    fault = fault_after_editing(edit, 0.0)
    assert (fault.op, fault.cause.kind, fault.samples) == ("divide", "formula", [])
    assert fault.cause.why == "the gradient of 0.bias is exactly 0 at the failing elements."


def test_the_gradient_of_an_input_is_not_the_batch():
    model = nn.Linear(4, 1)
    inputs = batch()
    inputs.stop_gradient = False

    def attack():
        (model(inputs) * 0).sum().backward()
        model((inputs + inputs.grad / inputs.grad.abs()).detach()).sum().backward()

    cause = fault_of(model, attack).cause
    assert (cause.kind, cause.why) == ("formula", "the gradient of inputs is exactly 0 at the failing elements.")


@pytest.mark.parametrize(
    "divisor, step",
    [
        (lambda table, step: table, 0),
        (lambda table, step: table[step], 2),
    ],
    ids=["by_feature", "picked_by_step"],
)
def test_a_table_as_long_as_the_batch_holds_no_samples(divisor, step):
    model = nn.Linear(3, 4)
    table = paddle.to_tensor([1.0, 2.0, 0.0, 3.0])

    def run():
        for number in range(3):
            (model(tensor(np.ones([4, 3]))) / divisor(table, number)).sum().backward()

    fault = fault_of(model, run)
    assert (fault.step, fault.cause.kind, fault.samples) == (step, "formula", [])


def test_a_write_just_before_an_update_is_not_the_optimizers():
    fault = fault_after_editing(lambda weight: weight.subtract_(weight.grad.square()), 1e25)
    assert (fault.op, fault.cause.kind) == ("square", "rounding")


@pytest.mark.parametrize("weight, gradient, is_beyond", [(1.0, 1e30, True), (-3.4e38, 1e27, False)])
def test_an_update_is_called_too_large_for_the_type_only_if_it_is(weight, gradient, is_beyond):
    model = nn.Linear(1, 1, nn.initializer.Constant(weight), bias_attr=False)
    optimizer = paddle.optimizer.SGD(1e10, parameters=model.parameters())

    def run():
        model(paddle.ones([1, 1])).backward(paddle.full([1, 1], gradient))
        optimizer.step()
        model(paddle.ones([1, 1]))

    cause = fault_of(model, run).cause
    assert (cause.kind, "too large for the weights' dtype" in cause.why) == ("optimizer", is_beyond)


def test_only_what_went_into_the_model_is_said_to_have_come_with_the_batch():
    model = nn.Linear(4, 1)

    def with_advantage_from_numpy():
        output = model(batch())
        rewards = output.numpy() * 0
        with np.errstate(invalid="ignore"):
            (output * paddle.to_tensor(rewards / rewards.std())).mean().backward()

    assert "from the data, or from NumPy" in fault_of(model, with_advantage_from_numpy).cause.why
    inputs = tensor(np.full([6, 4], np.nan))
    assert "came in with the batch" in fault_of(model, lambda: model(inputs).mean().backward()).cause.why


def test_the_public_function_is_named_beside_the_op():
    fault = fault_in(faulty_losses.std_of_one_sample)
    assert (fault.api, fault.cause.kind, fault.trials) == ("std", "too_few", [])


def test_a_mask_times_infinity_is_that_ops_fault_and_not_the_batchs():
    model = Net(lambda x, mask: F.softmax(x + mask))
    fault = fault_of(model, lambda: model(batch(), paddle.triu(paddle.ones([6, 4]), 1) * -np.inf).sum().backward())
    assert (fault.phase, fault.op, fault.cause.kind) == ("forward", "multiply", "formula")


def test_a_nan_from_python_is_not_called_an_infinite_constant():
    fault = fault_of(Net(lambda x: x * np.mean([])))
    assert (fault.op, fault.cause.kind) == ("multiply", "unknown")
    assert "Python or NumPy value" in fault.cause.why
    assert fault.advice == "find where that argument is computed."


def test_trials_change_no_state():
    def run(is_bad):
        model = Net(lambda x: paddle.log(1 - F.sigmoid(F.dropout(x, 0.1) + (40 if is_bad else 0))), norm=True)
        before = state(model)
        with contextlib.suppress(nanwatch.NonFiniteError), nanwatch.attach(model) as watch:
            model(batch()).sum().backward()
        return watch.faults, state(model) == before, paddle.rand([2]).tolist()

    ([fault], is_intact, drawn) = run(True)
    (_, _, drawn_by_twin) = run(False)
    assert (len(fault.trials) > 1, is_intact, drawn) == (True, True, drawn_by_twin)


def test_with_no_time_left_the_op_is_named_and_no_cause(monkeypatch):
    monkeypatch.setattr(Incident, "deadline", lambda self, replay_seconds: 0.0)
    fault = fault_in(faulty_losses.log_of_a_saturated_sigmoid)
    assert (fault.op, fault.cause.kind, fault.trials) == ("log", "unknown", [])


class Images(paddle.io.Dataset):
    def __init__(self, count, black):
        self.paths = [f"image_{index:04}.npy" for index in range(count)]
        for index, path in enumerate(self.paths):
            np.save(path, np.random.RandomState(index).rand(4).astype("float32") * (index not in black))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return {"image": np.load(self.paths[index]), "file": self.paths[index], "id": np.int64(7000 + index)}


class Normalising(Net):
    def forward(self, image):
        return super().forward(image / image.max(1, keepdim=True))


def read_all(model, loader):
    optimizer = adam(model)
    for each in loader:
        model(each["image"]).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()


LOADERS = {
    "shuffled": lambda images: paddle.io.DataLoader(images, batch_size=16, shuffle=True),
    "workers": lambda images: paddle.io.DataLoader(images, batch_size=16, shuffle=True, num_workers=2),
    "distributed": lambda images: paddle.io.DataLoader(
        images, batch_sampler=paddle.io.DistributedBatchSampler(images, 16, num_replicas=1, rank=0, shuffle=True)
    ),
}


@pytest.mark.parametrize("loader", LOADERS)
def test_a_black_image_among_a_thousand_is_named_by_path(loader, capfd):
    model = Normalising()
    images = Images(1000, black=[617])
    fault = fault_of(model, lambda: read_all(model, LOADERS[loader](images)))
    assert [(each.index, each.labels) for each in fault.samples] == [(617, {"file": "image_0617.npy", "id": 7617})]
    assert (fault.cause.kind, fault.trials[0]) == ("batch", nanwatch.Trial("without that sample", True))
    assert "image_0617.npy" in capfd.readouterr().err


def test_the_order_of_a_shuffled_loader_is_unchanged():
    def order():
        np.random.seed(0)
        random.seed(0)
        return [each["file"] for each in LOADERS["shuffled"](images)]

    images = Images(40, black=[])
    model = Net()
    with nanwatch.attach(model):
        watched = order()
    assert watched == order()


@pytest.mark.parametrize("bundle_data", [True, False])
def test_a_run_that_skips_lists_its_bad_samples(bundle_data, warned):
    model = Normalising()
    images = Images(64, black=[3, 30, 60])
    with nanwatch.attach(model, on_fault="skip", bundle_data=bundle_data) as watch:
        read_all(model, paddle.io.DataLoader(images, batch_size=8))
    warned()
    assert [bool(fault.trials) for fault in watch.faults] == [True, False, False]
    assert len({fault.advice for fault in watch.faults}) == 1
    (fault_list,) = Path().glob("nanwatch_runs/*/*.faults.jsonl")
    lines = [json.loads(line) for line in fault_list.read_text().splitlines()[1:]]
    expected = [None] * 3
    if bundle_data:
        expected = [3, 30, 60]
    assert [line["samples"][0]["index"] for line in lines] == expected
    files = [path for path in Path("nanwatch_runs").rglob("*") if path.is_file()]
    assert any(b"image_00" in path.read_bytes() for path in files) == bundle_data


def test_an_id_that_the_model_is_given_has_the_name_of_its_argument():
    class Ranker(nn.Linear):
        def forward(self, x, user_id):
            return super().forward(x)

    model = Ranker(4, 2)
    with pytest.raises(nanwatch.NonFiniteError) as stopped, nanwatch.attach(model):
        model(batch(poison=np.nan), tensor(range(10, 16), "int64")).sum().backward()
    assert [sample.labels for sample in stopped.value.fault.samples] == [{"user_id": 12}]


def test_a_table_is_not_called_a_sample():
    model = Net()
    weights = paddle.to_tensor([1.0, np.nan])
    fault = fault_of(model, lambda: (model(batch()) * weights).sum().backward())
    assert (fault.cause.kind, fault.samples) == ("initial", [])


def test_a_loaded_weight_names_its_file():
    ruined = Net()
    model = Net()
    ruined.last.bias.set_value(np.array([np.nan, 0], "float32"))
    paddle.save(ruined.state_dict(), "old.pdparams")

    def run():
        model.set_state_dict(paddle.load("old.pdparams"))
        model(batch()).sum().backward()

    cause = fault_of(model, run).cause
    assert (cause.kind, cause.subject, "old.pdparams" in cause.why) == ("initial", "last.bias", True)


def test_nanwatch_run_names_the_line_that_built_a_buffer():
    script = write_script("""\
        import paddle
        class Model(paddle.nn.Linear):
            def __init__(self):
                super().__init__(2, 2)
                self.register_buffer("scale", paddle.sqrt(paddle.to_tensor([1.0, -1.0])))
            def forward(self, x):
                return super().forward(x) * self.scale
        Model()(paddle.ones([3, 2])).sum().backward()
    """)
    assert "scale was created with NaN or Inf, at train.py:5." in command("run", script).stderr


def test_a_layer_of_paddles_is_named_beside_its_op():
    model = nn.Sequential(nn.Linear(4, 4))
    model[0].weight.set_value(paddle.ones([4, 4]))
    fault = fault_of(model, lambda: model(paddle.full([2, 4], 3e38)).sum().backward())
    assert (fault.op, fault.api) == ("matmul", "Linear")


CUSTOM_OP = """
#include "paddle/extension.h"
std::vector<paddle::Tensor> Invert(const paddle::Tensor& x) {
  auto out = paddle::empty_like(x);
  for (int64_t i = 0; i < x.numel(); i++) out.data<float>()[i] = 1 / x.data<float>()[i];
  return {out};
}
PD_BUILD_OP(my_invert).Inputs({"X"}).Outputs({"Out"}).SetKernelFn(PD_KERNEL(Invert));
"""


@pytest.mark.skipif(paddle.__version__ < "3" or paddle.is_compiled_with_cuda(), reason="it is slow to build")
def test_a_custom_op_gets_its_name_and_a_verdict():
    Path("invert.cc").write_text(CUSTOM_OP)
    script = write_script("""\
        import paddle, nanwatch
        from paddle.utils.cpp_extension import load
        invert = load("inverting", ["invert.cc"], build_directory=".", extra_cxx_cflags=["-O0"]).my_invert
        model = paddle.nn.Linear(2, 2)
        with nanwatch.attach(model, on_fault="warn") as watch:
            model(invert(paddle.to_tensor([[1.0, 0.0], [1.0, 2.0]]))).sum().backward()
        print(watch.faults[0].op, watch.faults[0].verdict, watch.faults[0].line)
    """)
    run = python(script)
    assert run.stdout.splitlines()[-1:] == ["my_invert math 6"], run.stderr[-2000:]


def test_every_detector_is_in_the_list_once():
    files = [module.name for module in pkgutil.iter_modules(detectors.__path__)]
    listed = [inspect.getmodulename(inspect.getfile(detector.detect)) for detector in DETECTORS]
    assert sorted(listed) == sorted(files)


def test_noise_that_leaves_the_domain_is_to_be_clipped():
    model = Net()
    pixels = tensor(np.linspace(0, 1, 256).reshape(64, 4) ** 2)
    fault = fault_of(model, lambda: model((pixels + 0.02 * paddle.randn([64, 4])) ** 0.8).sum().backward())
    assert "random noise from" in fault.cause.why
    assert fault.advice.startswith("clip the values")


def test_a_class_that_is_absent_blames_no_sample():
    model = Net()

    def run():
        one_hot = F.one_hot(tensor([0] * 6, "int64"), 2)
        (one_hot / one_hot.sum(0) * F.log_softmax(model(batch()))).sum().backward()

    fault = fault_of(model, run)
    assert (fault.op, fault.samples) == ("divide", [])


def test_lengths_that_come_with_each_step_are_not_called_a_constant():
    model = nn.Linear(4, 5)
    optimizer = adam(model)

    def run():
        for shortest in (2, 2, 0):
            scores = model(paddle.randn([6, 3, 4]))
            labels = tensor([[1, 2]] * 3, "int32")
            F.ctc_loss(scores, labels, tensor([6] * 3, "int64"), tensor([2, shortest, 2], "int64")).backward()
            optimizer.step()
            optimizer.clear_grad()

    fault = fault_of(model, run)
    assert (fault.op, fault.step) == ("divide", 2)
    assert "whatever the batch" not in (fault.cause.why or "")
