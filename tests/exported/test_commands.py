"""`nanwatch audit` on an exported model, and `nanwatch run` on a script that only predicts."""

import json
import os
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import nn

from nanwatch.cli import main
from nanwatch.commands.audit_worker import audit_file
from nanwatch.errors import UnreadableFile
from nanwatch.storage.exported import find_model
from tests.exported.models import SAMPLE, After, Normalized, export, masked, needs_paddle_3, rows
from tests.support import command, write_script


def audit_here(prefix, dtype="float32", **arrays):
    np.savez("input.npz", **arrays)
    paths = find_model(Path(prefix))
    (result,) = audit_file(str(paths.program), str(paths.weights), "input.npz", dtype)
    return result


def test_the_command_on_a_file_of_paddle_2(capsys):
    np.savez("input.npz", x=rows(empty=1), turns=np.array([2], "int64"))
    status = main(["audit", str(SAMPLE.parent), "--input", "input.npz", "--json", "--html", "page.html"])
    printed = capsys.readouterr()
    if paddle.__version__ < "3":
        assert (status, "Paddle 3" in printed.err) == (2, True)
        return
    first = json.loads(printed.out)["overflows"][0]
    place = (first["op"], first["file"], first["line"], first["parameter"])
    assert (status, place) == (1, ("divide", "model.py", 13, "linear_0.w_0"))
    assert "paddle.sqrt(" in Path("page.html").read_text("utf-8")


@needs_paddle_3
def test_an_overflow_of_float16_gets_the_ops_to_keep(capsys):
    prefix = export(Normalized())
    assert audit_here(prefix, "bfloat16", x=rows() * 1e6).audit.is_safe
    result = audit_here(prefix, "float16", x=rows() * 1e6)
    first = result.audit.overflows[0]
    assert (first.op, first.layer[:6], result.audit.keep_float32) == ("matmul", "Linear", [f"{first.layer}.matmul_0"])
    result.show()
    assert f"in float32 when you convert the model: {first.layer}.matmul_0." in capsys.readouterr().out


@needs_paddle_3
def test_a_swallowed_value_is_listed_and_a_mask_is_not():
    prefix = export(After(lambda y: paddle.nn.functional.relu(paddle.sqrt(y))))
    (overflow,) = audit_here(prefix, x=rows()).audit.overflows
    assert (overflow.op, overflow.swallowed_by) == ("sqrt", "relu")
    assert audit_here(export(After(masked)), x=rows()).audit.is_safe


@needs_paddle_3
@pytest.mark.parametrize("arrays", [{"image": rows()}, {"x": rows().T}, {"x": rows().astype("float64")}])
def test_inputs_that_do_not_fit_are_told_what_the_model_takes(arrays):
    with pytest.raises(UnreadableFile, match=r"The model takes x: float32 \[-1, 4\]"):
        audit_here(export(Normalized()), **arrays)


@needs_paddle_3
@pytest.mark.parametrize("suffix", [".json", ".pdiparams"])
def test_a_damaged_file_gets_a_message(suffix, capsys):
    file = Path(export(Normalized()) + suffix)
    file.write_bytes(file.read_bytes()[:100])
    np.save("input.npy", rows())
    assert main(["audit", "exported", "--input", "input.npy"]) == 2
    assert f"{file}: Paddle cannot read" in capsys.readouterr().err


def test_a_model_is_found_by_its_prefix_files_or_folder():
    Path("out").mkdir()
    for name in ("inference.pdmodel", "inference.pdiparams", "config.json"):
        Path("out", name).write_text("{}")
    for name in ("out", "out/inference", "out/inference.pdmodel", "out/inference.pdiparams"):
        assert find_model(Path(name)) == (Path("out/inference.pdmodel"), Path("out/inference.pdiparams"))
    Path("out/other.pdmodel").touch()
    with pytest.raises(UnreadableFile, match="several models"):
        find_model(Path("out"))


WITH_LAYERS = """
    import paddle
    from tests.exported.models import After, masked

    x = paddle.ones([2, 4])
    with paddle.no_grad():
        After(masked)(x)
        After(lambda y: paddle.log(y - 99))(x)
    with_gradients = After(lambda y: paddle.sqrt(y - 99))
    with_gradients.eval()
    with_gradients(x)
    print("finished")
"""


