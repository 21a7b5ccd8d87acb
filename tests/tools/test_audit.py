"""`audit` on the CPU. test_audit_types.py compares its types with those of a real `auto_cast`."""

import collections
import copy
import json
import math

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from paddle.distributed.fleet.utils import recompute

import nanwatch
from nanwatch.auditing import rounding
from nanwatch.auditing.data import AuditData
from nanwatch.auditing.fix import fix_code
from nanwatch.core.plain import from_plain
from tests.support import state


def linear(weight, width=4):
    """Return a layer that multiplies by `weight`."""
    layer = nn.Linear(width, width, bias_attr=False)
    layer.weight.set_value(np.eye(width, dtype="float32") * weight)
    return layer


class Then(nn.Layer):
    """Applies a function to the output of a linear layer, which is in half precision."""

    def __init__(self, function, weight=1):
        super().__init__()
        self.first = linear(weight)
        self.function = function

    def forward(self, x, *rest):
        return self.function(self.first(x), *rest)


class RmsNorm(nn.Layer):
    def __init__(self, upcasts=False):
        super().__init__()
        self.upcasts = upcasts

    def forward(self, x):
        wide = x
        if self.upcasts:
            wide = x.astype("float32")
        return (wide * paddle.rsqrt(wide.pow(2).mean(-1, keepdim=True))).astype(x.dtype)


class Square(nn.Layer):
    def forward(self, x):
        return x * x / 1000


def rows():
    return paddle.to_tensor([[1.0, 2, 3, 4], [4, 1, 2, 2]])


def amplifying():
    return nn.Sequential(linear(300), linear(300), nn.LayerNorm(4), linear(1))


def found(result):
    return [(each.op, each.layer, each.phase) for each in result.overflows]


def test_rounding_equals_numpys_for_float16_and_ties_go_to_even_in_bfloat16():
    values = np.random.RandomState(0).randint(0, 2**32, 500_000, dtype="uint32").view("float32")
    values = np.concatenate([values, np.float32([65519.9, 65520, 2**-25, 3 * 2**-25, -1e-12, 2049, 2051, np.inf])])
    with np.errstate(all="ignore"):
        expected = values.astype("float16").astype("float32")
    rounding.round_in_place(values, "float16")
    rounding.overflow_in_place(values, "float16")
    np.testing.assert_array_equal(values, expected)

    values = np.float32([257, 259, 1.007, np.nan, -np.inf])
    rounding.round_in_place(values, "bfloat16")
    np.testing.assert_array_equal(values, [256, 260, 1.0078125, np.nan, -np.inf])


def test_it_names_the_op_and_gives_each_layers_headroom():
    result = nanwatch.audit(amplifying(), rows())
    assert found(result) == [("matmul", "1", "forward")]
    assert (result.overflows[0].peak, result.overflows[0].file) == (360_000, __file__)
    assert (result.headroom["0"], result.headroom["1"]) == (65504 / 1200, 65504 / 360_000)
    assert (result.error, result.keep_float32) == (math.inf, ["1"])
    assert 0 < result.fixed_error < 1e-3
    assert "no bound" in str(result)
    assert nanwatch.audit(amplifying(), rows(), dtype="bfloat16").is_safe


@pytest.mark.parametrize(("value", "is_safe"), [(65519, True), (65520, False)])
def test_the_range_ends_where_rounding_gives_inf(value, is_safe):
    assert nanwatch.audit(linear(1), paddle.full([1, 4], value), loss=lambda y: y.detach().max()).is_safe == is_safe


def test_the_peak_covers_the_input_and_the_result():
    assert nanwatch.audit(linear(2), paddle.full([1, 4], 2.0**17)).overflows[0].peak == 2**18


def test_one_pass_finds_overflows_that_the_first_would_hide():
    result = nanwatch.audit(nn.Sequential(*amplifying(), *amplifying()), rows())
    assert [each.layer for each in result.overflows] == result.keep_float32 == ["1", "5"]


