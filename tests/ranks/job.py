"""One rank of the jobs in test_ranks.py. Each scenario writes what it saw to a JSON file."""

import atexit
import contextlib
import ctypes
import gc
import json
import os
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist

import nanwatch
from nanwatch.capture.record import Scans
from nanwatch.guard import lifecycle
from nanwatch.guard.ranks import barriers, membership
from tests.recovery.jobs import Job, momentum, slipping
from tests.support import Net, adam, batch, is_finite, state, tensor

RANK = dist.get_rank()
LAUNCHER_SECONDS = 4  # more than the launcher takes to kill a job once one rank has failed
libc = ctypes.CDLL(None)


def spoil(x, how):
    if how == "forward":
        return paddle.log(x - 100)
    if how == "backward":
        return x + paddle.sqrt(x - x.detach())
    if how == "raising":
        x = paddle.log(x - 100)
        assert not x.isnan().any()
    if how == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    return x


def with_collective(x, how):
    total = tensor([0])
    dist.all_reduce(total)
    return spoil(x + total, how)


def job(
    how=None, at=2, window=1, leave_out=None, function=spoil, evaluate=None, by_hand=False, ranks=(0, 1), **options
):
    """Rank 1 alone goes wrong, in micro-batch `at`. `leave_out` makes the run that a skip should equal."""
    model = Net(function, norm=True)
    wrapped, optimizer = model if by_hand else paddle.DataParallel(model), adam(model)
    watch = nanwatch.attach(model, optimizer if by_hand else None, **options) if RANK in ranks else None
    stop = None
    try:
        for micro in range(6):
            last = micro % window == window - 1
            if micro != leave_out:
                with contextlib.nullcontext() if last or by_hand else wrapped.no_sync():
                    wrapped(
                        batch(micro * 2 + RANK), how if (RANK, micro) == (1, at) else None
                    ).square().mean().backward()
            for parameter in model.parameters() if by_hand and micro != leave_out else ():
                if not parameter.stop_gradient:
                    dist.all_reduce(parameter.grad)
            if last and micro != leave_out:
                optimizer.step()
                optimizer.clear_grad()
            if evaluate and micro == 2 and RANK == 1:
                model.eval()
                with paddle.no_grad():
                    model(batch(), None), model(batch(), evaluate)
                model.train()
    except nanwatch.NonFiniteError as error:
        stop = micro
        assert f"rank {error.fault.rank}" in str(error)
    faults = [[fault.rank, fault.step, fault.op, fault.layer] for fault in watch.faults] if watch else []
    if watch:
        watch.detach()
    weights = np.concatenate(
        [parameter.numpy().ravel() for parameter in model.parameters() if not parameter.stop_gradient]
    )
    return {
        "stop": stop,
        "faults": faults,
        "finite": is_finite(model),
        "weights": weights.tolist(),
        "state": str(state(model, optimizer)),
    }


