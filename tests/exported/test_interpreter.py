"""An exported model gives the Executor's result when it is run op by op.

`ALL_VISION_MODELS=1` adds one model of each family in `paddle.vision.models`.
"""

import os

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

from nanwatch.framework.exported.files import ModelFile
from nanwatch.framework.exported.kernels import kernel_of
from nanwatch.framework.exported.layer import checked_outputs
from nanwatch.framework.exported.program import CannotInterpret
from nanwatch.framework.exported.tested_ops import TESTED_OPS
from tests.exported.models import SAMPLE, After, export, needs_paddle_3, rows

pytestmark = needs_paddle_3

FAMILIES = """
    LeNet alexnet densenet121 googlenet inception_v3 mobilenet_v1 mobilenet_v2 mobilenet_v3_small resnet18
    resnext50_32x4d wide_resnet50_2 shufflenet_v2_swish squeezenet1_1 vgg11
""".split()  # noqa: SIM905
IMAGE_SHAPES = {"LeNet": (1, 28, 28), "inception_v3": (3, 299, 299)}

UNARY = """
    abs acos asin atan ceil cos cosh erf exp expm1 floor isfinite isinf isnan log log10 log1p log2 reciprocal round
    rsqrt sign sin sinh sqrt square tan tanh sum mean max min prod logsumexp argmax argmin argsort cumsum tril triu
    nonzero zeros_like flatten assign numel shape
""".split()  # noqa: SIM905
ACTIVATIONS = """
    relu relu6 gelu silu swish mish elu selu celu sigmoid hardsigmoid hardswish hardtanh leaky_relu softplus softsign
    softmax log_softmax log_sigmoid normalize
""".split()  # noqa: SIM905
BINARY = """
    add subtract multiply divide pow maximum minimum remainder floor_divide equal not_equal less_than less_equal
    greater_than greater_equal expand_as atan2
""".split()  # noqa: SIM905


def random(*shape):
    return np.random.RandomState(0).uniform(0.1, 0.9, shape).astype("float32")


def assert_same_as_executor(model, *inputs):
    prefix = export(model, *inputs)
    file = ModelFile(f"{prefix}.json", f"{prefix}.pdiparams")
    outputs = checked_outputs(file, inputs)
    for output, expected in zip(outputs, file.execute(inputs)):
        np.testing.assert_array_equal(output, expected)
    return file.program


class ManyOps(nn.Layer):
    def __init__(self):
        super().__init__()
        self.for_images = nn.LayerList(
            [
                nn.Conv2D(4, 4, 3),
                nn.Conv2D(4, 4, 3, groups=4),
                nn.Conv2DTranspose(4, 4, 2),
                nn.BatchNorm2D(4),
                nn.GroupNorm(2, 4),
                nn.InstanceNorm2D(4),
                nn.LayerNorm(6),
                nn.MaxPool2D(2),
                nn.PReLU(),
                nn.Dropout(),
                nn.Pad2D(1),
                nn.PixelShuffle(2),
                nn.Upsample(scale_factor=2),
                nn.Upsample(scale_factor=2, mode="bilinear"),
            ]
        )
        self.embedding = nn.Embedding(4, 3)
        self.lstm = nn.LSTM(4, 3, direction="bidirect")

    def forward(self, x, image, ids):
        y = x.flip([0])
        is_large = x > 0.5
        written = x * 1
        written[0] = 2.0
        written[1] = y[1]
        results = [layer(image) for layer in self.for_images]
        results += [getattr(paddle, name)(x) for name in UNARY]
        results += [getattr(F, name)(x) for name in ACTIVATIONS]
        results += [getattr(paddle, name)(x, y) for name in BINARY]
        results += [*x.split(2, 1), *x.split([1, 3], 1), *x.unbind(1), *x.unstack(1), *x.topk(2)]
        results += paddle.meshgrid(x[0], y[0])
        return [
            *results,
            written,
            self.embedding(ids),
            self.lstm(x.unsqueeze(0))[0].squeeze(0),
            x @ y.T,
            x**2,
            paddle.bmm(image[0], image[0]),
            paddle.einsum("ij,kj->ik", x, y),
            paddle.add_n([x, y]),
            paddle.concat([x, y]).reshape([-1, 2]).tile([1, 2]),
            paddle.stack([x, y]).clip(0.2, 0.7).roll(1),
            x[:, ::2],
            x[:1].expand([5, 4]),
            x + paddle.to_tensor([1.0, 2.0, 3.0, 4.0]),
            paddle.arange(paddle.shape(x)[0]).astype("float32"),
            paddle.full(paddle.shape(x), 3.0),
            paddle.where(is_large, x, y),
            x.masked_fill(is_large, 0.0),
            x.masked_select(is_large),
            paddle.logical_or(paddle.logical_and(is_large, y > 0.5), paddle.logical_not(is_large)),
            (is_large & ~is_large) | is_large,
            is_large.any(),
            is_large.all(),
            paddle.gather(x, ids[0]),
            paddle.gather_nd(x, ids),
            paddle.index_select(x, ids[0]),
            paddle.take_along_axis(x, ids, 1, broadcast=False),
            paddle.scatter(x, ids[0], y[:2]),
            F.one_hot(ids, 4),
            F.grid_sample(image, image[:, :, :, :2]),
        ]


