"""A tiny Llama under a Trainer. As a script it gets a NaN at global step 4, and takes a kind and switches."""

import zlib  # noqa: F401  Paddle 2.6 crashes at the import of pyarrow unless zlib was loaded before it

# isort: split
import importlib
import runpy
import sys
from pathlib import Path

import paddle

from nanwatch.integrations.trainer import NanWatchCallback

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "with_trainer.py"))
TOOLKIT = EXAMPLE["Trainer"].__module__.partition(".")[0]
ACCUMULATION = {"paddlenlp": 2, "paddleformers": 1}[TOOLKIT]  # PaddleFormers cannot accumulate on the CPU


def build(kind="full", bad_step=None, callbacks=(), **arguments):
    arguments = EXAMPLE["TrainingArguments"](
        "output",
        device="cpu",
        report_to="none",
        max_steps=6,
        save_steps=2,
        learning_rate=1e-2,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=ACCUMULATION,
        **EXAMPLE["FOR_THE_CPU"],
        **arguments,
    )
    llama = EXAMPLE["llama"]()
    model = llama
    if kind == "lora":
        peft = importlib.import_module(f"{TOOLKIT}.peft")
        model = peft.LoRAModel(llama, peft.LoRAConfig(target_modules=[".*o_proj.*"], r=2))
        model.mark_only_lora_as_trainable()
    trainer = EXAMPLE["Trainer"](model, args=arguments, train_dataset=EXAMPLE["Tokens"](), callbacks=list(callbacks))

    def spoil(layer, inputs, output):
        if trainer.state.global_step + 1 == bad_step:
            return paddle.sqrt(output - 99)
        return None

    llama.lm_head.register_forward_post_hook(spoil)
    return trainer


if __name__ == "__main__":
    switches = dict.fromkeys(sys.argv[2:], True)
    if switches.pop("callback", False):
        switches["callbacks"] = [NanWatchCallback()]
    build(sys.argv[1], bad_step=4, **switches).train()
