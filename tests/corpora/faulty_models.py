"""Whole models that go wrong in training, each with the kinds of cause that are right for it, model-labelled.

Each function builds a model, and returns it with its loss for a batch `x` of shape [8, 6] at a step. Where a line is
marked as the culprit, the report must name it.
"""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

FAULTY_MODELS = {}
T = paddle.to_tensor
ZEROS = nn.initializer.Constant(0.0)


def faulty_model(*kinds, optimizer=lambda weights: paddle.optimizer.SGD(0.01, parameters=weights)):
    """Add a model to the corpus, with the kinds of cause that are right for it."""

    def register(build):
        FAULTY_MODELS[build.__name__] = build, kinds, optimizer
        return build

    return register


def train(name, watching):
    """Train a model of the corpus inside the context `watching(model, optimizer)`."""
    build, _, make_optimizer = FAULTY_MODELS[name]
    paddle.seed(0)
    random = np.random.RandomState(0)
    model, loss = build(random)
    optimizer = make_optimizer(model.parameters())
    with watching(model, optimizer):
        for step in range(200):
            loss(random.randn(8, 6).astype("float32"), step).backward()
            optimizer.step()
            optimizer.clear_grad()


def mlp(width=4, last=None, **head):
    layers = [nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, width, **head)]
    if last is not None:
        layers.append(last)
    return nn.Sequential(*layers)


def sgd(rate):
    return lambda weights: paddle.optimizer.SGD(rate, parameters=weights)


def adam(rate):
    return lambda weights: paddle.optimizer.Adam(rate, parameters=weights)


@faulty_model("divergence", optimizer=sgd(0.5))
def vae_at_a_high_rate(random):
    model = nn.LayerList([mlp(8), nn.Linear(4, 6)])

    def loss(x, step):
        mean, log_variance = model[0](T(x)).chunk(2, 1)
        decoded = model[1](mean + paddle.randn([8, 4]) * (0.5 * log_variance).exp())
        return (decoded - T(x)).square().sum(1).mean() + (mean**2 + log_variance.exp() - log_variance).sum(1).mean()

    return model, loss


@faulty_model("divergence", optimizer=lambda weights: paddle.optimizer.Momentum(0.3, 0.99, parameters=weights))
def momentum_too_high(random):
    model = mlp(6)
    return model, lambda x, step: F.mse_loss(model(T(x)), T(3 * x))


@faulty_model("rounding", "divergence", optimizer=adam(0.1))
def discriminator_that_wins(random):
    model = mlp(1, nn.Sigmoid())

    def loss(x, step):
        real, fake = model(T(x + 3)), model(T(x - 3))
        return -(real.log() + (1 - fake).log()).mean() + 0.1 * (1 - real).log().mean()

    return model, loss


@faulty_model("batch")
def triplet_with_a_duplicate(random):
    model = mlp()

    def loss(x, step):
        positive = x + 0.1 * random.randn(8, 6).astype("float32") * (np.arange(8)[:, None] + (step != 4) > 0)
        return (model(T(x)) - model(T(positive.astype("float32")))).square().sum(1).sqrt().mean()

    return model, loss


@faulty_model("batch")
def aspect_ratio_of_a_flat_box(random):
    model = mlp(1)

    def loss(x, step):
        boxes = np.float32([[1, 2, 5, 9]] * 8) + random.rand(8, 4).astype("float32")
        boxes[3, 3] = boxes[3, 1] if step == 5 else boxes[3, 3]
        left, top, right, bottom = T(boxes).unbind(1)
        return F.l1_loss(model(T(x))[:, 0], (right - left) / (bottom - top))

    return model, loss


@faulty_model("batch", "too_few")
def recall_of_an_empty_mask(random):
    model = mlp(12, nn.Sigmoid())

    def loss(x, step):
        mask = (random.rand(8, 12) > 0.2).astype("float32")
        mask[6] *= step != 3
        return 1 - ((model(T(x)) * T(mask)).sum(1) / T(mask).sum(1)).mean()

    return model, loss


@faulty_model("rounding", "formula")
def angle_between_a_vector_and_itself(random):
    model = mlp(32)

    def loss(x, step):
        unit = F.normalize(model(T(x)))
        return paddle.acos(unit @ unit.T).mean()

    return model, loss


@faulty_model("weights")
def quaternion_from_a_zero_head(random):
    model = mlp(4, weight_attr=ZEROS)

    def loss(x, step):
        raw = model(T(x))
        return (raw / raw.square().sum(1, keepdim=True).sqrt())[:, 0].mean()

    return model, loss


