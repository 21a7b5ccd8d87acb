"""One rank of a PaddleFormers Trainer with its default sharding. It writes what it saw to rankN.json."""

import atexit
import contextlib
import ctypes
import hashlib
import json
import runpy
from pathlib import Path

import numpy as np
import paddle
from paddle.distributed.fleet.utils import tensor_fusion_helper
from paddleformers.trainer import Trainer, TrainingArguments

import nanwatch
from nanwatch.integrations.trainer import NanWatchCallback
from tests.support import ROOT

libc = ctypes.CDLL(None)
atexit.register(libc.on_exit, libc._exit, None)  # as in job.py
tensor_fusion_helper.alignment["hostdev"] = 256
example = runpy.run_path(str(ROOT / "examples" / "with_trainer.py"))
RANK = paddle.distributed.get_rank()
ARGUMENTS = TrainingArguments(
    "output", device="hostdev", report_to="none", max_steps=4, save_strategy="no", bf16=True, fp16_opt_level="O2"
)


def run(callback=None, is_bad=False):
    model = example["llama"]()
    trainer = Trainer(model, args=ARGUMENTS, train_dataset=example["Tokens"](), callbacks=[callback] * bool(callback))

    def spoil(layer, inputs, outputs):
        is_due = is_bad and (RANK, trainer.state.global_step) == (1, 2)
        return (paddle.log(-outputs[0]) if is_due else outputs[0], *outputs[1:])

    model.register_forward_post_hook(spoil)
    with contextlib.suppress(nanwatch.NonFiniteError):
        trainer.train()
    weights = np.concatenate([weight.numpy().ravel() for weight in model.parameters()])
    return {
        "optimizer": type(trainer.optimizer._inner_opt).__name__,
        "faults": [[fault.rank, fault.op, fault.action] for fault in callback.faults] if callback else [],
        "steps": trainer.state.global_step,
        "is_finite": bool(np.isfinite(weights).all()),
        "weights": hashlib.sha256(weights).hexdigest(),
    }


seen = {
    "plain": run(),
    "healthy": run(NanWatchCallback()),
    "stop": run(NanWatchCallback(), is_bad=True),
    "skip": run(NanWatchCallback(on_fault="skip"), is_bad=True),
}
Path(f"rank{RANK}.json").write_text(json.dumps(seen))
