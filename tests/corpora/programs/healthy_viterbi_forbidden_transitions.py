"""Healthy: a tagger decodes in eval() with forbidden transitions at -inf, and keeps the last score table on the
layer for inspection."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

EXPECT = None
STEPS = 6


class Tagger(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embed, self.emit = nn.Embedding(10, 6), nn.Linear(6, 3)
        self.register_buffer("allowed", paddle.to_tensor([[0, 0, -np.inf], [0, 0, 0], [0, 0, 0]], dtype="float32"))
        self.register_buffer("start", paddle.to_tensor([0, 0, -np.inf], dtype="float32"))
        self.last_table = None

    def forward(self, words, tags=None):
        scores = self.emit(self.embed(words))
        if tags is not None:
            return F.cross_entropy(scores, tags)
        table, back = [scores[:, 0] + self.start], []
        for t in range(1, words.shape[1]):
            paths = table[-1][:, :, None] + self.allowed
            table.append(paths.max(axis=1) + scores[:, t])
            back.append(paths.argmax(axis=1))
        self.last_table = paddle.stack(table, axis=1)
        return table[-1].max(axis=1), paddle.stack(back, axis=1)


def build():
    paddle.seed(0)
    np.random.seed(0)
    model = Tagger()
    return model, paddle.optimizer.Adam(1e-2, parameters=model.parameters())


def train(model, optimizer):
    rng = np.random.RandomState(0)
    losses = []
    for step in range(6):
        words = paddle.to_tensor(rng.randint(0, 10, (3, 5)))
        if step % 2:
            model.eval()
            with paddle.no_grad():
                losses.append(float(model(words)[0].mean()))
            model.train()
        loss = model(words, words % 2)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    return losses