def test_each_op_that_is_not_rehearsed():
    program = assert_same_as_executor(ManyOps(), random(3, 4), random(1, 4, 6, 6), np.array([[0, 1], [2, 1], [1, 0]]))
    kernels = {kernel_of(instruction) for instruction in program.instructions}
    assert kernels >= TESTED_OPS


class Loops(nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        if x.sum() > 0:
            x = self.linear(x)
        else:
            x = x * 2
        steps = []
        count = paddle.zeros([1], "int64")
        while count < x.shape[0]:
            x = paddle.tanh(x)
            steps.append(x)
            count += 1
        last = steps.pop()
        return paddle.stack(steps), steps[0], last


MODELS = {
    "transformer": lambda: (nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16), 2), random(2, 5, 8)),
    "cell in a loop": lambda: (nn.RNN(nn.GRUCell(8, 4)), random(2, 5, 8)),
    "first branch": lambda: (Loops(), random(3, 4)),
    "second branch": lambda: (Loops(), -random(3, 4)),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model(name):
    assert_same_as_executor(*MODELS[name]())


@pytest.mark.parametrize("name", FAMILIES)
def test_a_vision_model(name):
    if name != "LeNet" and not os.environ.get("ALL_VISION_MODELS"):
        pytest.skip("slow: set ALL_VISION_MODELS=1")
    assert_same_as_executor(getattr(paddle.vision.models, name)(), random(1, *IMAGE_SHAPES.get(name, (3, 224, 224))))


@pytest.mark.parametrize("sign", [1, -1])
def test_a_file_of_paddle_2_gives_what_paddle_2_gave(sign):
    file = ModelFile(f"{SAMPLE}.pdmodel", f"{SAMPLE}.pdiparams")
    recorded = np.load(SAMPLE.with_name("results.npz"))
    (output,) = checked_outputs(file, [recorded["x"] * sign, recorded["turns"]])
    np.testing.assert_allclose(output, recorded[f"output_{sign}"], rtol=1e-5)


def test_a_result_that_the_executor_does_not_give_is_not_believed():
    prefix = export(After(F.leaky_relu))
    file = ModelFile(f"{prefix}.json", f"{prefix}.pdiparams")
    (activation,) = [each for each in file.program.instructions if each.name == "leaky_relu"]
    activation.attributes["negative_slope"] = 0.5
    with pytest.raises(CannotInterpret, match="result was different"):
        checked_outputs(file, [rows()])


def test_an_op_that_reads_a_file_is_refused():
    prefix = export(After(lambda y: y + paddle.vision.ops.read_file("secret").astype("float32").sum()))
    with pytest.raises(CannotInterpret, match="read_file"):
        ModelFile(f"{prefix}.json", f"{prefix}.pdiparams")