def test_an_overflow_that_ends_in_zeros_is_found_at_o2_only():
    model = nn.Sequential(linear(300), RmsNorm())
    result = nanwatch.audit(model, rows(), level="O2")
    assert found(result) == [("pow", "1", "forward")]
    assert (result.overflows[0].swallowed_by, result.error) == ("rsqrt", 1)
    assert (result.keep_float32, result.custom_black_list) == (["1"], ["pow"])
    assert nanwatch.audit(model, rows(), level="O1").is_safe
    assert nanwatch.audit(nn.Sequential(linear(300), RmsNorm(upcasts=True)), rows(), level="O2").is_safe


@pytest.mark.filterwarnings("ignore:.*amp_guard")
def test_a_black_list_around_the_audit_counts():
    with paddle.amp.auto_cast(custom_black_list=["pow"]):
        assert nanwatch.audit(nn.Sequential(linear(300), RmsNorm()), rows(), level="O2").is_safe


def test_the_printed_code_makes_the_next_audit_safe_whatever_the_layers_are_called():
    model = nn.Sequential(("a", linear(300)), ("'\"]<b>\n", linear(300)), ("c", nn.LayerNorm(4)))
    result = nanwatch.audit(model, rows())
    assert result.code in str(result)
    exec(result.code, {"paddle": paddle, "model": model})
    assert nanwatch.audit(model, rows()).is_safe


@pytest.mark.parametrize("times", [1, 2])
def test_after_the_printed_code_a_deep_copy_runs_its_own_weights(times):
    model = nn.Sequential(linear(300), linear(300))
    before = state(model)
    code = nanwatch.audit(model, rows(), loss=lambda y: y.detach().max()).code
    for _ in range(times):
        exec(code, {"paddle": paddle, "model": model})
    assert state(model) == before

    teacher = copy.deepcopy(model)
    model[1].weight.set_value(paddle.zeros([4, 4]))
    output = teacher(rows())
    output.sum().backward()
    assert float(output.max()) == 360_000
    assert teacher[1].weight.grad is not None
    assert model[1].weight.grad is None
    assert nanwatch.audit(teacher, rows(), loss=lambda y: y.detach().max()).is_safe


def test_the_search_drops_a_layer_that_is_not_needed():
    """Once layer 1 gives float32, layer 2 follows it."""
    model = nn.Sequential(linear(300), Square(), Square(), nn.LayerNorm(4))
    result = nanwatch.audit(model, rows())
    assert ([each.layer for each in result.overflows], result.keep_float32) == (["1", "2"], ["1"])


def test_an_op_of_the_model_itself_is_fixed_through_the_layer_that_feeds_it():
    result = nanwatch.audit(Then(lambda y: F.normalize((y + 1).abs() ** 9)), rows(), level="O2")
    assert (result.overflows[0].layer, result.keep_float32) == ("", ["first"])


def test_no_fix_is_claimed_for_a_cast_that_the_model_makes():
    result = nanwatch.audit(Then(lambda y: (y.astype("float32") * 33333).astype("float16")), rows())
    assert found(result) == [("cast", "", "forward")]
    assert (result.keep_float32, result.custom_black_list, result.code) == ([], [], "")


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize(("factor", "scale"), [(100, 64), (1e-9, 2.0**43), (2e4, 0.5)])
def test_the_loss_scale_is_the_largest_that_fits(factor, scale, level):
    """The weight's gradient is 6 times the factor. At 1e-9, all of it vanishes without a scale."""
    model = nn.Linear(4, 1, bias_attr=False)
    result = nanwatch.audit(model, paddle.ones([6, 4]), loss=lambda y: y.astype("float32").sum() * factor, level=level)
    assert result.max_loss_scale == scale
    assert found(result) == [("matmul", "", "backward")] * (scale < 1)


def test_recompute_changes_no_figure():
    block = nn.Sequential(linear(30), linear(30))
    plain = Then(block)
    again = Then(lambda y: recompute(block, y, preserve_rng_state=False))
    again.block = block
    scales = [nanwatch.audit(each, rows(), loss=paddle.mean).max_loss_scale for each in (plain, again)]
    assert scales == [64, 64]