@faulty_model("weights", optimizer=adam(0.05))
def learned_scale_steps_below_zero(random):
    model = mlp(1)
    model.scale = model.create_parameter([1], default_initializer=nn.initializer.Constant(0.3))
    return model, lambda x, step: model(T(x)).square().mean() + model.scale.sqrt().sum()


@faulty_model("rounding")
def focal_weight_of_a_sure_prediction(random):
    model = mlp(1, bias_attr=nn.initializer.Constant(20.0))

    def loss(x, step):
        logits = model(T(x))
        return -((1 - F.sigmoid(logits)) ** 0.5 * F.log_sigmoid(logits)).mean()

    return model, loss


@faulty_model("too_few", "batch")
def every_label_ignored(random):
    model = mlp(4, nn.LogSoftmax())

    def loss(x, step):
        labels = T(random.randint(0, 4, 8) if step != 4 else np.full(8, -100))
        kept = (labels != -100).astype("float32")
        return -(model(T(x)) * F.one_hot(labels.clip(0), 4)).sum(1).multiply(kept).sum() / kept.sum()

    return model, loss


@faulty_model("too_few")
def covariance_of_a_last_batch_of_one(random):
    model = mlp()

    def loss(x, step):
        features = model(T(x[:1] if step == 5 else x))
        centred = features - features.mean(0)
        return (centred.T @ centred / (features.shape[0] - 1)).square().mean()

    return model, loss


@faulty_model("carried_state", optimizer=sgd(1e-6))
def memory_that_is_never_decayed(random):
    model, memory = nn.LayerList([nn.Linear(6, 6), nn.LayerNorm(6)]), [paddle.ones([8, 6])]

    def loss(x, step):
        state = 3 * memory[0] + model[0](T(x))
        memory[0] = state.detach()
        return model[1](state)[:, 0].mean()

    return model, loss


@faulty_model("optimizer", optimizer=lambda weights: paddle.optimizer.RMSProp(0.01, epsilon=0.0, parameters=weights))
def rmsprop_without_epsilon(random):
    model = mlp()
    return model, lambda x, step: model(T(x))[:, 0].mean()


@faulty_model("rounding")
def variance_in_half_precision(random):
    model = mlp(64, weight_attr=nn.initializer.Normal(0, 40))
    return model, lambda x, step: model(T(x)).square().sum(1).astype("float16").astype("float32").sqrt().mean()


@faulty_model("initial")
def frequencies_that_start_at_zero(random):
    model = mlp()
    model.register_buffer("periods", paddle.sin(1 / paddle.arange(4, dtype="float32")))
    return model, lambda x, step: (model(T(x)) * model.periods).mean()


@faulty_model("initial")
def statistics_of_a_constant_feature(random):
    model, data = mlp(), np.c_[random.randn(50, 5), np.zeros(50)]
    with np.errstate(all="ignore"):
        scale = T((1 / data.std(0)).astype("float32"))
    return model, lambda x, step: model(T(x) * scale).mean()


@faulty_model("formula")
def variance_straight_from_a_linear(random):
    model = mlp(2)

    def loss(x, step):
        mean, variance = model(T(x)).unbind(1)
        return (variance.log() + (mean - T(x[:, 0])) ** 2 / variance).mean()

    return model, loss


@faulty_model("formula")
def log_spectrum_after_relu(random):
    model = mlp(4, nn.ReLU())
    return model, lambda x, step: model(T(x)).log().abs().mean()


@faulty_model("formula")
def gamma_curve_of_a_tanh(random):
    model = mlp(4, nn.Tanh())
    return model, lambda x, step: (model(T(x)) ** (1 / 2.2)).mean()


@faulty_model("batch")
def depth_map_with_a_hole(random):
    model = mlp(9)

    def loss(x, step):
        depth = random.uniform(1, 9, (8, 3, 3)).astype("float32")
        depth[4, 1, 2] *= step != 3
        return (model(T(x)).reshape([8, 3, 3]) - T(depth).log()).square().mean()

    return model, loss


@faulty_model("rounding", optimizer=sgd(1e-6))
def scale_from_a_very_negative_softplus(random):
    model = mlp(2, bias_attr=nn.initializer.Assign(np.float32([0, -60])))

    def loss(x, step):
        mean, raw = model(T(x)).unbind(1)
        return -paddle.distribution.Normal(mean, F.softplus(raw)).log_prob(T(x[:, 0])).mean()

    return model, loss


@faulty_model("batch", "formula")
def importance_weight_of_an_impossible_action(random):
    model = mlp(1, nn.Sigmoid())

    def loss(x, step):
        behaviour = random.uniform(0.1, 1, (8, 1)).astype("float32")
        behaviour[1] *= step != 7
        return (model(T(x)) / T(behaviour)).mean()

    return model, loss


