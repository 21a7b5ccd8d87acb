"""Two real processes on loopback, with gloo. The fault is rank 1's, unless a test says otherwise."""

import json
import os
import socket
import sys
from pathlib import Path

import paddle
import pytest

from nanwatch.report.postmortem import find_run, read_run
from tests.support import ROOT, python

JOB = ROOT / "tests" / "ranks" / "job.py"
NANWATCH = Path(sys.executable).with_name("nanwatch")


def launch(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        master = f"127.0.0.1:{probe.getsockname()[1]}"
    options = ["--nproc_per_node", 2, "--master", master, "--host", "127.0.0.1", "--log_dir", "logs"]
    return python("-m", "paddle.distributed.launch", *options, *arguments, env={"GLOO_SOCKET_IFNAME": "lo"})


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """What each of the two ranks saw, by scenario."""
    earlier = os.getcwd()
    os.chdir(tmp_path_factory.mktemp("ranks"))
    try:
        run = launch(JOB, "scenarios")
        assert run.returncode == 0, run.stdout[-3000:] + Path("logs/workerlog.1").read_text()[-3000:]
        ranks = [json.loads(Path(f"rank{rank}.json").read_text()) for rank in (0, 1)]
    finally:
        os.chdir(earlier)
    return {name: [rank[name] for rank in ranks] for name in ranks[0]}


@pytest.mark.parametrize("name", ["healthy", "uneven evaluation", "one rank attached"])
def test_a_healthy_job_is_unchanged(seen, name):
    assert seen[name] == seen["plain"]


def test_a_vote_from_the_flags_of_the_scans_counts_a_call_that_raised(seen):
    """The call that replaces it has finite results, so its flags are clean."""
    assert seen["skip after raising, with flags"] == seen["skip after raising"]


@pytest.mark.parametrize(
    "way",
    [
        "",
        " under no_sync",
        " by hand",
        " of a finite blow-up",
        " of a finite blow-up by hand",
        " of a finite blow-up under no_sync",
        " of an update",
    ],
)
def test_all_ranks_roll_back_together(seen, way):
    first, second = seen[f"rollback{way}"]
    action, kind, update, _, is_restored = first
    assert (action, update, is_restored, second) == ("rollback", 96, True, first)
    assert (kind == "blow-up") == ("finite" in way)


def test_a_healthy_step_adds_one_small_collective(seen):
    assert seen["collectives"] == [[[1]] * 6] * 2


@pytest.mark.parametrize(
    ("name", "stop", "step", "op"),
    [
        ("forward", 2, 2, "log"),
        ("backward", 2, 2, "sqrt"),
        ("no_sync", 5, 3, "log"),
        ("bad evaluation", 3, 3, "log"),
        ("collective in forward", 2, 2, "log"),
        ("by hand", 2, 2, "sqrt"),
    ],
)
def test_all_ranks_stop_together_and_name_the_one_that_began_it(seen, name, stop, step, op):
    for rank in seen[name]:
        assert (rank["stop"], rank["faults"], rank["finite"]) == (stop, [[1, step, op, "middle"]], True)


@pytest.mark.parametrize(
    "name",
    ["after a detached model", "after a trained model", "after an untrained model", "beside one rank's own model"],
)
def test_another_model_of_the_same_class_does_not_split_the_ranks(seen, name):
    assert seen[name] == seen["forward"]


@pytest.mark.parametrize("name", ["a slow rank", "two models in opposite orders", "a model that one rank never calls"])
def test_the_ranks_find_each_other_at_their_first_vote(seen, name):
    assert seen[name] == [1, 1]


def test_a_rank_that_waits_in_vain_still_stops_for_its_own_fault(seen):
    assert seen["in turn"] == [[0, True], [1, True]]


def test_all_ranks_skip_a_forward_that_raised_on_one(seen):
    for rank, expected in zip(seen["skip after raising"], seen["without that batch"]):
        assert (rank["stop"], rank["faults"], rank["state"]) == (None, [[1, 2, "log", "middle"]], expected["state"])


@pytest.mark.parametrize(
    ("name", "reference"), [("skip", "without that batch"), ("skip by hand", "by hand without that batch")]
)
def test_all_ranks_skip_as_if_the_batch_had_never_come(seen, name, reference):
    for rank, expected in zip(seen[name], seen[reference]):
        assert (rank["stop"], rank["faults"], rank["state"]) == (None, [[1, 2, "sqrt", "middle"]], expected["state"])


@pytest.mark.parametrize("name", ["skip under no_sync", "skip after no_sync"])
def test_ranks_stay_in_step_when_they_skip_amid_accumulation(seen, name):
    first, second = seen[name]
    assert (first["weights"], first["faults"]) == (second["weights"], second["faults"])
    assert (first["stop"], first["finite"], second["finite"], len(first["faults"])) == (None, True, True, 1)


def test_no_rank_raises_a_stop_before_all_have_printed_it(seen):
    assert seen["a slow console"] == [True, True]


def test_after_a_stop_no_rank_exits_before_all_have_reached_their_exit(seen):
    assert seen["a late exit"] == [True, True]


def test_a_rank_that_never_exits_does_not_hang_the_others(seen):
    assert seen["a rank that never exits"] == [True, True]


def test_the_launcher_does_not_kill_a_rank_that_is_slow_to_print_the_report():
    run = launch(NANWATCH, "run", JOB, "slow console")
    assert run.returncode != 0
    assert Path("printed").exists()
    assert "in backward, step 3, rank 1: sqrt in middle" in Path("logs/workerlog.0").read_text()


@pytest.mark.parametrize("ending", ["stop", "crash"])
def test_the_launcher_does_not_kill_a_rank_that_is_slow_to_write_the_rescue(ending):
    run = launch(NANWATCH, "run", JOB, "slow disk", ending)
    assert run.returncode != 0
    assert Path("slow disk").exists()
    (rescue,) = Path("nanwatch_runs").rglob("rescue.pdparams")
    assert paddle.load(str(rescue))


def test_nanwatch_run_under_the_launcher_names_the_rank_on_rank_zeros_console():
    run = launch(NANWATCH, "run", JOB, "unedited")
    assert run.returncode == 1
    assert "in backward, step 3, rank 1: sqrt in middle" in Path("logs/workerlog.0").read_text()
    merged = read_run(find_run(Path("nanwatch_runs")))
    assert ([fault.rank for fault in merged.faults], [rank.rank for rank in merged.ranks]) == ([1], [1, 0])


def test_a_dead_rank_hangs_nothing_and_comes_first_in_the_report():
    assert launch(JOB, "die").returncode != 0
    first, second = read_run(find_run(Path("nanwatch_runs"))).ranks
    assert (first.rank, first.ending, first.step, first.layer_stack, second.rank) == (
        1,
        "killed",
        2,
        ["Net", "middle"],
        0,
    )
