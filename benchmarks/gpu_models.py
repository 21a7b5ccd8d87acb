"""Times ResNet-50 and a BERT-base encoder on a GPU: plain, watched, with hand-written hooks, and with Paddle's flag.

The steps are float32, on a random batch that stays on the card.
"""

import contextlib
import functools

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

import nanwatch
from benchmarks.gpu_stacks import HAS_KERNELS, paddles_flag
from benchmarks.timing import in_fresh_process, interleave, print_overheads

ROUNDS = 15
ROUNDS_OF_OTHER_TOOLS = 3  # they are slow, and their cost is far above the noise
WARM_STEPS = 3
TIMED_STEPS = 5
MOST_NOISE = 0.01  # between "plain" and "plain again"


class Job:
    """A model with its optimizer and its batch."""

    def __init__(self, model, optimizer, shape, label_shape, classes):
        random = np.random.RandomState(0)
        self.model = model
        self.optimizer = optimizer
        self.inputs = paddle.to_tensor(random.randn(*shape).astype("float32"))
        self.labels = paddle.to_tensor(random.randint(classes, size=label_shape))

    def step(self):
        # With its default reduction, `cross_entropy` waits for the card in Paddle 2.6.
        loss = F.cross_entropy(self.model(self.inputs), self.labels, reduction="none").mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.clear_grad()
        return loss

    def step_and_read(self):
        float(self.step())


def resnet50(batch):
    model = paddle.vision.models.resnet50()
    optimizer = paddle.optimizer.Momentum(1e-4, parameters=model.parameters(), weight_decay=1e-4)
    return Job(model, optimizer, (batch, 3, 224, 224), batch, 1000)


def encoder(batch):
    """Build BERT-base without its embeddings, with a head that tags each of 128 tokens."""
    layer = nn.TransformerEncoderLayer(768, 12, 3072, dropout=0.0, activation="gelu")
    model = nn.Sequential(nn.TransformerEncoder(layer, 12), nn.Linear(768, 16))
    optimizer = paddle.optimizer.AdamW(1e-5, parameters=model.parameters())
    return Job(model, optimizer, (batch, 128, 768), (batch, 128), 16)


JOBS = {
    "ResNet-50, batch 64": functools.partial(resnet50, 64),
    "ResNet-50, batch 128": functools.partial(resnet50, 128),
    "Encoder, batch 32": functools.partial(encoder, 32),
}


@contextlib.contextmanager
def hooks_with_one_read(job):
    """Check each leaf layer's output and each gradient with Paddle's ops, and read the result before the update."""
    flags = []
    update = job.optimizer.step

    def check(tensor):
        flag = paddle.isfinite(tensor).all()
        if flags:
            flag = paddle.logical_and(flags.pop(), flag)
        flags.append(flag)

    def check_then_update():
        for weight in job.model.parameters():
            if not weight.stop_gradient:
                check(weight.grad)
        if not flags.pop():
            raise FloatingPointError
        update()

    leaves = [layer for layer in job.model.sublayers() if not layer.sublayers()]
    hooks = [layer.register_forward_post_hook(lambda layer, inputs, output: check(output)) for layer in leaves]
    job.optimizer.step = check_then_update
    yield
    del job.optimizer.step
    for hook in hooks:
        hook.remove()


def watches(job):
    attach = functools.partial(nanwatch.attach, job.model)
    return {
        "plain": contextlib.nullcontext,
        "plain again": contextlib.nullcontext,
        "defaults": attach,
        'level="step"': functools.partial(attach, level="step"),
        'stop_at="backward"': functools.partial(attach, stop_at="backward"),
    }


def other_tools(job):
    variants = {"plain": contextlib.nullcontext, "hooks, one read": functools.partial(hooks_with_one_read, job)}
    if HAS_KERNELS:
        variants["Paddle's flag"] = paddles_flag
    return variants


def print_times(title, job, step):
    time = functools.partial(
        interleave, step=step, steps=TIMED_STEPS, warm_up=WARM_STEPS, settle=paddle.device.synchronize
    )
    seconds = time(watches(job), rounds=ROUNDS)
    print_overheads(title, seconds)
    if abs(np.median(seconds["plain again"] / seconds["plain"]) - 1) > MOST_NOISE:
        print('    Do not use these figures: "plain again" is more than a point from "plain".')
    print_overheads(title, time(other_tools(job), rounds=ROUNDS_OF_OTHER_TOOLS))


def peak(name, is_watched):
    """Return the most that Paddle's pool has handed out. Paddle 2.6 cannot reset that, so it takes a new process."""
    job = JOBS[name]()
    if is_watched:
        nanwatch.attach(job.model)
    for _ in range(12):
        job.step_and_read()
    return paddle.device.cuda.max_memory_allocated()


def main():
    print(paddle.device.cuda.get_device_name())
    for name in JOBS:  # this comes first, while this process holds none of the card's memory
        added = in_fresh_process(__name__, "peak", name, True) / in_fresh_process(__name__, "peak", name, False) - 1
        print(f"{name}: peak memory {added:+.2%}")
    for name, build in JOBS.items():
        job = build()
        print_times(f"{name}, a loop that reads its loss", job, job.step_and_read)
        print_times(f"{name}, a loop that does not", job, job.step)