class Slope(nn.Layer):
    """Returns a loss that holds the derivative of a network by its input, as a gradient penalty does."""

    def __init__(self, net, loss):
        super().__init__()
        self.net = net
        self.loss = loss

    def forward(self, x):
        x = x.detach()
        x.stop_gradient = False
        (slope,) = paddle.grad(self.net(x), x, create_graph=True)
        return self.loss(slope)


def test_the_fix_covers_the_gradients_of_a_second_derivative():
    """The backward of tanh reads tanh's result, so that result gets a gradient that does not come from layer 2."""
    model = Slope(nn.Sequential(linear(1), nn.Tanh(), linear(1)), lambda slope: slope.sum() * 1e5)
    x = paddle.full([8, 4], 0.5)
    result = nanwatch.audit(model, x, level="O2")
    model(x).backward()
    too_large = [name for name in ("0", "2") if float(model.net[name].weight.grad.abs().max()) > 65504]
    assert too_large == ["0", "2"]
    assert {"net.0", "net.2"} <= set(result.keep_float32)


def test_the_gradient_of_a_gradient_is_in_half_precision_too():
    """It is 300 * 300 after layer 0. The small weight of layer 1 keeps all other values in range."""
    net = nn.Sequential(linear(300), linear(1e-3))
    net[1].weight.stop_gradient = True
    result = nanwatch.audit(Slope(net, lambda slope: slope.sum() * 300), paddle.ones([1, 4]))
    assert (result.is_safe, result.max_loss_scale) == (False, 0.5)
    assert result.overflows[0].peak == 90_000


def test_a_result_of_paddle_grad_has_the_type_of_its_input():
    model = Then(lambda y: paddle.grad((y * 300).sum(), y, create_graph=True)[0].square().detach())
    assert found(nanwatch.audit(model, rows(), level="O2")) == [("square", "", "forward")]


def test_an_epsilon_that_vanishes_is_found():
    model = Then(lambda y: y / (y.abs() + 1e-12))
    result = nanwatch.audit(model, paddle.zeros([1, 4]), loss=lambda y: y.detach().sum())
    assert [(each.op, each.kind, each.in_float32) for each in result.overflows] == [("divide", "invalid", False)]


