"""One rank of a job in test_fleet.py: `job.py MODE SCENARIO...`. It writes what it saw to rankN.json."""

import atexit
import ctypes
import gc
import hashlib
import json
import sys
import warnings
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist

import nanwatch
from nanwatch.framework import optimizers
from tests.fleet import modes

# Paddle's store thread can crash rank 0 while C++ destructors run at exit. This leaves them out.
libc = ctypes.CDLL(None)
atexit.register(libc.on_exit, libc._exit, None)

MODE, RANK, LAST = sys.argv[1], dist.get_rank(), dist.get_world_size() - 1
UPDATES = 3
BAD_UPDATE = 1
BAD_MICRO_BATCH = min(1, modes.micro_batches(MODE.split("+")) - 1)


def held_parts(model):
    """Return the tensors in which this rank keeps the weights between steps."""
    if MODE == "fused":
        return modes.fused_buffers()
    parts = [getattr(weight, "fw_storage", None) for weight in model.parameters()]
    return [weight if part is None else part for weight, part in zip(model.parameters(), parts)]


def held(model):
    parts = held_parts(model)
    return np.concatenate([(each._local_value() if each.is_dist() else each).numpy().ravel() for each in parts])


def spoil_update_of_slices(optimizer):
    """Give the sliced weights, and no others, an infinite learning rate."""

    def rate_ratio(weight):
        if weight.name.startswith(("slice@", "fuse_params")):
            return np.inf
        return 1.0

    getattr(optimizer, "_inner_opt", optimizer)._lr_ratio = rate_ratio


def run(how=None, rank=LAST, attach="both", leave_out=False, scaled=False, **options):
    """The first trap on `rank` goes wrong, or its batch does."""
    modes.SPRUNG.clear()
    job = modes.build(MODE, scaled)
    traps = [layer for layer in job.inner.sublayers() if isinstance(layer, modes.Trap)]
    targets = {"both": (job.model, job.optimizer), "model": (job.model,), "inner": (job.inner,)}
    watch = nanwatch.attach(*targets[attach], **options) if attach else None
    fault, done = None, 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            for done in range(UPDATES):
                is_bad = (done, RANK) == (BAD_UPDATE, rank)
                if traps:  # under recompute a count of calls says nothing, so there every micro-batch goes wrong
                    traps[0].at = None if "recompute" in MODE else traps[0].calls + BAD_MICRO_BATCH
                    traps[0].how = how if is_bad else None
                if is_bad and how == "update":
                    spoil_update_of_slices(job.optimizer)
                if not (leave_out and done == BAD_UPDATE):
                    job.step(done, is_bad and how == "batch")
        except nanwatch.NonFiniteError as stop:
            fault = stop.fault.to_dict()
        if watch:
            watch.detach()
    weights = held(job.inner)
    return {
        "fault": fault,
        "faults": [each.to_dict() for each in watch.faults] if watch else [],
        "warnings": [str(each.message) for each in caught if each.category is nanwatch.NanWatchWarning],
        "last_update": done,
        "is_finite": bool(np.isfinite(weights).all()),
        "weights": hashlib.sha256(weights).hexdigest(),
    }


def rolled_back():
    """The rate of update 18 is far too high. A rollback goes to the snapshot after 16 updates."""
    job = modes.build(MODE, False)
    optimizer = optimizers.unwrap(job.optimizer)
    optimizer.set_lr(0.003)
    states = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        watch = nanwatch.attach(job.model, job.optimizer, on_fault="rollback")
    if caught:
        watch.detach()
        return {"warning": str(caught[0].message)}
    with watch:
        for update in range(40):
            states.append(held(job.inner).tobytes())
            if update == 18:
                optimizer.set_lr(1e30)
            job.step(update, False)
            if watch.faults:
                break
        is_restored = held(job.inner).tobytes() == states[16]
        optimizer.set_lr(0.003)
        job.step(0, False)
    actions = [fault.action for fault in watch.faults]
    return {"actions": actions, "is_restored": is_restored, "is_finite": bool(np.isfinite(held(job.inner)).all())}


def counted(scenario, owner, name):
    """With the number of times that nanwatch called that."""
    real, calls = getattr(owner, name), []
    setattr(owner, name, lambda *args, **kwargs: (calls.append(1), real(*args, **kwargs))[1])
    try:
        return {**scenario(), "count": len(calls)}
    finally:
        setattr(owner, name, real)


def counting_replays(scenario):
    from nanwatch.replay.playback import Playback

    return counted(scenario, Playback, "run")


def counting_collectives(scenario):
    from nanwatch.framework import distributed

    return counted(scenario, distributed, "reduced")


def ended_by_a_stop():
    """The exit handler runs as it does after an exception that nobody catches."""
    from nanwatch.guard import lifecycle
    from nanwatch.guard.exit import tracebacks

    job = modes.build(MODE, False)
    nanwatch.attach(job.model, job.optimizer, out_dir=f"ended{RANK}")
    try:
        for update in range(UPDATES):
            job.step(update, (update, RANK) == (BAD_UPDATE, 0))
    except nanwatch.NonFiniteError as stop:
        tracebacks.uncaught_exception = lambda error=stop: error
        lifecycle.at_exit()
    (note,) = Path(f"ended{RANK}").rglob("*.rescue.json")
    note = json.loads(note.read_text())
    saved = [each for path in Path(f"ended{RANK}").rglob("*.pdparams") for each in paddle.load(str(path)).values()]
    is_held = bool(saved) and np.array_equal(np.concatenate([each.numpy().ravel() for each in saved]), held(job.inner))
    return {"files": note["files"], "line": note["lines"][0], "is_held": is_held}


FIRST = 1 if MODE in ("deep", "interleaved") else 0  # with a trap
SCENARIOS = {
    "plain": lambda: run(attach=None),
    "left out": lambda: run(attach=None, leave_out=True),
    "healthy": lambda: counting_collectives(run),
    "forward": lambda: counting_replays(lambda: run("forward", FIRST, attach="inner")),
    "backward": lambda: run("backward", attach="model", level="step"),
    "batch": lambda: run("batch", 0),
    "skip": lambda: run("forward", attach="inner", on_fault="skip"),
    "warn": lambda: run("backward", on_fault="warn"),
    "traced": lambda: run("backward", level="op"),
    "plain overflow": lambda: run("backward", attach=None, scaled=True),
    "overflow": lambda: run("backward", scaled=True),
    "forward under a scaler": lambda: run("forward", FIRST, scaled=True),
    "unrepeatable": lambda: run("once"),
    "skip unrepeatable": lambda: run("once", on_fault="skip"),
    "skip in backward": lambda: run("backward", on_fault="skip"),
    "update": lambda: run("update"),
    "rescue": ended_by_a_stop,
    "rollback": rolled_back,
    "unedited": lambda: run("forward", FIRST, attach=None),
}


def play(name):
    """Even ranks lose the earlier scenarios' models, and odd ones keep them with their detached watches."""
    if RANK % 2 == 0:
        gc.collect()
    return SCENARIOS[name]()


if __name__ == "__main__":
    gc.disable()
    modes.init(MODE)
    Path(f"rank{RANK}.json").write_text(json.dumps({name: play(name) for name in sys.argv[2:]}))
