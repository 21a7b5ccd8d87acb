"""fleet's real parallel modes, on two and four ranks. Each mode is one job that plays all the scenarios of job.py."""

import functools

import paddle
import pytest

from nanwatch.report.postmortem import find_run, read_run
from tests.fleet.launch import HERE, launch

pytestmark = pytest.mark.skipif(
    paddle.is_compiled_with_cuda() or paddle.__version__ < "3", reason="needs the CPU wheel of Paddle 3"
)

FULLY_SHARD = "fully_shard+main_grad"
RANKS = {
    **dict.fromkeys(["tensor", "sequence", "pipeline", "v1", "v2+main_grad"], 2),
    **dict.fromkeys(["os", "os_g", "p_g_os", "auto", "auto+rows", FULLY_SHARD], 2),
    **dict.fromkeys(["deep", "interleaved", "tensor+pipeline+recompute", "tensor+data", "v2+main_grad+pipeline"], 4),
}
WITH_SCALER = ["tensor", "pipeline", "v1", "deep"]
WITH_MORE = ["tensor", "pipeline", "v2+main_grad", "p_g_os", "auto", FULLY_SHARD]
WITH_SLICES = ["p_g_os", FULLY_SHARD, "fused"]  # "fused" is `fully_shard` in auto-parallel mode
WITH_ROLLBACK = ["tensor", "pipeline", "v1", "v2+main_grad", "os_g"]
WITHOUT_ROLLBACK = ["p_g_os", "auto", FULLY_SHARD]
COMMON = ["plain", "left out", "healthy", "forward", "backward", "skip"]
OTHER_RANKS = {"fused": 2, "v1+expert": 4}  # the modes that only some tests use
every_mode = pytest.mark.parametrize("mode", RANKS)


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """Given a mode and a scenario: what each rank saw."""

    @functools.lru_cache(maxsize=None)
    def job(mode):
        names = COMMON + ["plain overflow", "overflow", "forward under a scaler"] * (mode in WITH_SCALER)
        names += ["skip in backward", "skip unrepeatable", "update"] * (mode in WITH_SLICES)
        names += ["batch", "warn", "traced"] * (mode in WITH_MORE)
        names += ["unrepeatable"] * (mode in ("tensor", "p_g_os", FULLY_SHARD))
        names += ["rollback"] * (mode in WITH_ROLLBACK + WITHOUT_ROLLBACK)
        names += ["rescue"] * (mode in WITH_MORE)
        if mode == "v1+expert":
            names = ["backward"]
        count = {**RANKS, **OTHER_RANKS}[mode]
        try:
            return launch([HERE / "job.py", mode, *names], count, tmp_path_factory.mktemp("job"), "auto" in mode)
        except Exception as error:  # or each test would run the job again
            return error

    def scenario(mode, name):
        if isinstance(job(mode), Exception):
            raise job(mode)
        return [rank[name] for rank in job(mode)]

    return scenario


def weights(ranks):
    return [rank["weights"] for rank in ranks]


def assert_stops_and_blames(ranks, rank, op, how):
    fault = ranks[0]["fault"]
    assert [(each["fault"], each["last_update"], each["is_finite"]) for each in ranks] == [(fault, 1, True)] * len(
        ranks
    )
    assert (fault["rank"], fault["op"], fault["phase"], fault["verdict"]) == (rank, op, how, "math"), fault["reason"]
    assert fault["source"].endswith(f"# {how}")


@pytest.mark.parametrize("mode", [*RANKS, "fused"])
def test_a_healthy_job_is_unchanged_and_votes_once_for_each_update(seen, mode):
    ranks = seen(mode, "healthy")
    assert weights(ranks) == weights(seen(mode, "plain"))
    assert [(rank["faults"], rank["warnings"], rank["count"]) for rank in ranks] == [([], [], 3)] * len(ranks)


@every_mode
def test_a_fault_in_forward_on_the_first_rank(seen, mode):
    ranks = seen(mode, "forward")
    assert_stops_and_blames(ranks, int(mode in ("deep", "interleaved")), "log", "forward")
    assert (ranks[0]["fault"]["update"], ranks[0]["fault"]["micro_batch"]) == (1, int("recompute" not in mode))


@pytest.mark.parametrize(
    ("mode", "name"), [*((each, "backward") for each in RANKS), *((each, "traced") for each in WITH_MORE)]
)
def test_a_fault_in_backward_on_the_last_rank(seen, mode, name):
    assert_stops_and_blames(seen(mode, name), RANKS[mode] - 1, "sqrt", "backward")


@pytest.mark.parametrize("mode", WITH_MORE)
def test_a_bad_batch_is_data_only_on_the_rank_that_read_it(seen, mode):
    for rank in seen(mode, "batch"):
        fault = rank["fault"]
        assert (fault["rank"], fault["phase"], fault["verdict"], fault["micro_batch"]) == (0, "input", "data", 1)


@pytest.mark.parametrize("mode", [*RANKS, "fused"])
def test_after_a_skip_every_rank_holds_what_it_would_without_that_batch(seen, mode):
    ranks = seen(mode, "skip")
    assert weights(ranks) == weights(seen(mode, "left out"))
    assert [[fault["action"] for fault in rank["faults"]] for rank in ranks] == [["skip"]] * len(ranks)


