"""`nanwatch run --audit`, on scripts that know nothing of it."""

from tests.support import command, python, write_script

TRAINS = """
    import paddle
    from paddle import nn

    paddle.seed(0)
    model = nn.Sequential(nn.Dropout(0.1), nn.Linear(4, 4), nn.BatchNorm1D(4), nn.Linear(4, 1))
    optimizer = paddle.optimizer.SGD(0.01, parameters=model.parameters())
    for step in range(5):
        x = paddle.randn([8, 4]) * (1e5 if step == 1 else 1)
        loss = nn.MSELoss()(model(x), paddle.ones([8, 1]))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        print(float(loss))
"""

PREDICTS = """
    import paddle

    model = paddle.nn.Linear(4, 1)
    model(paddle.ones([2, 4]))
    with paddle.no_grad():
        model(paddle.ones([2, 4]))
    raise SystemExit(3)
"""


def test_the_first_steps_give_one_result_and_the_run_is_unchanged():
    script = write_script(TRAINS)
    run = command("run", "--audit", "float16", "--audit-steps", "3", script)
    assert (run.returncode, run.stdout) == (0, python(script).stdout)
    assert run.stderr.count("float16 at O1: matmul in layer 1 overflows") == 1
    assert ("step 3 of 3" in run.stderr, "step 4" in run.stderr) == (True, False)
    assert "keep layer 1 in float32" in run.stderr
    assert "largest loss scale" in run.stderr
    assert "train.py:10" in run.stderr


def test_a_script_that_ends_early_gets_its_result_at_exit():
    run = command("run", "--audit", "bfloat16", "--audit-level", "O2", write_script(PREDICTS))
    assert run.returncode == 3
    assert "bfloat16 at O2: nothing overflows or becomes non-finite in these 2 batches" in run.stderr


def test_it_says_when_it_has_audited_nothing():
    script = write_script("pass")
    assert "nothing was audited" in command("run", "--audit", "float16", script).stderr
    run = command("run", "--audit-steps", "2", script)
    assert (run.returncode, "need --audit" in run.stderr) == (2, True)
