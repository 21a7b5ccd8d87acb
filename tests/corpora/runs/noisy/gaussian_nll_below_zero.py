"""A regressor predicts a mean and a log variance. Its loss falls through zero and spikes when overconfident."""

import numpy as np
import paddle

from tests.corpora.runs.parts import batches, mlp, predict, r_squared, smooth_function, update


def train(attach):
    paddle.seed(29)
    rng = np.random.default_rng(29)
    x, y, test_x, test_y = smooth_function(rng)
    model = mlp(rng, [8, 48, 48, 2])
    optimizer = paddle.optimizer.Adam(0.01, parameters=model.parameters())
    attach(model, optimizer)
    for _, inputs, targets in batches(rng, x, y, 16, 900):
        mean, log_variance = model(inputs).split(2, axis=1)
        loss = (log_variance + (targets - mean) ** 2 * paddle.exp(-log_variance)).mean() / 2
        update(loss, optimizer)
    return r_squared(predict(model, test_x)[:, :1], test_y)
