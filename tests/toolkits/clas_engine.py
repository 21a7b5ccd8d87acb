"""A stand-in for PaddleClas's Engine, which its wheel lacks.

It has the real PPLCNet, EMA, loader of checkpoints and logger, and it runs on a YAML file.
"""

import copy
import sys

import numpy as np
import paddle
import yaml
from paddleclas.ppcls.arch.backbone import PPLCNet_x0_25
from paddleclas.ppcls.utils import logger, save_load
from paddleclas.ppcls.utils.ema import ExponentialMovingAverage


class Loss(paddle.nn.Layer):
    def __init__(self, has_weight):
        super().__init__()
        self.offset = 0.0
        if has_weight:
            self.offset = paddle.create_parameter([2], "float32")

    def forward(self, logits, labels):
        return paddle.nn.functional.cross_entropy(logits + self.offset, labels)


class Engine:
    def __init__(self, config, mode="train"):
        paddle.seed(0)
        self.config, self.mode = config, mode
        self.model = PPLCNet_x0_25(class_num=2)
        self.optimizer = [paddle.optimizer.Momentum(0.01, parameters=self.model.parameters())]
        self.train_loss_func = Loss(config.get("loss_weight"))
        if config.get("loss_weight"):
            self.optimizer.insert(0, paddle.optimizer.Adam(0.1, parameters=self.train_loss_func.parameters()))
        self.model_ema = None
        if config.get("ema"):
            self.model_ema = ExponentialMovingAverage(self.model, 0.9)

    def load(self, checkpoints):
        """Load as the real Engine does for `Global.checkpoints`, and return the count of epochs done."""
        logger.init_logger()
        ema = getattr(self.model_ema, "module", None)
        config = {"checkpoints": checkpoints}
        return save_load.init_model(config, self.model, self.optimizer, self.train_loss_func, ema)["epoch"]

    def batch(self, epoch_id, index):
        images = np.random.RandomState(index).rand(4, 3, 32, 32).astype("float32")
        if [epoch_id, index] == self.config.get("bad_pixel"):
            images[2, 0, 5, 5] = np.nan
        return paddle.to_tensor(images), paddle.to_tensor([0, 1, 0, 1])

    def train(self, epochs=(1, 2)):
        self.global_step = 0
        for epoch_id in epochs:
            self.model.train()
            for index in range(2):
                self.global_step += 1
                images, labels = self.batch(epoch_id, index)
                self.train_loss_func(self.model(images), labels).backward()
                for optimizer in self.optimizer:
                    optimizer.step()
                    optimizer.clear_grad()
            self.eval(epoch_id)
            paddle.save(self.model.state_dict(), "output/latest.pdparams")
            if self.config.get("export") and epoch_id == 1:
                self.export("output/inference")

    @paddle.no_grad()
    def eval(self, epoch_id=0):
        self.model.eval()
        return self.model(self.batch(0, 0)[0]).argmax(axis=1)

    def export(self, path):
        model = copy.deepcopy(self.model)
        model.eval()
        paddle.jit.save(paddle.jit.to_static(model, input_spec=[paddle.static.InputSpec([None, 3, 32, 32])]), path)


if __name__ == "__main__":
    logger.init_logger(log_file="output/train.log")
    with open(sys.argv[1]) as file:
        Engine(yaml.safe_load(file)).train()
