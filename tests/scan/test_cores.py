"""Tests the choice of core, and what only the compiled one can get wrong. All other tests run on each in turn."""

import contextlib
import ctypes
import gc
import json
import shutil
import sys
import warnings
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import paddle
import pytest

import nanwatch
from nanwatch.capture.inventory import Inventory
from nanwatch.core.arrays import Array
from nanwatch.core.sites import user_call
from nanwatch.framework.observers import current
from nanwatch.framework.tensors import from_host
from nanwatch.native import core_in_use
from nanwatch.scan import choose
from tests.support import ROOT, Apply, Net, adam, batch, command, python, session_in_use, train, write_script

CALLS = 4
STEPS = 300
needs_compiled = pytest.mark.skipif(core_in_use() == "python", reason="the Python core is in use")


@pytest.mark.parametrize("core", ["python", pytest.param("native", marks=needs_compiled)])
def test_doctor_names_the_core(core):
    assert f'"core": "{core}' in command("doctor", "--json", env={"NANWATCH_CORE": core}).stdout


def test_an_unknown_core_is_refused():
    script = "import nanwatch, paddle; nanwatch.attach(paddle.nn.Linear(1, 1))"
    assert "NANWATCH_CORE must be 'python' or 'native'" in python("-c", script, env={"NANWATCH_CORE": "c"}).stderr


