"""A tiny Llama under the PaddleFormers or PaddleNLP Trainer, with a learning rate that would ruin every checkpoint."""

import numpy as np
import paddle

import nanwatch
from nanwatch.integrations.trainer import NanWatchCallback

try:
    from paddleformers.trainer import Trainer, TrainingArguments
    from paddleformers.transformers import LlamaConfig, LlamaForCausalLM

    FOR_THE_CPU = {"amp_master_grad": False}
except ImportError:
    from paddlenlp.trainer import Trainer, TrainingArguments
    from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM

    FOR_THE_CPU = {}


class Tokens(paddle.io.Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        tokens = np.random.RandomState(index).randint(3, 64, 8)
        return {"input_ids": tokens, "labels": tokens}


def llama():
    paddle.seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2, num_key_value_heads=2, fuse_rms_norm=False))


def build(callbacks, learning_rate, output_dir):
    device = paddle.get_device().split(":")[0]
    schedule = {"max_steps": 6, "save_steps": 1, "learning_rate": learning_rate}
    arguments = TrainingArguments(output_dir, device=device, report_to="none", **schedule, **FOR_THE_CPU)
    return Trainer(llama(), args=arguments, train_dataset=Tokens(), eval_dataset=Tokens(), callbacks=callbacks)


if __name__ == "__main__":
    try:
        build([NanWatchCallback()], 1e30, "output").train()
    except nanwatch.NonFiniteError as stop:
        print("Stopped at", stop.fault.position)