KEEP = [[1.0, 1, 0, 0], [1, 0, 0, 0]]
MASKS = {
    "added": lambda y, keep: y + ((1 - keep) * -1e9).astype(y.dtype),
    "subtracted": lambda y, keep: y - (1 - keep.astype(y.dtype)) * 1e9,
    "filled": lambda y, keep: paddle.where(keep > 0, y, paddle.full_like(y, -1e9)),
    "infinite": lambda y, keep: paddle.where(keep > 0, y, paddle.full_like(y, -math.inf)),
    "log": lambda y, keep: y + paddle.log(keep),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_is_no_overflow_but_a_fully_masked_row_is_found(name):
    model = Then(lambda y, keep: F.softmax(MASKS[name](y, keep)))
    result = nanwatch.audit(model, rows(), paddle.to_tensor(KEEP), level="O2")
    assert (found(result), result.error < 1e-3) == ([], True)
    result = nanwatch.audit(model, rows(), paddle.to_tensor([KEEP[0], [0, 0, 0, 0]]), level="O2")
    assert found(result) == [("softmax", "", "forward")]
    assert result.overflows[0].in_float32 == (name in ("infinite", "log"))


def test_a_mask_times_zero_is_found():
    model = Then(lambda y, keep: F.softmax(y + paddle.full_like(y, -1e9) * (1 - keep).astype(y.dtype)))
    result = nanwatch.audit(model, rows(), paddle.to_tensor(KEEP))
    assert [(each.op, each.kind) for each in result.overflows] == [("multiply", "mask")]


@pytest.mark.parametrize("function", [lambda y: y / paddle.full_like(y, 1e6), lambda y: paddle.full_like(y, 1e6) + y])
def test_a_large_constant_that_is_used_as_a_number_is_no_mask(function):
    assert found(nanwatch.audit(Then(function), rows()))[0] == ("full_like", "", "forward")


def test_float32_lists_what_is_made_and_what_is_swallowed():
    model = Then(lambda y: (F.relu(-paddle.exp(y * 100)), paddle.sqrt(-y)))
    result = nanwatch.audit(model, rows(), dtype="float32")
    assert [(each.op, each.swallowed_by) for each in result.overflows] == [("exp", "relu"), ("sqrt", None)]
    result = nanwatch.audit(Then(paddle.sqrt), paddle.zeros([1, 4]), loss=paddle.sum, dtype="float32")
    assert found(result) == [("sqrt", "", "backward")]


def test_nan_in_the_batch_is_not_blamed_on_the_type():
    result = nanwatch.audit(linear(1), paddle.full([1, 4], math.nan))
    assert [(each.kind, each.in_float32) for each in result.overflows] == [("given", True)]


def test_a_model_without_weights_or_float_outputs():
    class Program(nn.Layer):
        def forward(self, x):
            return paddle._C_ops.matmul(x, x, False, True).argmax(-1)

    result = nanwatch.audit(Program(), rows() * 100)
    assert (found(result), result.error, result.max_loss_scale) == ([("matmul", "", "forward")], None, None)
    assert "matmul_v2" in result.custom_black_list


MODELS = {
    "ResNet-18": lambda: (paddle.vision.models.resnet18(num_classes=5), paddle.randn([4, 3, 48, 48])),
    "transformer": lambda: (
        nn.Transformer(32, 4, 1, 1, 64),
        paddle.randn([2, 7, 32]),
        paddle.randn([2, 5, 32]),
        paddle.tril(paddle.ones([7, 7])).astype("bool"),
        nn.Transformer.generate_square_subsequent_mask(None, 5),
    ),
    "LSTM": lambda: (
        nn.Sequential(nn.Embedding(9, 8, sparse=True), nn.Linear(8, 8), nn.LSTM(8, 8)),
        paddle.eye(3, dtype="int64"),
    ),
}


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("name", MODELS)
def test_a_healthy_model_is_safe(name, level):
    paddle.seed(0)
    result = nanwatch.audit(*MODELS[name](), level=level)
    assert found(result) == []
    assert (0 < result.error < 0.05, result.max_loss_scale > 1) == (True, True)


class Restless(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Dropout(), nn.Linear(4, 4), nn.BatchNorm1D(4), *amplifying())
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        with paddle.no_grad():
            self.body[1].weight.scale_(0.5)
        return self.body(x.scale_(2))


def test_a_watched_run_is_the_same_with_audits_in_it():
    def train(audits):
        paddle.seed(0)
        model = Restless()
        optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
        with nanwatch.attach(model) as watch:
            for level in ("O1", "O2"):
                x = paddle.randn([8, 4])
                loss = model(x).std()
                if audits:
                    assert not nanwatch.audit(model, x, loss=paddle.std, level=level).is_safe
                loss.backward()
                optimizer.step()
        return state(model), x.tolist(), model.calls, watch.step, watch.faults, "forward" in vars(model.body[4])

    assert train(audits=True) == train(audits=False)


def test_the_result_as_data_and_as_a_page(tmp_path):
    model = nn.Sequential(("<b>", linear(300)), ("<script>", linear(300)), ("c", nn.LayerNorm(4)))
    result = nanwatch.audit(model, rows())
    assert from_plain(nanwatch.Audit, json.loads(json.dumps(result.to_dict(), allow_nan=False))) == result
    result.to_html(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    assert (page.count("<rect"), "<script>" in page, "&lt;script&gt;" in page) == (2, False, True)


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"dtype": "fp16"}, ValueError, "dtype must be one of"),
        ({"level": "O3"}, ValueError, "level must be one of"),
        ({"loss": 3}, TypeError, "loss must be a function"),
        ({"loss": lambda y: 3}, TypeError, "loss must return a tensor"),
    ],
)
def test_wrong_keywords(keywords, error, words):
    with pytest.raises(error, match=words):
        nanwatch.audit(linear(1), rows(), **keywords)


