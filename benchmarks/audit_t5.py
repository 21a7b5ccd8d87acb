"""An audit of the encoder of google/flan-t5-small, with its released weights.

It needs `pip install huggingface_hub safetensors sentencepiece`, and downloads about 300 MB.
"""

import numpy as np
import paddle
import paddle.nn.functional as F
from huggingface_hub import hf_hub_download
from paddle import nn
from safetensors.numpy import load_file
from sentencepiece import SentencePieceProcessor

import nanwatch

REPOSITORY = "google/flan-t5-small"
BLOCKS = 8
HEADS = 6
TEXTS = [
    "Translate English to German: The house is wonderful.",
    "Answer the question: what is the boiling point of water at sea level?",
    "Summarize: The committee met on Tuesday and agreed to postpone the vote until the budget has been published.",
]


def parameter(array):
    return paddle.create_parameter(array.shape, "float32", default_initializer=nn.initializer.Assign(array))


class Dense(nn.Layer):
    def __init__(self, weight):
        super().__init__()
        self.weight = parameter(np.ascontiguousarray(weight.T))

    def forward(self, x):
        return paddle.matmul(x, self.weight)


class Norm(nn.Layer):
    def __init__(self, weight):
        super().__init__()
        self.weight = parameter(weight)

    def forward(self, x):
        variance = x.astype("float32").pow(2).mean(-1, keepdim=True)
        return self.weight * (x * paddle.rsqrt(variance + 1e-6)).astype(self.weight.dtype)


class Block(nn.Layer):
    def __init__(self, weights, prefix):
        super().__init__()
        self.attention_norm = Norm(weights[f"{prefix}.0.layer_norm.weight"])
        for name in "qkvo":
            self.add_sublayer(name, Dense(weights[f"{prefix}.0.SelfAttention.{name}.weight"]))
        self.dense_norm = Norm(weights[f"{prefix}.1.layer_norm.weight"])
        for name in ("wi_0", "wi_1", "wo"):
            self.add_sublayer(name, Dense(weights[f"{prefix}.1.DenseReluDense.{name}.weight"]))

    def forward(self, x, bias):
        h = self.attention_norm(x)
        q, k, v = (layer(h).reshape([0, 0, HEADS, -1]).transpose([0, 2, 1, 3]) for layer in (self.q, self.k, self.v))
        attention = F.softmax(paddle.matmul(q, k, transpose_y=True) + bias)
        x = x + self.o(paddle.matmul(attention, v).transpose([0, 2, 1, 3]).flatten(2))
        h = self.dense_norm(x)
        return x + self.wo(F.gelu(self.wi_0(h), approximate=True) * self.wi_1(h))


def position_buckets(length):
    """Give each distance one of 16 buckets for its direction: 8 exact ones, and 8 that grow up to a distance of 128."""
    offsets = np.arange(length)[None, :] - np.arange(length)[:, None]
    distances = np.abs(offsets)
    far = 8 + (np.log(np.maximum(distances, 8) / 8) / np.log(128 / 8) * 8).astype("int64")
    return 16 * (offsets > 0) + np.where(distances < 8, distances, np.minimum(far, 15))


class Encoder(nn.Layer):
    def __init__(self, weights):
        super().__init__()
        self.words = parameter(weights["shared.weight"])
        self.positions = parameter(weights["encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"])
        self.block = nn.LayerList([Block(weights, f"encoder.block.{index}.layer") for index in range(BLOCKS)])
        self.norm = Norm(weights["encoder.final_layer_norm.weight"])

    def forward(self, ids):
        buckets = paddle.to_tensor(position_buckets(ids.shape[1]))
        bias = F.embedding(buckets, self.positions).transpose([2, 0, 1])
        x = F.embedding(ids, self.words)
        for block in self.block:
            x = block(x, bias)
        return self.norm(x)


def main():
    model = Encoder(load_file(hf_hub_download(REPOSITORY, "model.safetensors")))
    model.eval()
    tokenizer = SentencePieceProcessor(hf_hub_download(REPOSITORY, "spiece.model"))
    for text in TEXTS:
        ids = paddle.to_tensor([[*tokenizer.encode(text), tokenizer.eos_id()]])
        print(text)
        for dtype, level in [("float16", "O1"), ("float16", "O2"), ("bfloat16", "O1")]:
            result = nanwatch.audit(model, ids, dtype=dtype, level=level)
            overflows = [f"{each.op} in {each.layer} at {each.peak:,.0f}" for each in result.overflows]
            print(f"    {dtype} {level}: {overflows}, error {result.error:.2g}")
            if result.fixed_error is not None:
                print(f"        with {result.keep_float32} in float32, error {result.fixed_error:.2g}")
