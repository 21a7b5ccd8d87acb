"""`nanwatch run --audit`, on scripts that know nothing of it."""

from tests.support import command, python, write_script

TRAINS = """
    import random
    import paddle
    from paddle import nn

    paddle.seed(0)
    random.seed(0)
    model = nn.Sequential(nn.Dropout(0.1), nn.Linear(4, 4), nn.BatchNorm1D(4), nn.Linear(4, 1))
    optimizer = paddle.optimizer.SGD(0.01, parameters=model.parameters())
    for step in range(5):
        x = paddle.randn([8, 4]) * (1e5 if step == 1 else 1)
        loss = nn.MSELoss()(model(x), paddle.ones([8, 1]))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        print(float(loss), random.random())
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
    assert "train.py:12" in run.stderr


def test_a_script_that_ends_early_gets_its_result_at_exit():
    run = command("run", "--audit", "bfloat16", "--audit-level", "O2", write_script(PREDICTS))
    assert run.returncode == 3
    assert "bfloat16 at O2: nothing overflows or becomes non-finite in these 2 batches" in run.stderr


def test_it_says_when_it_has_audited_nothing():
    script = write_script("pass")
    assert "nothing was audited" in command("run", "--audit", "float16", script).stderr
    run = command("run", "--audit-steps", "2", script)
    assert (run.returncode, "need --audit" in run.stderr) == (2, True)


SEVERAL_MODELS = """
    import paddle
    from paddle import nn

    class Plain(nn.Layer):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1D(4), nn.Dropout(0.5))
            self.head = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))

        def forward(self, x):
            hidden = self.body(x)
            self.penalty = hidden.square().sum()
            return self.head(hidden)

        def step(self, x):
            (self(x).square().mean() + self(2 * x).mean()).backward()

    class Kept(Plain):
        def step(self, x):
            (self(x).mean() + self.penalty).backward()

    class Twice(Plain):
        def step(self, x):
            output = self(x)
            output.mean().backward(retain_graph=True)
            output.sum().backward()

    class Penalty(nn.Linear):
        def step(self, x):
            x.stop_gradient = False
            output = self(x)
            (gradient,) = paddle.grad(output.sum(), x, create_graph=True)
            (output.mean() + 100 * gradient.square().mean()).backward()

    paddle.seed(0)
    for model in (Plain(), Kept(), Twice(), Penalty(4, 1)):
        for _ in range(2):  # the gradients are never cleared, as in an accumulation
            model.step(paddle.randn([8, 4]))
"""


def test_no_loss_scale_is_given_if_a_part_of_backward_was_not_seen():
    run = command("run", "--audit", "float16", "--audit-steps", "20", write_script(SEVERAL_MODELS))
    reports = dict(part.split("\n", 1) for part in run.stderr.split("nanwatch: the audit of ")[1:])
    assert [name for name in reports if "largest loss scale" in reports[name]] == ["Plain"], run.stderr
    assert [name for name in reports if "Only a part of backward" in reports[name]] == ["Kept", "Twice", "Penalty"]


def test_a_second_backward_in_the_last_step_counts_too():
    script = write_script(SEVERAL_MODELS.replace("Plain(), Kept(), Twice(), Penalty(4, 1)", "Twice(),"))
    assert "Only a part of backward" in command("run", "--audit", "float16", "--audit-steps", "1", script).stderr
