"""Two task gradients are combined by hand, one projected off the other, and written to .grad. At step 4 the second
task has no labelled sample, so the projection is 0 / 0. Every loss and every backward is finite; Adam then
spreads the NaN. Two backward calls per iteration, so the bad update follows call 9.
Modelled on https://github.com/WeiChengTseng/Pytorch-PCGrad/issues/7"""

import numpy as np
import paddle
from paddle import nn

EXPECT = {"phase": ["optimizer", "backward"], "layer": None, "op": ["divide"], "step": 9, "intact": True}


def flat_gradient(loss, model):
    model.clear_gradients()
    loss.backward(retain_graph=True)
    return paddle.concat([p.grad.flatten() for p in model.parameters()])


def build():
    paddle.seed(0)
    np.random.seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    return model, paddle.optimizer.Adam(0.01, parameters=model.parameters())


def train(model, optimizer):
    rng = np.random.RandomState(0)
    losses = []
    for step in range(7):
        x = paddle.to_tensor(rng.randn(8, 4).astype("float32"))
        labelled = paddle.full([8], 0.0 if step == 4 else 1.0)
        error = (model(x) - x[:, :2]) ** 2
        main, extra = error[:, 0].mean(), (error[:, 1] * labelled).mean()
        g1, g2 = flat_gradient(main, model), flat_gradient(extra, model)
        overlap = (g1 * g2).sum().clip(max=0) / (g2 * g2).sum()  # <- culprit
        merged = g1 - overlap * g2 + g2
        for p, piece in zip(model.parameters(), merged.split([int(p.size) for p in model.parameters()])):
            paddle.assign(piece.reshape(p.shape), p.grad)
        optimizer.step()
        losses.append(float(main + extra))
    return losses