@needs_compiled
def test_without_a_compiler_the_wheel_is_built_all_the_same():
    for name in ("setup.py", "setup.cfg", "README.md"):
        shutil.copy(ROOT / name, name)
    shutil.copytree(ROOT / "nanwatch", "nanwatch", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    run = python("-c", "from setuptools import build_meta; build_meta.build_wheel('.')", env={"CC": "no-compiler"})
    assert run.returncode == 0, run.stderr
    names = zipfile.ZipFile(next(Path().glob("*.whl"))).namelist()
    assert "nanwatch/api.py" in names
    assert not [name for name in names if name.endswith(".so")]


def odd_outputs(h):
    """Give layers outputs that each take another way through the layer handler and the queue."""
    for _ in range(CALLS):
        for value in (
            h.T,
            h.astype("int32"),
            h.astype("float64"),
            (h, h * np.nan),
            (h, None),
            [h],
            None,
            paddle.zeros([0]),
            h * 1,
        ):
            odd_outputs.layer(value)
        with contextlib.suppress(ZeroDivisionError):
            odd_outputs.failing(h)
    return h.scale_(1.0)


def odd_ops(model, inputs):
    """Run ops that each take another way through the tape."""
    constant = inputs * 2
    for _ in range(CALLS // 4):
        paddle.concat([inputs, constant], axis=0).astype("float64")[1:, ::2].clone().scale_(2.0)
        with contextlib.suppress(ValueError):
            paddle.matmul(constant, constant)
        model.layer({"inputs": [constant, None], "array": np.ones(2), "object": SimpleNamespace(inputs=inputs)})


def leaks_per_step(leak):
    """Return how far any reference count moves in a step, and how many objects and blocks a step adds."""
    model = Net(odd_outputs, norm=True)
    inputs = batch()
    model.layer = Apply(lambda value: value)
    model.failing = Apply(lambda value: 1 / 0)
    odd_outputs.layer = model.layer
    odd_outputs.failing = model.failing
    optimizer = adam(model)

    def counts_after(count):
        for _ in range(count):
            odd_ops(model, inputs)
            train(model, optimizer, [inputs])
            leak(inputs)
        warned_of.clear()
        recorder.tape._sweep()  # its lists of dead entries are emptied only now and then
        recorder.tape._prune_graph()
        for each in session.models.values():
            each.history.blow_ups._trend.points.clear()  # it grows with the logarithm of the run's length
        gc.collect()
        return np.array([*map(sys.getrefcount, watched)]), len(gc.get_objects()), sys.getallocatedblocks()

    with warnings.catch_warnings(record=True) as warned_of, nanwatch.attach(model, allow=["layer"]):
        session = session_in_use()
        (inventory,) = session.models
        recorder = session.thread().recorder
        watched = [inputs, True, False, None, *model.parameters(), *model.sublayers(), *inventory.layers.values()]
        watched += [inventory, *inventory.slots, recorder, recorder.tape, current.observer]
        before = counts_after(100)  # by now the caches have filled
        after = counts_after(STEPS)
    return [np.abs(late - early).max() / STEPS for early, late in zip(before, after)]


def keep_for_ever(value):
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


LEAKS = {
    "nothing": lambda inputs: None,
    "a reference": keep_for_ever,
    "a number": lambda inputs: keep_for_ever(float(id(inputs))),
}


@needs_compiled
@pytest.mark.parametrize("leak", LEAKS)
def test_no_reference_is_lost_or_kept(leak):
    """The planted leaks show that it sees one as small as a twin's could be: a single object in each step."""
    growth = leaks_per_step(LEAKS[leak])
    assert (max(growth) < 0.5) == (leak == "nothing")


def test_more_calls_than_the_core_remembers_each_keep_their_own_line():
    program = compile("note_line()\n" * 5000, "many_lines.py", "exec")
    lines = []
    for _ in range(2):
        exec(program, {"note_line": lambda: lines.append(user_call()[0].line)})
    assert lines == [*range(1, 5001)] * 2


class Router(paddle.nn.Layer):
    """Calls its layers in the order of `route`."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (paddle.nn.Conv1D(1, 1, 1) for _ in range(3))
        self.route = "abc"

    def forward(self, x):
        for name in self.route:
            x = getattr(self, name)(x)
        return x


def test_each_output_goes_to_its_own_layer_when_the_order_of_the_calls_or_a_name_changes():
    def layers_scanned(route):
        model.route = route
        model(paddle.ones([1, 1, 2]))
        _, layers = session_in_use().thread().recorder._outputs.take()
        return "".join(info.name for info in layers)

    model = Router()
    with nanwatch.attach(model):
        for route in ("abc", "abc", "acb", "aaab", "cba", "abc"):
            assert layers_scanned(route) == route
        model.d = model.b
        del model.b
        assert layers_scanned("adc") == "adc"


def tensors_of_every_form():
    values = np.arange(-12.0, 12).reshape(2, 3, 4)
    values[1, 2, 2:] = np.nan, np.inf
    found = [paddle.Tensor(), batch().to_sparse_coo(2), paddle.nn.Linear(2, 2).weight, paddle.full([1] * 9, np.nan)]
    found += [paddle.Tensor(value=values, place=paddle.CPUPlace(), zero_copy=True), batch(poison=np.nan)]
    found[-1]._clear_dataptr()
    if hasattr(paddle.Tensor, "_clear_to_zero_allocation"):
        found.append(batch(poison=np.nan))
        found[-1]._clear_to_zero_allocation()
    for dtype in ("float16", "bfloat16", "float32", "float64", "complex64"):
        whole = from_host(Array(values, "float64").astype(dtype), "cpu")
        found += [whole, whole[1], whole[:, 2:], whole[1:, 2:], whole[..., ::2], whole.T, whole[1, 2, 2], whole[:0]]
    return found + [paddle.full([3], -1, dtype) for dtype in ("int16", "int32", "int64")]


def test_a_tensor_of_any_form_reads_as_its_copy_in_numpy_does():
    tensors = tensors_of_every_form()
    scanned = choose.scan_now(tensors)
    copied = choose.scan_copies(tensors)
    assert sorted(scanned.bad) == sorted(copied.bad)
    assert len(copied.bad) > 30


@pytest.mark.parametrize(
    "edit",
    [
        lambda weight: weight.clear_gradient(False),
        paddle.Tensor.clear_gradient,
        lambda weight: weight.grad.detach().zero_(),
    ],
)
def test_a_gradient_that_is_gone_by_a_late_stop_is_still_reported(edit):
    model = Net(lambda h: (h * 0).sqrt())
    with pytest.raises(nanwatch.NonFiniteError) as stop, nanwatch.attach(model, stop_at="update"):
        model(batch()).sum().backward()
        for weight in model.parameters():
            edit(weight)
        model(batch())
    assert (stop.value.fault.phase, stop.value.fault.op) == ("backward", "sqrt")


@needs_compiled
def test_no_byte_beyond_a_tensors_memory_is_read():
    overlong = batch()
    overlong.get_tensor()._set_dims([1 << 28])
    with pytest.raises(Exception, match="memory"):
        choose.scan_now([overlong])


def test_frozen_and_removed_weights_are_left_out_of_those_that_train():
    model = paddle.nn.LayerList([paddle.nn.Linear(1, 1) for _ in range(50)])
    inventory = Inventory(model)
    for layer in model[::3]:
        layer.weight.stop_gradient = True
    model[16].bias = None
    del model[49].bias
    slots, weights = inventory.trainable()
    expected = {name: id(weight) for name, weight in model.named_parameters() if not weight.stop_gradient}
    assert [(slot.name, id(weight)) for slot, weight in zip(slots, weights)] == list(expected.items())
    assert len(slots) == len(weights) == 81


RECORDED = """
    import json, types, numpy as np, paddle, nanwatch
    from nanwatch.capture.tape import ExternalTensor, ExternalArray, TapedTensor, ancestors
    from nanwatch.core.trees import named_leaves
    from tests.support import Apply, Net, adam, batch, session_in_use

    ours = nanwatch.__path__[0]

    def outputs(h):
        for value in (h, (h, None), (h * 2, h.T), [h * 3], (h.astype("int32"), (h * 4,)), (), h.astype("float64")):
            model.inner(value)
        return h

    def source(each):
        if type(each) is TapedTensor:
            return [each.entry.time - start, each.index, each.version, each.is_differentiable, each.value is None]
        return [each.tensor.shape, each.version] if type(each) is ExternalTensor else "array"

    def entry(each):
        leaves = named_leaves(each.arguments, (ExternalTensor, TapedTensor, ExternalArray), "", 2)
        arguments = [[path, source(leaf)] for path, leaf in leaves]
        through = [code.co_name for code in each.api_call.codes if not code.co_filename.startswith(ours)]
        flags = [str(each.execution_state.amp), each.execution_state.gradients, each.execution_state.random is None]
        flags += [each.is_call, each.is_finished, each.is_differentiable, each.is_released, each.generation]
        stack = [getattr(item, "co_name", item) for item in each.stack]
        return [each.spec and each.spec.name, each.site.line, each.api_call.offset, through, flags, arguments, stack]

    model, large = Net(outputs, norm=True), paddle.ones([200, 200])
    model.inner = Apply(lambda value: value)
    optimizer, found = adam(model), []
    nanwatch.attach(model)
    session = session_in_use()
    tape = session.thread().recorder.tape
    for step in range(3):
        x = paddle.concat([batch(step), batch()]).scale_(0.5)
        y = model(x)
        given = model.inner({"y": [y, 1], "array": np.ones(2), "box": types.SimpleNamespace(x=x)})["y"][0]
        loss = -((large * 2)[:1, :1] * given.astype("float64").astype("float32")).sum() - (large + 1 * y.sum()).mean()
        with paddle.no_grad():
            loss_weight = paddle.topk(y.flatten(), 2)[0].abs().sum() * paddle.rand([]).ceil()
        loss = loss * loss_weight
        entries = ancestors([tape.source_of(loss)])
        start = entries[0].time
        found += [*map(entry, entries), len(tape.alive())]
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
    (watched,) = session.models.values()
    rows = watched.history.journal.rows()
    print(json.dumps([found, *(rows[name].tolist() for name in ("loss", "peaks", "flags"))]))
"""


@needs_compiled
def test_both_cores_record_the_same_step():
    runs = [python(write_script(RECORDED), env={"NANWATCH_CORE": core}) for core in ("python", "native")]
    assert [run.returncode for run in runs] == [0, 0], [run.stderr for run in runs]
    in_python, in_c = (json.loads(run.stdout) for run in runs)
    assert in_c == in_python
    assert len(in_c[0]) > 30