def test_run_reports_a_prediction_and_lets_the_script_finish():
    run = command("run", write_script(WITH_LAYERS))
    assert (run.returncode, run.stdout) == (0, "finished\n"), run.stderr
    headlines = [line for line in run.stderr.splitlines() if line.startswith(("NaN in", "Inf in"))]
    assert [line.split(": ")[1] for line in headlines] == ["log in the model", "sqrt in the model"]
    assert "nothing was watched" not in run.stderr


TRAINS_LATER = """
    import paddle
    from tests.exported.models import After

    teacher = After(paddle.tanh)
    student = After(paddle.sqrt)
    with paddle.no_grad():
        student(paddle.zeros([2, 4]))
        target = teacher(paddle.ones([2, 4]))
    (student(paddle.zeros([2, 4])) - target).sum().backward()
"""


def test_run_still_stops_a_script_that_trains_after_it_has_predicted():
    run = command("run", write_script(TRAINS_LATER))
    assert (run.returncode, "in backward, step 0: sqrt" in run.stderr) == (1, True), run.stderr


WITH_PREDICTOR = """
    import glob, shutil, sys
    import numpy as np
    import paddle
    from paddle import inference
    from tests.exported.models import rows

    def predict(name, values):
        (program,) = glob.glob(f"{name}.json") + glob.glob(f"{name}.pdmodel")
        predictor = inference.create_predictor(inference.Config(program, f"{name}.pdiparams"))
        if name == "replaced":
            shutil.copy("fused.pdiparams", "replaced.pdiparams")
        for _ in range(2):
            predictor.get_input_handle("x").copy_from_cpu(values)
            predictor.run()
        output = predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()
        print(np.isfinite(output).all())

    if "healthy" in sys.argv:
        with paddle.no_grad():
            paddle.nn.Linear(4, 2)(paddle.ones([4]))
    for name in sys.argv[1:]:
        predict(name, rows(empty=1))
"""


def test_run_is_silent_for_healthy_predictions_and_for_a_mask():
    export(After(paddle.tanh), prefix="healthy")
    export(After(masked), prefix="masked")
    run = command("run", write_script(WITH_PREDICTOR), "healthy", "masked")
    assert (run.returncode, run.stdout.split()[-2:], "nanwatch:" in run.stderr) == (0, ["True", "False"], False)
    assert not os.path.exists("nanwatch_runs")


class Fused(paddle.nn.Layer):
    """Is finite for small inputs. An engine that folds the norm into the convolution gets infinite weights."""

    def __init__(self):
        super().__init__()
        huge = paddle.nn.initializer.Constant(1e20)
        self.conv = paddle.nn.Conv2D(4, 4, 1, weight_attr=huge, bias_attr=False)
        self.norm = paddle.nn.BatchNorm2D(4, weight_attr=huge)

    def forward(self, x):
        return self.norm(self.conv(x.reshape([-1, 4, 1, 1]) * 1e-20))


def test_run_tells_a_fault_of_the_model_from_one_of_the_engine():
    export(Normalized(), prefix="normalized")
    export(Normalized(), prefix="replaced")
    export(Fused(), prefix="fused")
    run = command("run", write_script(WITH_PREDICTOR), "normalized", "fused", "replaced")
    assert (run.returncode, run.stderr.count("reported before")) == (0, 3), run.stderr
    assert "nothing was watched" not in run.stderr
    assert run.stderr.count("have changed since it read them") == 1
    if paddle.__version__ < "3":
        assert run.stderr.count("only with Paddle 3") == 2
    else:
        assert "divide in Sequential" in run.stderr
        assert run.stderr.count("the fault is in the optimized inference engine") == 1


@needs_paddle_3
def test_an_op_that_refuses_its_input_is_quoted():
    class Lookup(nn.Layer):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(20, 4)

        def forward(self, x):
            return self.table(x.astype("int64"))

    with pytest.raises(UnreadableFile, match=r"inputs fit the model.* < 20, but got 42"):
        audit_here(export(Lookup()), x=rows() * 0 + 42)
