"""A fault can be shown and looked into, and a notebook's cells can be run again."""

import pickle
import re
import shutil

import numpy as np
import paddle
import pytest
from paddle import nn

import nanwatch
from tests.support import environment, fault_of

INPUTS = np.arange(8, dtype="float32").reshape(2, 4)


def log_fault(**options):
    model = nn.Sequential(("<b>", nn.Linear(4, 4)))
    return fault_of(model, lambda: paddle.log(model(paddle.to_tensor(INPUTS)) - 500).mean().backward(), **options)


def test_a_fault_shows_as_its_report(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    fault = log_fault()
    assert "\x1b" not in str(fault)
    monkeypatch.delenv("FORCE_COLOR")
    capsys.readouterr()
    fault.show()
    assert capsys.readouterr().out == f"{fault}\n"
    assert repr(fault) == "<nanwatch.Fault: NaN in forward, step 0: log outside the model>"
    assert str(pickle.loads(pickle.dumps(fault))) == str(fault)


def test_its_html_holds_names_as_text_and_styles_only_itself():
    fault = log_fault()
    fault.layer = "<script>"
    page = fault._repr_html_()
    assert "&lt;script&gt;" in page and "<script>" not in page
    style = re.search("<style>(.*)</style>", page, re.S)[1]
    selectors = [each for rule in style.splitlines() for each in rule.partition("{")[0].split(",")]
    assert all(".nanwatch" in selector for selector in selectors)


def test_the_tensors_of_a_forward_fault():
    tensors = log_fault().tensors()
    assert tensors.inputs[0].max() < 0 and np.isnan(tensors.output).all() and tensors.upstream == []
    assert [array.tolist() for array in tensors.batch.values()] == [INPUTS.tolist()]


def test_the_tensors_of_a_backward_fault():
    model = nn.Linear(4, 4)
    fault = fault_of(model, lambda: ((model(paddle.to_tensor(INPUTS)) * 0).sqrt() * 3).sum().backward())
    tensors = fault.tensors()
    assert (tensors.inputs[0] == 0).all() and (tensors.upstream[0] == 3).all() and np.isinf(tensors.output).all()


def test_stand_ins_and_lost_files_are_never_given_as_the_tensors():
    with pytest.raises(nanwatch.UnreadableFile, match="bundle_data=False"):
        log_fault(bundle_data=False).tensors()
    fault = log_fault(bundle_limit=1)
    with pytest.warns(nanwatch.NanWatchWarning, match="bundle_limit"):
        assert fault.tensors() == ([], None, [], {})
    shutil.rmtree(fault.path)
    with pytest.raises(nanwatch.UnreadableFile, match="no longer exists"):
        fault.tensors()


def test_in_a_real_kernel():
    manager = pytest.importorskip("jupyter_client.manager")
    kernel = manager.KernelManager(transport="ipc", ip="kernel")
    kernel.start_kernel(env=environment())
    client = kernel.client()
    client.start_channels()

    def run(cell):
        """Return the cell's outputs by their type, and what it printed by the stream's name."""
        outputs = {}

        def keep(message):
            content = message["content"]
            outputs.update(content.get("data", {}))
            if message["msg_type"] == "stream":
                outputs[content["name"]] = outputs.get(content["name"], "") + content["text"]
            if message["msg_type"] == "error":
                outputs["error"] = content["ename"]

        client.execute_interactive(cell, output_hook=keep, timeout=120)
        return outputs

    try:
        client.wait_for_ready(120)
        run("import paddle, nanwatch\nmodel = paddle.nn.Linear(4, 4)")
        for _ in range(2):
            assert "error" not in run("watch = nanwatch.attach(model)")
        stopped = run("paddle.log(model(paddle.ones([2, 4])) - 500).mean().backward()")
        assert (stopped["error"], stopped["stderr"].count("Next:")) == ("NonFiniteError", 1)
        assert "log outside the model" in run("watch.faults[-1]")["text/html"]
        assert "paddle.log(model(" in run("watch.faults[-1].show()")["stdout"]
        assert run("watch.faults[-1].tensors().output.shape")["text/plain"] == "(2, 4)"
        assert "error" not in run("model(paddle.ones([2, 4])).mean().backward()")
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