def test_wrong_models():
    with pytest.raises(TypeError, match="must be a paddle"):
        nanwatch.audit(F.relu, rows())
    model = linear(1)
    model.to(dtype="float16")
    with pytest.raises(ValueError, match="weight is float16"):
        nanwatch.audit(model, rows())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_compare_points_to_the_audit(dtype):
    with pytest.raises(ValueError, match=f"nanwatch run --audit {dtype}"):
        nanwatch.compare(linear(1), rows(), against=dtype)


def test_a_cast_with_to_counts_like_one_with_astype():
    """Paddle 2.6 changes the tensor itself."""
    x = paddle.full([2, 4], 300.0)
    assert nanwatch.audit(Then(lambda y: y.to("float32").square()), x, level="O2").is_safe
    narrowed = nanwatch.audit(Then(lambda y: y.astype("float32").to("float16").square()), x, level="O2")
    assert narrowed.overflows[0].op == "square"


def test_a_weight_that_forward_casts_with_to_is_left_as_it_was():
    model = Then(lambda y: y @ model.first.weight.to(y.dtype), weight=1 / 3)
    before = state(model)
    nanwatch.audit(model, paddle.ones([2, 4]))
    assert state(model) == before


class CachingSquare(nn.Layer):
    def forward(self, pair, cache, history):
        cache["key"] = pair.x
        history.append(pair.x)
        return pair.x * cache[0][0] / 1000


class Cached(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first = linear(100)
        self.square = CachingSquare()

    def forward(self, x):
        hidden = self.first(x)
        cache = collections.defaultdict(list, {0: [hidden], "name": "text"})
        history = []
        output = self.square(collections.namedtuple("Pair", "x y")(hidden, None), cache, history=history)
        return output + cache["key"] + history[0]


def test_a_layer_that_is_kept_in_float32_still_fills_its_callers_containers():
    model = Cached()
    expected = model(rows()).numpy()
    result = nanwatch.audit(model, rows())
    assert result.keep_float32 == ["square"]
    exec(result.code, {"paddle": paddle, "model": model})
    np.testing.assert_array_equal(model(rows()).numpy(), expected)


def test_a_fix_that_the_model_refuses_is_no_answer():
    class Picky(Square):
        def forward(self, x):
            if "forward" in vars(self):
                raise RuntimeError("not like this")
            return super().forward(x)

    result = nanwatch.audit(nn.Sequential(linear(100), Picky()), rows())
    assert (found(result)[0], result.keep_float32) == (("multiply", "1", "forward"), [])
    assert result.custom_black_list
    assert "One fix that was tried ended with RuntimeError: not like this" in result.notes


def test_the_fix_leaves_a_callers_list_and_tuple_as_they_were():
    class Sizes(tuple):
        pass

    class Reader(nn.Layer):
        def forward(self, tables, sizes):
            tables.append(tables[0].dtype)
            return sizes

    model = nn.Sequential(Reader())
    exec(fix_code(AuditData("float16", "O1", keep_float32=["0"])), {"paddle": paddle, "model": model})
    half = rows().astype("float16")
    tables = [half]
    sizes = Sizes([1, 2])
    assert model[0](tables, sizes) is sizes
    assert tables[0] is half
    assert tables[1] == paddle.float32


def test_the_output_of_a_linear_with_a_bias_has_the_type_that_it_has_on_a_gpu():
    """From Paddle 3.3 a GPU runs one op, and casts the bias. Before that, adding the bias gives float32."""
    model = nn.Sequential(nn.Linear(4, 4), Square())
    model[0].weight.set_value(paddle.eye(4) * 100)
    model.eval()
    is_one_op = "linear_v2" in paddle.amp.white_list()["float16"]["O1"]
    assert nanwatch.audit(model, rows()).is_safe != is_one_op