@pytest.mark.parametrize("name", ["skip in backward", "skip unrepeatable"])
@pytest.mark.parametrize("mode", WITH_SLICES)
def test_a_skip_leaves_sliced_weights_in_order_whatever_became_of_the_replay(seen, mode, name):
    ranks = seen(mode, name)
    assert weights(ranks) == weights(seen(mode, "left out"))
    assert [[fault["action"] for fault in rank["faults"]] for rank in ranks] == [["skip"]] * 2


@pytest.mark.parametrize("mode", WITH_SLICES)
def test_an_update_that_ruins_only_the_slices_is_blamed(seen, mode):
    for rank in seen(mode, "update"):
        assert (rank["fault"]["rank"], rank["fault"]["phase"]) == (1, "optimizer")
        assert {fault["phase"] for fault in rank["faults"]} == {"optimizer"}


def test_fused_buffers_are_guarded_in_both_passes(seen):
    assert_stops_and_blames(seen("fused", "forward"), 0, "log", "forward")
    for rank in seen("fused", "backward"):
        assert (rank["fault"]["phase"], rank["last_update"], rank["is_finite"]) == ("backward", 1, True)


@pytest.mark.parametrize("mode", WITH_MORE)
def test_under_warn_the_job_goes_on_after_one_report(seen, mode):
    for rank in seen(mode, "warn"):
        assert ([fault["op"] for fault in rank["faults"]], rank["last_update"]) == (["sqrt"], 2)


@pytest.mark.parametrize("mode", WITH_SCALER)
def test_a_scalers_overflow_is_silent_and_a_bad_loss_is_not(seen, mode):
    ranks = seen(mode, "overflow")
    assert weights(ranks) == weights(seen(mode, "plain overflow")) == weights(seen(mode, "left out"))
    assert not any(rank["faults"] or rank["warnings"] for rank in ranks)
    assert_stops_and_blames(seen(mode, "forward under a scaler"), int(mode == "deep"), "log", "forward")


@pytest.mark.parametrize(
    ("mode", "replays"),
    [("deep", [0, 1, 0, 0]), ("tensor+data", [1, 1, 0, 0]), ("v1", [1, 0]), ("interleaved", [0, 1, 0, 0])],
)
def test_only_the_ranks_that_are_needed_replay(seen, mode, replays):
    assert [rank["count"] for rank in seen(mode, "forward")] == replays


@pytest.mark.parametrize("mode", ["tensor", "p_g_os", FULLY_SHARD])
def test_a_replay_that_fails_on_one_rank_hangs_nothing_and_names_the_rank_and_layer(seen, mode):
    for rank in seen(mode, "unrepeatable"):
        fault = rank["fault"]
        assert (fault["rank"], fault["op"], fault["layer"], rank["is_finite"]) == (1, None, "1.trap", True)


@pytest.mark.parametrize("mode", WITH_MORE)
def test_each_rank_rescues_its_own_part_or_says_that_it_cannot(seen, mode):
    for number, rank in enumerate(seen(mode, "rescue")):
        if mode in ("p_g_os", "auto", FULLY_SHARD):
            assert (rank["files"], "only the job's own saving code can write" in rank["line"]) == ([], True)
        else:
            assert (rank["files"][-1:], rank["is_held"]) == ([f"rescue-rank{number}.pdparams"], True), rank


@pytest.mark.parametrize("mode", WITH_ROLLBACK)
def test_every_rank_rolls_its_own_part_back(seen, mode):
    assert seen(mode, "rollback") == [{"actions": ["rollback"], "is_restored": True, "is_finite": True}] * 2


@pytest.mark.parametrize("mode", WITHOUT_ROLLBACK)
def test_attach_says_that_sliced_weights_cannot_be_rolled_back(seen, mode):
    for rank in seen(mode, "rollback"):
        assert "cannot roll back weights that are spread over the ranks" in rank["warning"]


def test_the_report_places_the_origin_in_the_mesh(seen):
    fault = seen("tensor+pipeline+recompute", "backward")[0]["fault"]
    assert (fault["mesh"], fault["card"]) == ({"stage": 1, "tensor": 1}, "hostdev:3")
    assert fault["host"]


def test_under_expert_parallelism_the_report_gives_the_sharding_and_expert_ranks(seen):
    ranks = seen("v1+expert", "backward")
    assert_stops_and_blames(ranks, 3, "sqrt", "backward")
    assert ranks[0]["fault"]["mesh"] == {"sharding": 3, "expert": 1}


@pytest.mark.parametrize("mode", ["pipeline", "v2+main_grad", "p_g_os", FULLY_SHARD])
def test_under_nanwatch_run(mode, tmp_path):
    ranks = launch(["-m", "nanwatch", "run", HERE / "job.py", mode, "unedited"], 2, tmp_path)
    assert_stops_and_blames([rank["unedited"] for rank in ranks], 0, "log", "forward")
    run = read_run(find_run(tmp_path / "nanwatch_runs"))
    assert ([fault.rank for fault in run.faults], run.ranks[0].rank) == ([0], 0)
    assert "card hostdev:0, update 1, micro-batch 1" in (tmp_path / "rank1.log").read_text()
