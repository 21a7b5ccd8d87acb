"""Truncated BPTT carries a ReLU RNN's state from batch to batch; the state grows each step until it overflows. A
LayerNorm after it keeps the loss level meanwhile. True origin: the unbounded state, over all earlier steps. Fix:
tanh, or reset the state.
Modelled on https://github.com/ageron/handson-ml2/issues/32 (which shows the growth; ReLU stands in for its cause)"""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

EXPECT = {"phase": "forward", "layer": "norm", "op": ["layer_norm"], "step": 31}
CAUSE = ["carried_state"]


class CharModel(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, 6)
        self.rnn = nn.SimpleRNN(6, 6, activation="relu", weight_hh_attr=nn.initializer.Assign(1.2 * np.eye(6) + 0.02))
        self.norm = nn.LayerNorm(6)
        self.head = nn.Linear(6, 7)

    def forward(self, tokens, state):
        out, state = self.rnn(self.embed(tokens), state)
        out = self.norm(out)  # <- culprit
        return self.head(out), state


def build():
    paddle.seed(0)
    np.random.seed(0)
    model = CharModel()
    return model, paddle.optimizer.SGD(1e-3, parameters=model.parameters())


def train(model, optimizer):
    state = paddle.zeros([1, 3, 6])
    rng = np.random.RandomState(0)
    losses = []
    for _ in range(50):
        text = paddle.to_tensor(rng.randint(0, 7, (3, 11)))
        logits, state = model(text[:, :-1], state.detach())
        loss = F.cross_entropy(logits, text[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    return losses
