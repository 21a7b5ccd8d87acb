"""Compares the audit's types with those of a real `auto_cast`. test_audit_types.py runs this on the plug-in device."""

import copy

import paddle
import pytest
from paddle import nn

import nanwatch
from tests.support import on_second_device
from tests.tools.test_audit import amplifying, rows

pytestmark = on_second_device

# The plug-in falls back to the CPU's kernels, and only these have one for float16.
PROBES = {
    "scale": lambda half: half * 2,
    "sum": lambda half: half.sum(),
    "transpose": lambda half: half.transpose([1, 0]),
    "concat of one type": lambda half: paddle.concat([half, half]),
    "concat of two types": lambda half: paddle.concat([half, rows()]),
    "add of two types": lambda half: paddle.add(half, rows()),
    "cast": lambda half: half.astype("float32"),
    "zeros_like": paddle.zeros_like,
}


class Probe(nn.Layer):
    def __init__(self, function, note):
        super().__init__()
        self.function = function
        self.note = note

    def forward(self, x):
        y = self.function(x.astype("float16"))
        self.note(y.dtype)
        return y


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("name", PROBES)
def test_an_op_gets_the_type_that_auto_cast_gives_it(name, level):
    types = []
    model = Probe(PROBES[name], lambda dtype: types.append(dtype))
    with paddle.amp.auto_cast(level=level):
        model(rows())
    nanwatch.audit(model, rows(), level=level)
    assert types[-1] == types[0]


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_the_printed_code_keeps_the_layer_in_float32(level):
    model = amplifying()
    result = nanwatch.audit(model, rows(), level=level)
    assert result.keep_float32 == ["1"]
    exec(result.code, {"paddle": paddle, "model": model})
    with paddle.amp.auto_cast(level=level):
        output = model[1]((rows() * 256).astype("float16"))
    assert (output.dtype, float(output.max())) == (paddle.float32, 4 * 256 * 300)
    assert (model[0].weight.dtype == paddle.float16) == (level == "O2")


def test_a_deep_copy_keeps_its_own_layer_in_float32():
    model = amplifying()
    exec(nanwatch.audit(model, rows()).code, {"paddle": paddle, "model": model})
    teacher = copy.deepcopy(model)
    model[1].weight.set_value(paddle.zeros([4, 4]))
    with paddle.amp.auto_cast():
        output = teacher[1]((rows() * 256).astype("float16"))
    assert (output.dtype, float(output.max())) == (paddle.float32, 4 * 256 * 300)


def test_the_black_list_has_the_names_that_auto_cast_knows():
    model = amplifying()
    result = nanwatch.audit(model, rows())
    with paddle.amp.auto_cast(custom_black_list=result.custom_black_list):
        assert float(model[1](model[0](rows())).max()) == 360_000
