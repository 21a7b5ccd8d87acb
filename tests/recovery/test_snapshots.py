"""Which snapshots are kept, and what they take."""

import math

import numpy as np
import paddle
import pytest
from paddle import nn

import nanwatch
from nanwatch.guard.recovery.snapshots import HostSnapshot, Snapshots, interval_at
from tests.recovery.jobs import Job, network
from tests.support import session_in_use, tensor

STATE = {"weight": tensor(np.ones(250))}  # 1,000 bytes


def ages_over_a_run(updates, limit):
    """Yield, at each update, the ages of the snapshots that are kept."""
    snapshots = Snapshots(limit)
    for update in range(updates):
        if snapshots.is_due(update):
            snapshots.note_due(update)
            snapshots.take(HostSnapshot(update, update, update), STATE)
        yield update, [update - snapshot.updates for snapshot in snapshots.kept]


def test_they_are_few_and_of_growing_age():
    for update, ages in ages_over_a_run(30_000, math.inf):
        assert ages[-1] < interval_at(update)
        if update > 10_000:
            assert len(ages) == 4
            assert ages[0] >= 3 * interval_at(update)


def test_the_one_that_a_rollback_went_back_to_outlasts_older_ones():
    snapshots = Snapshots(math.inf)
    for update in range(600):
        if snapshots.is_due(update):
            snapshots.note_due(update)
            snapshots.take(HostSnapshot(update, update, update), STATE)
        if update in (310, 390):
            snapshots.note_rollback_to(snapshots.kept[-1])
    assert snapshots.newest_up_to(300, STATE).updates == 288


@pytest.mark.parametrize(("limit", "count"), [(999, 0), (1000, 1), (2999, 2)])
def test_they_stay_within_the_limit(limit, count):
    assert max(len(ages) for _, ages in ages_over_a_run(500, limit)) == count


def test_a_long_run_takes_one_in_hundreds_of_updates():
    assert sum(ages[-1] == 0 for _, ages in ages_over_a_run(100_000, math.inf)) < 250


def kept():
    (model,) = session_in_use().models.values()
    return model.snapshots.kept


def test_a_frozen_base_is_not_copied():
    base = nn.Sequential(nn.Linear(8, 1100), nn.Linear(1100, 1100), nn.Linear(1100, 8))
    for weight in base.parameters():
        weight.stop_gradient = True
    job = Job(0.002, model=nn.Sequential(base, network()))
    with nanwatch.attach(job.model):
        job.train(20)
        assert [snapshot.size < 100_000 for snapshot in kept()] == [True, True]


def test_an_evaluation_takes_none_and_a_limit_of_zero_keeps_none():
    job = Job(0.02)
    job.model.eval()
    with nanwatch.attach(job.model), paddle.no_grad():
        job.loss(0)
        assert kept() == []
    job.model.train()
    with nanwatch.attach(job.model, snapshot_limit=0):
        job.train(20)
        assert kept() == []