def diverging(make=momentum, high=3.0, window=1, by_hand=False, **options):
    """Each rank has its own batches, and the rate is too high from update 100."""
    training = Job(slipping(high, low=0.003), make)
    (optimizer,) = training.optimizers
    model = training.model
    if not by_hand:
        training.model = paddle.DataParallel(model)
    states = []
    with nanwatch.attach(model, optimizer if by_hand else None, on_fault="rollback", **options) as watch:
        for step in range(window * 160):
            states.append(state(model, optimizer))
            is_last = step % window == window - 1
            with contextlib.nullcontext() if is_last or by_hand else training.model.no_sync():
                (training.loss(2 * step + RANK) / window).backward()
            if by_hand:
                for weight in model.parameters():
                    if not weight.stop_gradient:
                        dist.all_reduce(weight.grad)
            if is_last:
                training.update()
            if watch.faults:
                break
        (fault,) = watch.faults
        is_restored = state(model, optimizer) == states[fault.rollback.step]
    return [fault.action, fault.kind, fault.rollback.step // window, step, is_restored]


def adam_of(rate, parameters):
    return [paddle.optimizer.Adam(rate, parameters=parameters)]


def with_flags_on_the_device(run):
    """Take the first vote as an accelerator does: from a tensor that says whether the scans found anything."""

    def flag(scans):
        return tensor([any(readings.bad for readings in scans.read())], "int64")

    with mock.patch.object(Scans, "flag", flag):
        return run()


def collectives_per_step():
    real, calls = dist.all_reduce, []
    dist.all_reduce = lambda tensor, *args, **kwargs: calls.append(tensor.shape) or real(tensor, *args, **kwargs)
    job()
    dist.all_reduce = real
    return [list(shape) for shape in calls]


def after_a_model_alike(ranks=(0, 1), is_trained=False, is_detached=False, kept_on=()):
    """Those ranks first watch another model of the same class. Garbage collection may take it on some ranks only."""
    model = Net(spoil, norm=True)
    watch = nanwatch.attach(model) if RANK in ranks else None
    if is_trained:
        model = paddle.DataParallel(model)
        model(batch(), None).sum().backward()
    if is_detached:
        watch.detach()
    if RANK not in kept_on:
        del model, watch
    gc.collect()
    return job("forward")


def patience(short, long):
    return mock.patch.multiple(membership, _PATIENCE=short, _LONG_PATIENCE=long)


def named(name):
    """Ranks know a model by the names of its weights, so this one is like no other scenario's."""
    return paddle.nn.Sequential((name, Net()))


def first_fault(models, optimizer, bad_ranks):
    """Whose batch stops a step in which only the watch links the ranks; None if nothing does."""
    try:
        sum(model(batch(poison=np.nan if RANK in bad_ranks else None)).sum() for model in models).backward()
        optimizer.step()
    except nanwatch.NonFiniteError as stop:
        return stop.fault.rank
    return None


def with_a_slow_rank():
    model = named("slow")
    with patience(0.1, 600), nanwatch.attach(model, optimizer := adam(model)):
        dist.barrier()
        time.sleep(RANK)
        return first_fault([model], optimizer, bad_ranks=[1])


def in_turn():
    """Both have attached, but rank 1 begins only when rank 0 has ended."""
    model = named("in_turn")
    with patience(0.1, 0.5), nanwatch.attach(model, optimizer := adam(model)):
        for rank in (0, 1):
            dist.barrier()
            if rank == RANK:
                blamed = first_fault([model], optimizer, bad_ranks=[0, 1])
    return [blamed, is_finite(model)]


def two_models_in_opposite_orders():
    models = [named("one"), named("other")][:: -1 if RANK else 1]
    optimizer = adam(paddle.nn.LayerList(models))
    with patience(0.1, 20), nanwatch.attach(models[0], optimizer), nanwatch.attach(models[1], optimizer):
        dist.barrier()
        return first_fault(models, optimizer, bad_ranks=[1])


def with_a_model_that_one_rank_never_calls():
    """To wait long for it would outlast the test."""
    shared, extra = paddle.DataParallel(named("shared")), named("extra")
    optimizer = adam(paddle.nn.LayerList([shared, extra]))
    with patience(0.1, 600), nanwatch.attach(shared, optimizer), nanwatch.attach(extra, optimizer):
        return first_fault([shared] if RANK else [extra, shared], optimizer, bad_ranks=[1])


class SlowConsole:
    """A stderr that takes so many seconds to accept a report."""

    def __init__(self, seconds):
        self._seconds = seconds
        self._stream = sys.stderr

    def write(self, text):
        if "sqrt in middle" in text and self._seconds:
            time.sleep(self._seconds)
            self._seconds = 0
            Path("printed").touch()
        return self._stream.write(text)

    def __getattr__(self, name):
        return getattr(self._stream, name)


def with_a_slow_console():
    """Return whether rank 0 had printed the report when the stop was raised on this rank."""
    console = SlowConsole(0.5) if RANK == 0 else sys.stderr
    with contextlib.redirect_stderr(console):
        job("backward")
    return Path("printed").exists()


def with_a_late_exit():
    """Return whether rank 0 had reached its exit when this rank's exit handler ended."""
    job("backward")
    if RANK == 0:
        time.sleep(0.5)
        Path("exiting").touch()
    lifecycle.at_exit()
    return Path("exiting").exists()


def with_a_rank_that_never_exits():
    """Rank 0 catches the stop and waits in a collective. Return whether rank 1 got through its exit handler."""
    job("backward")
    if RANK == 1:
        with mock.patch.object(barriers, "_ARRIVAL_TIMEOUT", 0.2):
            lifecycle.at_exit()
        Path("exited").touch()
    dist.barrier()
    return Path("exited").exists()


def unedited(ending="stop"):
    """Train with no call of nanwatch. In step 3 rank 1 goes wrong, or all ranks crash."""
    model = paddle.DataParallel(Net(spoil))
    optimizer = adam(model)
    for step in range(5):
        if step == 3 and ending == "crash":
            raise RuntimeError("a bug in the script")
        model(batch(), "backward" if (RANK, step) == (1, 3) else None).sum().backward()
        optimizer.step()
        optimizer.clear_grad()


def slow_down_disk():
    """Make the first write to the disk at exit slow, on whichever rank writes the rescue checkpoint."""
    fsync = os.fsync

    def slow_fsync(file):
        os.fsync = fsync
        Path("slow disk").touch()
        time.sleep(LAUNCHER_SECONDS)
        fsync(file)

    atexit.register(setattr, os, "fsync", slow_fsync)


def outlive_rank_zero():
    """Have rank 1 sleep once Python has ended, so that the launcher's exit status is rank 0's own.

    The launcher kills the ranks that are still shutting down, and returns the status of the lowest rank that failed.
    """
    if RANK == 1:
        atexit.register(libc.__cxa_atexit, libc.sleep, ctypes.c_void_p(120), None)


SCENARIOS = {
    "plain": lambda: job(ranks=()),
    "healthy": job,
    "collectives": collectives_per_step,
    "forward": lambda: job("forward"),
    "backward": lambda: job("backward"),
    "skip": lambda: job("backward", on_fault="skip"),
    "skip after raising": lambda: job("raising", on_fault="skip"),
    "skip after raising, with flags": lambda: with_flags_on_the_device(SCENARIOS["skip after raising"]),
    "without that batch": lambda: job(leave_out=2, ranks=()),
    "no_sync": lambda: job("forward", at=3, window=3),
    "skip under no_sync": lambda: job("forward", at=3, window=3, on_fault="skip"),
    "skip after no_sync": lambda: job("forward", at=2, window=3, on_fault="skip"),
    "uneven evaluation": lambda: job(evaluate="healthy"),
    "bad evaluation": lambda: job(evaluate="forward"),
    "collective in forward": lambda: job("forward", function=with_collective),
    "by hand": lambda: job("backward", by_hand=True),
    "skip by hand": lambda: job("backward", by_hand=True, on_fault="skip"),
    "by hand without that batch": lambda: job(by_hand=True, leave_out=2, ranks=()),
    "rollback": diverging,
    "rollback under no_sync": lambda: diverging(high=1e6, window=3),
    "rollback by hand": lambda: diverging(by_hand=True),
    "rollback of a finite blow-up": lambda: diverging(adam_of, 30.0),
    "rollback of a finite blow-up by hand": lambda: with_flags_on_the_device(
        lambda: diverging(adam_of, 30.0, by_hand=True)
    ),
    "rollback of a finite blow-up under no_sync": lambda: diverging(adam_of, 30.0, window=3),
    "rollback of an update": lambda: diverging(adam_of, 1e39),
    "one rank attached": lambda: job(ranks=(0,)),
    "after a detached model": lambda: after_a_model_alike(is_trained=True, is_detached=True, kept_on=(0,)),
    "after a trained model": lambda: after_a_model_alike(is_trained=True, kept_on=(1,)),
    "after an untrained model": after_a_model_alike,
    "beside one rank's own model": lambda: after_a_model_alike(ranks=(0,), kept_on=(0,)),
    "a slow console": with_a_slow_console,
    "a late exit": with_a_late_exit,
    "a rank that never exits": with_a_rank_that_never_exits,
    "a slow rank": with_a_slow_rank,
    "in turn": in_turn,
    "two models in opposite orders": two_models_in_opposite_orders,
    "a model that one rank never calls": with_a_model_that_one_rank_never_calls,
}

if __name__ == "__main__":
    # Paddle's store thread can crash rank 0 while C++ destructors run at exit. This leaves them out.
    if RANK == 0:
        atexit.register(libc.on_exit, libc._exit, None)
    dist.init_parallel_env()
    if sys.argv[1] == "scenarios":
        Path(f"rank{RANK}.json").write_text(json.dumps({name: run() for name, run in SCENARIOS.items()}))
    elif sys.argv[1] == "die":
        job("die")
    elif sys.argv[1] == "slow console":
        if RANK == 0:
            sys.stderr = SlowConsole(LAUNCHER_SECONDS)
        unedited()
    elif sys.argv[1] == "slow disk":
        slow_down_disk()
        unedited(sys.argv[2])
    else:
        outlive_rank_zero()
        unedited()
