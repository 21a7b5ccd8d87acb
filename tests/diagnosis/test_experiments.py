"""A diagnosis runs ops on changed inputs. It must give no kernel what would crash the user's process."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

import nanwatch
from tests.corpora import faulty_models
from tests.support import Apply, batch, tensor


@pytest.fixture(autouse=True)
def enough_time(monkeypatch):
    monkeypatch.setattr("nanwatch.diagnose.incident._SECONDS_ALLOWED", 60)


@pytest.fixture
def unsafe_calls(monkeypatch):
    """Lists the calls of an op whose arguments break a rule, and keeps them from the kernel."""

    def watch_op(name, is_safe):
        op = getattr(paddle._C_ops, name)
        found = []

        def checked(*args):
            if not is_safe(*args):
                found.append([each.shape for each in args if isinstance(each, paddle.Tensor)])
                raise ValueError("out of bounds")
            return op(*args)

        monkeypatch.setattr(paddle._C_ops, name, checked)
        return found

    return watch_op


def trials_of(layer, *extra):
    """Of a step with NaN in one of six samples."""
    model = Apply(lambda x, *rest: layer(model.linear(x), *rest))
    model.linear = nn.Linear(4, 4)
    with pytest.raises(nanwatch.NonFiniteError) as stopped, nanwatch.attach(model):
        model(batch(poison=np.nan), *extra).sum().backward()
    return [(trial.change, trial.finite) for trial in stopped.value.fault.trials]


def test_ctc_gets_a_length_for_each_sample(unsafe_calls):
    found = unsafe_calls("warpctc", lambda scores, *given: {len(each) for each in given[:3]} == {scores.shape[1]})
    with pytest.raises(nanwatch.NonFiniteError) as stopped:
        faulty_models.train("ctc_with_a_label_longer_than_its_input", nanwatch.attach)
    assert found == []
    assert stopped.value.fault.trials[0] == nanwatch.Trial("replacing that sample with another", True)


def test_a_graph_keeps_the_nodes_that_its_edges_name(unsafe_calls):
    found = unsafe_calls("send_u_recv", lambda x, sources, targets, *_: max(sources.numpy()) < len(x))
    edges = tensor([0, 1, 2, 3, 4, 5, 5], "int64"), tensor([1, 2, 3, 4, 5, 0, 2], "int64")
    assert trials_of(lambda x: paddle.geometric.send_u_recv(x, *edges)) == [
        ("replacing that sample with another", True)
    ]
    assert found == []


def test_segments_stay_sorted(unsafe_calls):
    found = unsafe_calls("segment_pool", lambda x, ids, *_: len(x) == len(ids) and (np.diff(ids.numpy()) >= 0).all())
    assert trials_of(paddle.geometric.segment_sum, tensor([0, 0, 1, 2, 3, 3], "int64")) == []
    assert found == []


def test_offsets_from_changed_counts_stay_inside_their_table(unsafe_calls):
    found = unsafe_calls("gather", lambda table, index, *_: max(index.numpy()) < len(table))
    table = tensor(np.ones([12, 4]))
    trials = trials_of(
        lambda x, n: x.reshape([6, 4]) + paddle.gather(table, n.cumsum()), tensor([2, 2, 1, 2, 2, 2], "int64")
    )
    assert (trials, found) == ([], [])


def test_ids_and_labels_do_not_stand_in_the_way_of_a_smaller_batch():
    embedding = nn.Embedding(9, 4)

    def loss(x, ids, labels):
        return F.cross_entropy(x + embedding(ids[:, 1:]).sum(1), labels)

    ids = tensor(np.arange(18).reshape(6, 3) % 9, "int64")
    labels = tensor([0, 3, 1, -100, 2, 0], "int64")
    assert trials_of(loss, ids, labels) == [("without that sample", True)]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: paddle.cross(x[:, :3], x[:, 1:], axis=1),
        lambda x: paddle.linalg.cholesky_solve(x.reshape([6, 2, 2]), x.reshape([6, 2, 2]) + 9 * paddle.eye(2)),
        lambda x: paddle.distribution.Beta(x * x + 1, x * x + 2).log_prob(paddle.full([6, 4], 0.5)),
    ],
    ids=["cross", "cholesky_solve", "broadcast_tensors"],
)
def test_a_backward_that_crashes_unless_every_input_needs_a_gradient(function):
    assert trials_of(function)[0][1]
