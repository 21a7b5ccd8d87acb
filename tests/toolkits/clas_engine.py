"""A stand-in for PaddleClas's Engine, which its wheel lacks, around the real PPLCNet. It runs on a YAML file."""

import copy
import sys

import numpy as np
import paddle
import yaml
from paddleclas.ppcls.arch.backbone import PPLCNet_x0_25


class Engine:
    def __init__(self, config, mode="train"):
        paddle.seed(0)
        self.config, self.mode = config, mode
        self.model = PPLCNet_x0_25(class_num=2)
        self.optimizer = [paddle.optimizer.Momentum(0.01, parameters=self.model.parameters())]

    def batch(self, epoch_id, index):
        images = np.random.RandomState(index).rand(4, 3, 32, 32).astype("float32")
        if [epoch_id, index] == self.config.get("bad_pixel"):
            images[2, 0, 5, 5] = np.nan
        return paddle.to_tensor(images), paddle.to_tensor([0, 1, 0, 1])

    def train(self):
        self.global_step = 0
        for epoch_id in (1, 2):
            self.model.train()
            for index in range(2):
                self.global_step += 1
                images, labels = self.batch(epoch_id, index)
                paddle.nn.functional.cross_entropy(self.model(images), labels).backward()
                self.optimizer[0].step()
                self.optimizer[0].clear_grad()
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
    with open(sys.argv[1]) as file:
        Engine(yaml.safe_load(file)).train()