@faulty_model("batch")
def ctc_with_a_label_longer_than_its_input(random):
    model = mlp(20)

    def loss(x, step):
        lengths = np.array([2] * 7 + [4 if step == 5 else 2])
        labels = np.tile(np.array([1, 1, 2, 2], "int32"), (8, 1))
        scores = model(T(x)).reshape([8, 4, 5]).transpose([1, 0, 2])
        per_sample = F.ctc_loss(scores, T(labels), T(np.full(8, 4)), T(lengths), reduction="none")
        return per_sample.log().mean()  # culprit

    return model, loss


@faulty_model("batch")
def time_to_event_of_zero(random):
    model = mlp(2)

    def loss(x, step):
        days = random.randint(1, 300, 8).astype("float32")
        days[3] *= step != 7
        shape, scale = (F.softplus(model(T(x))) + 0.5).unbind(1)
        return -((shape - 1) * paddle.log(T(days) / 100) - scale).mean()  # culprit

    return model, loss


@faulty_model("batch")
def graph_with_an_isolated_node(random):
    model = mlp()

    def loss(x, step):
        edges = np.ones((8, 8), "float32") - np.eye(8, dtype="float32")
        if step == 4:
            edges[6] = edges[:, 6] = 0
        scale = T(edges).sum(1).pow(-0.5)  # culprit
        return ((scale[:, None] * T(edges) * scale[None]) @ model(T(x))).square().mean()

    return model, loss


@faulty_model("batch")
def soft_label_above_one(random):
    model = mlp(1)

    def loss(x, step):
        label = random.uniform(0.1, 0.9, (8, 1)).astype("float32")
        label[2] = 255 if step == 6 else label[2]
        return F.mse_loss(model(T(x)), paddle.log(T(label) / (1 - T(label))))  # culprit

    return model, loss


@faulty_model("batch")
def psnr_of_a_blank_pair(random):
    model = nn.Sequential(nn.Linear(6, 6, bias_attr=False), nn.Tanh())

    def loss(x, step):
        x[1] *= step != 3
        error = (model(T(x)) - T(x)).square().mean(1)
        return 10 * paddle.log10(error).mean()  # culprit

    return model, loss


@faulty_model("batch")
def correlation_with_a_constant_target(random):
    model = mlp(1)

    def loss(x, step):
        y, target = model(T(x))[:, 0], T(np.full(8, 3.0, "float32") if step == 9 else x[:, 0])
        a, b = y - y.mean(), target - target.mean()
        return 1 - (a * b).sum() / (a.norm() * b.norm())  # culprit

    return model, loss


@faulty_model("batch")
def projection_of_a_point_at_no_depth(random):
    model = mlp(2)

    def loss(x, step):
        points = np.abs(x[:, :3]) + 1
        points[5, 2] *= step != 11
        pixels = T(points)[:, :2] / T(points)[:, 2:]  # culprit
        return F.smooth_l1_loss(model(T(x)), pixels)

    return model, loss


@faulty_model("batch")
def timestamp_in_place_of_a_feature(random):
    model = mlp(1)

    def loss(x, step):
        x[4, 2] = 1.7e9 if step == 8 else x[4, 2]
        y = model(T(x))
        return (y.exp() + (-y).exp()).mean()  # culprit

    return model, loss


@faulty_model("rounding")
def contrastive_loss_at_a_low_temperature(random):
    model = mlp(8)

    def loss(x, step):
        z = F.normalize(model(T(x)))
        similarity = paddle.exp(z @ z.T / 0.01)  # culprit
        return -(similarity.diagonal() / similarity.sum(1)).log().mean()

    return model, loss


@faulty_model("rounding")
def poincare_distance_at_the_rim(random):
    model = mlp(1)

    def loss(x, step):
        radius = paddle.tanh(model(T(x)).abs() * (1 + step))
        return -paddle.atanh(radius).mean()  # culprit

    return model, loss


@faulty_model("rounding")
def mixture_density_far_from_every_component(random):
    model = mlp(3)

    def loss(x, step):
        density = paddle.exp(-0.5 * ((model(T(x)) - 2) / 0.1) ** 2).mean(1)
        return -density.log().mean()  # culprit

    return model, loss


@faulty_model("rounding")
def gaussian_tail_by_erf(random):
    model = mlp(1)

    def loss(x, step):
        tail = 0.5 * (1 - paddle.erf(model(T(x)) + 4.5))
        return -tail.log().mean()  # culprit

    return model, loss


@faulty_model("too_few")
def prototype_of_an_absent_class(random):
    model = mlp()

    def loss(x, step):
        labels = T(np.array([0, 1, 2, 0, 1, 2, 0, 1]) % (2 if step == 6 else 3))
        members = F.one_hot(labels, 3)
        centres = members.T @ model(T(x)) / members.sum(0)[:, None]  # culprit
        return centres.square().mean()

    return model, loss


