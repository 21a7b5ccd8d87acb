"""The choice of core, and what only the compiled one can get wrong. The rest of the suite runs on each in turn."""

import contextlib
import gc
import json
import pickle
import shutil
import sys
import tracemalloc
import zipfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import paddle
import pytest

import nanwatch
from nanwatch.capture.inventory import Inventory
from nanwatch.capture.record import Group, Sink, Span
from nanwatch.core.arrays import Array
from nanwatch.core.sites import user_call
from nanwatch.framework import meta
from nanwatch.framework.tensors import (
    GradientsOf,
    from_host,
    gradients_of,
    have_dense_gradients,
    place_key,
    size_of,
    version,
)
from nanwatch.guard import lifecycle
from nanwatch.native import compiled
from nanwatch.scan import choose
from tests.support import ROOT, Apply, Net, adam, batch, command, fault_of, python, train, write_script

CALLS = 200
needs_compiled = pytest.mark.skipif(compiled is None, reason="the Python core is in use")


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
    """Each takes another way through the layer handler and the queue."""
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
    """Each takes another way through the tape."""
    constant = inputs * 2
    for _ in range(CALLS // 4):
        paddle.concat([inputs, constant], axis=0).astype("float64")[1:, ::2].clone().scale_(2.0)
        with contextlib.suppress(ValueError):
            paddle.matmul(constant, constant)
        model.layer({"inputs": [constant, None], "array": np.ones(2), "object": SimpleNamespace(inputs=inputs)})


@needs_compiled
def test_no_reference_is_lost_or_kept():
    model, inputs = Net(odd_outputs, norm=True), batch()
    model.layer = odd_outputs.layer = Apply(lambda value: value)
    model.failing = odd_outputs.failing = Apply(lambda value: 1 / 0)
    optimizer = adam(model)
    watched = [inputs, True, False, None, *model.parameters(), *model.sublayers()]

    def counts_after(steps):
        for _ in range(steps):
            odd_ops(model, inputs)
            train(model, optimizer, [inputs])
        gc.collect()
        return np.array([*map(sys.getrefcount, watched)]), tracemalloc.get_traced_memory()[0]

    with nanwatch.attach(model, allow=["layer"]):
        counts_after(30)
        tracemalloc.start()
        try:
            (before, early), (after, late) = counts_after(5), counts_after(40)
        finally:
            tracemalloc.stop()
    assert np.abs(after - before).max() < 10 * CALLS
    assert late - early < 40 * CALLS * 12  # the smallest object takes 24 bytes


def test_more_calls_than_the_core_remembers_each_keep_their_own_line():
    program, lines = compile("note_line()\n" * 5000, "many_lines.py", "exec"), []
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
        return "".join(info.name for info in lifecycle.hooks().session.thread().recorder._outputs.take()[1])

    model = Router()
    with nanwatch.attach(model):
        for route in ("abc", "abc", "acb", "aaab", "cba", "abc"):
            assert layers_scanned(route) == route
        model.d = model.b
        del model.b
        assert layers_scanned("adc") == "adc"


def test_a_quick_tuple_is_built_as_any_other():
    sink, tensors = Sink.LOSS, [1]
    assert Group(sink, tensors) == (sink, tensors, None, (), (), ())
    assert Group(sink, tensors, names="n", sources="s") == (sink, tensors, None, (), "n", "s")
    assert Group(sources="s", tensors=tensors, sink=sink) == Group(sink, tensors)._replace(sources="s")
    assert Group(*range(6))._asdict() == {name: getattr(Group(*range(6)), name) for name in Group._fields}
    assert pickle.loads(pickle.dumps(Span(1, 2, 3))) == Span(1, 2, end=3)
    assert hash(Span(1, 2, 3)) == hash((1, 2, 3))
    with pytest.raises(AttributeError):
        Span(1, 2, 3).start = 0


@pytest.mark.parametrize(
    ("args", "kwargs", "complaint"),
    [((1, 2), {}, "missing"), ((1, 2, 3, 4), {}, "takes"), ((1, 2, 3), {"end": 3}, "multiple"), ((), {"x": 1}, "'x'")],
)
def test_a_quick_tuple_refuses_wrong_arguments(args, kwargs, complaint):
    with pytest.raises(TypeError, match=complaint):
        Span(*args, **kwargs)


@pytest.fixture
def unconfirmed():
    compiled.trust_meta(0, [0] * 4)
    meta.confirm_meta.cache_clear()
    yield
    meta.confirm_gpu_memory.cache_clear()  # `trust_meta` has ended the trust in GPU memory too
    meta.confirm_meta.cache_clear()
    meta.confirm_meta()


def tensors_of_every_form():
    values = np.arange(-12.0, 12).reshape(2, 3, 4)
    values[1, 2, 2:] = np.nan, np.inf
    found = [paddle.Tensor(), batch().to_sparse_coo(2), paddle.nn.Linear(2, 2).weight, paddle.full([1] * 9, np.nan)]
    found += [paddle.Tensor(value=values, place=paddle.CPUPlace(), zero_copy=True), batch(poison=np.nan)]
    found[-1]._clear_dataptr()
    for dtype in ("float16", "bfloat16", "float32", "float64", "complex64"):
        whole = from_host(Array(values, "float64").astype(dtype), "cpu")
        found += [whole, whole[1], whole[:, 2:], whole[1:, 2:], whole[..., ::2], whole.T, whole[1, 2, 2], whole[:0]]
    return found + [paddle.full([3], -1, dtype) for dtype in ("int16", "int32", "int64")]


@needs_compiled
def test_a_tensors_form_reads_the_same_as_paddle_tells_it(unconfirmed):
    def forms():
        readings = choose.scan_now(tensors)
        return readings.peaks, readings.kinds, readings.bad, list(map(size_of, tensors)), list(map(version, tensors))

    tensors = [*tensors_of_every_form(), batch().scale_(2.0)]
    with mock.patch.object(choose, "confirm_meta"):
        told = forms()
    assert meta.confirm_meta()
    assert forms() == told
    assert len(told[2]) > 30


@needs_compiled
@pytest.mark.parametrize(("name", "expected"), [("_STRIDES", [1, 2, 6]), ("_first_word", id)])
def test_a_layout_that_is_not_the_known_one_is_not_trusted(unconfirmed, name, expected):
    with mock.patch.object(meta, name, expected):
        assert not meta.confirm_meta()
        assert fault_of(Net(paddle.log)).op == "log"


@needs_compiled
@pytest.mark.parametrize("moved", [{"offset": 0}, {"offset": 4}, {"allocation": 8}])
def test_an_address_that_is_not_where_it_is_looked_for_is_asked_for(unconfirmed, moved):
    """To follow the third would crash."""
    read = compiled.read_meta
    assert meta._find_place(meta._probe("float32")) is not None
    with mock.patch.object(compiled, "read_meta", lambda probe: meta.Meta(*read(probe))._replace(**moved)):
        assert meta._find_place(meta._probe("float32")) is None
        assert meta.confirm_meta()
    assert fault_of(Net(paddle.log)).op == "log"


@needs_compiled
def test_a_place_that_is_not_where_it_is_looked_for_is_asked_for(unconfirmed):
    with mock.patch.object(meta, "_CPU", meta._GPU):
        assert meta._find_place(meta._probe("float32")) is None
        assert meta.confirm_meta()
    assert place_key(batch()) == str(batch().place)
    assert fault_of(Net(paddle.log)).op == "log"


@needs_compiled
def test_without_a_way_to_slice_a_probe_the_address_is_asked_for(unconfirmed, monkeypatch):
    with monkeypatch.context() as patch:  # it must be back before `unconfirmed` probes again
        patch.delattr(type(batch().get_tensor()), "_slice")
        assert meta._find_place(meta._probe("float32")) is None
        assert meta.confirm_meta()
    assert choose.scan_now([batch(poison=np.nan)]).bad == {0: (1, 0, 0)}


def weights_with_gradients_of_every_form():
    weights = []
    for gradient in tensors_of_every_form():
        if size_of(gradient) and gradient.is_dense():
            weights.append(paddle.Tensor(value=gradient))
            weights[-1].stop_gradient = False
            weights[-1]._copy_gradient_from(gradient)
    return weights


@needs_compiled
def test_a_gradient_reads_the_same_through_its_weight():
    assert meta.confirm_meta()
    weights = [each for each in weights_with_gradients_of_every_form() if have_dense_gradients([each])]
    through, told = choose.scan_now(GradientsOf(weights)), choose.scan_now(gradients_of(weights))
    assert (through.peaks, through.kinds, through.bad) == (told.peaks, told.kinds, told.bad)
    assert len(told.bad) > 30


@needs_compiled
def test_a_gradient_that_is_absent_cleared_or_sparse_is_asked_for():
    assert meta.confirm_meta()
    model, table = Net(), paddle.nn.Embedding(3, 2, sparse=True)
    assert not have_dense_gradients(model.parameters())
    (model(batch()).sum() + table(paddle.to_tensor([1])).sum()).backward()
    assert have_dense_gradients(model.parameters())
    assert not have_dense_gradients([*model.parameters(), table.weight])
    model.last.weight.clear_gradient(False)
    assert not have_dense_gradients(model.parameters())


@needs_compiled
@pytest.mark.parametrize(
    "wrong",
    [mock.patch.object(meta.Shared, "is_safe_to_follow", False), mock.patch.object(meta, "gradient_of", paddle.clone)],
)
def test_a_gradient_that_is_not_where_it_is_looked_for_is_asked_for(unconfirmed, wrong):
    model = Net()
    model(batch()).sum().backward()
    with wrong:
        assert meta.confirm_meta()
    assert not have_dense_gradients(model.parameters())
    assert fault_of(Net(lambda h: (h * 0).sqrt())).phase == "backward"


@needs_compiled
@pytest.mark.parametrize(
    "edit",
    [
        lambda weight: weight.clear_gradient(False),
        paddle.Tensor.clear_gradient,
        lambda weight: weight.grad.detach().zero_(),
    ],
)
def test_a_gradient_that_is_gone_by_a_late_stop_is_reported_as_if_it_had_been_held(edit):
    def report():
        model = Net(lambda h: (h * 0).sqrt())
        with pytest.raises(nanwatch.NonFiniteError) as stop, nanwatch.attach(model, stop_at="update"):
            model(batch()).sum().backward()
            for weight in model.parameters():
                edit(weight)
            model(batch())
        fault = stop.value.fault
        return fault.phase, fault.op, fault.line, fault.device, fault.output, fault.notes, fault.state

    with mock.patch("nanwatch.framework.tensors.have_dense_gradients", return_value=False):
        held = report()
    assert report() == held
    assert held[:2] == ("backward", "sqrt")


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
    items, weights = inventory.trainable()
    expected = {name: id(weight) for name, weight in model.named_parameters() if not weight.stop_gradient}
    assert [(item.name, id(weight)) for item, weight in zip(items, weights)] == list(expected.items())
    assert len(items) == len(weights) == 81


@needs_compiled
def test_the_probes_use_up_no_name(unconfirmed):
    before = batch().name
    assert meta.confirm_meta()
    assert int(batch().name.rpartition("_")[2]) == int(before.rpartition("_")[2]) + 1


RECORDED = """
    import json, types, numpy as np, paddle, nanwatch
    from nanwatch.capture.tape import Held, HeldArray, Link, ancestors
    from nanwatch.core.trees import named_leaves
    from nanwatch.guard import lifecycle
    from tests.support import Apply, Net, adam, batch

    ours = nanwatch.__path__[0]

    def outputs(h):
        for value in (h, (h, None), (h * 2, h.T), [h * 3], (h.astype("int32"), (h * 4,)), (), h.astype("float64")):
            model.inner(value)
        return h

    def source(each):
        if type(each) is Link:
            return [each.entry.time - start, each.index, each.version, each.is_differentiable, each.value is None]
        return [each.tensor.shape, each.version] if type(each) is Held else "array"

    def entry(each):
        leaves = named_leaves(each.arguments, (Held, Link, HeldArray), "", 2)
        arguments = [[path, source(leaf)] for path, leaf in leaves]
        through = [code.co_name for code in each.entrance.codes if not code.co_filename.startswith(ours)]
        flags = [str(each.ambient.amp), each.ambient.gradients, each.ambient.random is None]
        flags += [each.is_call, each.is_finished, each.is_differentiable, each.is_released, each.generation]
        return [each.spec and each.spec.name, each.site.line, each.entrance.offset, through, flags, arguments]

    model, large = Net(outputs, norm=True), paddle.ones([200, 200])
    model.inner = Apply(lambda value: value)
    optimizer, found = adam(model), []
    nanwatch.attach(model)
    session = lifecycle.hooks().session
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