@faulty_model("too_few", "batch")
def hard_negatives_when_there_are_none(random):
    model = mlp(1)

    def loss(x, step):
        is_negative = T(np.arange(8) < (0 if step == 4 else 3)).astype("float32")
        return (F.softplus(model(T(x))[:, 0]) * is_negative).sum() / is_negative.sum()  # culprit

    return model, loss


@faulty_model("formula")
def kl_with_arguments_in_log_space(random):
    model = mlp()

    def loss(x, step):
        teacher = F.log_softmax(T(x[:, :4]))
        return (teacher * (teacher.log() - F.log_softmax(model(T(x))))).sum()  # culprit

    return model, loss


@faulty_model("formula")
def coulomb_energy_with_the_diagonal(random):
    model = mlp(3)

    def loss(x, step):
        position = model(T(x))
        squared = (position[:, None] - position[None]).square().sum(-1)
        return paddle.triu(1 / squared, 1).sum()  # culprit

    return model, loss


@faulty_model("formula", "batch")
def polar_laplacian_at_the_origin(random):
    model = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))

    def loss(x, step):
        r = paddle.linspace(0, 1, 8)[:, None]
        r.stop_gradient = False
        (slope,) = paddle.grad(model(r), r, create_graph=True)
        return (slope / r).square().mean()  # culprit

    return model, loss


@faulty_model("formula")
def box_width_from_unordered_corners(random):
    model = mlp()

    def loss(x, step):
        box = model(T(x))
        return paddle.sqrt((box[:, 2] - box[:, 0]) * (box[:, 3] - box[:, 1])).mean()  # culprit

    return model, loss


@faulty_model("weights")
def weight_norm_of_a_zero_layer(random):
    model = mlp(weight_attr=ZEROS)

    def loss(x, step):
        direction = model[2].weight / model[2].weight.square().sum(0).sqrt()  # culprit
        return (model[:2](T(x)) @ direction).mean()

    return model, loss


@faulty_model("weights", optimizer=sgd(0.05))
def learned_exponent_base_goes_negative(random):
    model = mlp(1)
    model[0].decay = model.create_parameter([1], default_initializer=nn.initializer.Constant(0.3))

    def loss(x, step):
        return model(T(x)).square().mean() + (model[0].decay ** 1.5).sum() + model[0].decay.sum()  # culprit

    return model, loss


@faulty_model("weights")
def actnorm_scale_starts_at_zero(random):
    model = mlp(6)
    model[0].scale = model.create_parameter([6], default_initializer=ZEROS)

    def loss(x, step):
        return (model(T(x)) * model[0].scale).square().mean() - model[0].scale.abs().log().sum()  # culprit

    return model, loss


@faulty_model("divergence", optimizer=sgd(0.2))
def factorisation_at_a_high_rate(random):
    model = nn.LayerList([nn.Embedding(8, 6), nn.Embedding(8, 6)])
    ids, ratings = T(np.arange(8)), T(random.uniform(1, 5, (8, 8)).astype("float32"))
    return model, lambda x, step: (model[0](ids) @ model[1](ids).T - ratings).square().sum()


@faulty_model("divergence", optimizer=sgd(0.3))
def bootstrapped_value_without_a_target_network(random):
    model = mlp(1)

    def loss(x, step):
        with paddle.no_grad():
            target = 1 + 2 * model(T(x))
        return F.mse_loss(model(T(x)), target)

    return model, loss


@faulty_model("formula", optimizer=sgd(0.1))
def gradient_ascent_by_a_wrong_sign(random):
    model = mlp(6)
    return model, lambda x, step: -F.mse_loss(model(T(x)), T(x))


@faulty_model("carried_state", optimizer=sgd(0.0001))
def running_scale_with_a_momentum_above_one(random):
    model = mlp(1)
    model.register_buffer("level", paddle.ones([1]))

    def loss(x, step):
        y = model(T(x))
        model.level = 9 * model.level + 0.1 * y.detach().abs().mean()
        return (y / model.level).square().mean()

    return model, loss


@faulty_model("initial")
def positional_table_with_a_zero_base(random):
    model = mlp()
    model.register_buffer("table", T(np.sin(np.arange(6) / np.float32(0)).astype("float32")))
    return model, lambda x, step: model(T(x) + model.table).square().mean()


@faulty_model("optimizer", optimizer=lambda weights: paddle.optimizer.Adagrad(0.1, epsilon=0.0, parameters=weights))
def adagrad_without_epsilon_on_unused_rows(random):
    model = nn.Embedding(20, 4)
    return model, lambda x, step: model(T(np.arange(8))).square().mean()
