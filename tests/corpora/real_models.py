"""Models that were not written for these tests, each with inputs for it."""

import importlib.util
import runpy

import paddle
from paddle import nn
from paddle.vision import models

from tests.support import ROOT

SMALL = {"num_classes": 4}


def vision(make, side=32, channels=3, **keywords):
    return lambda: (make(**(keywords or SMALL)), [paddle.randn([2, channels, side, side])])


def recurrent(make):
    return lambda: (make(), [paddle.randn([3, 6, 8])])


def transformer():
    mask = paddle.triu(paddle.full([5, 5], float("-inf")), 1)
    return nn.Transformer(16, 2, 2, 2, 32), [paddle.randn([2, 7, 16]), paddle.randn([2, 5, 16]), None, mask]


def gan():
    generator = nn.Sequential(
        nn.Conv2DTranspose(8, 8, 4), nn.BatchNorm2D(8), nn.ReLU(), nn.Conv2DTranspose(8, 1, 4, 2, 1), nn.Tanh()
    )
    critic = nn.Sequential(
        nn.utils.spectral_norm(nn.Conv2D(1, 8, 4, 2, 1)), nn.LeakyReLU(0.2), nn.Flatten(), nn.Linear(128, 1)
    )
    return nn.Sequential(generator, critic), [paddle.randn([4, 8, 1, 1])]


def llama():
    return runpy.run_path(str(ROOT / "examples" / "with_trainer.py"))["llama"](), [paddle.randint(3, 64, [2, 8])]


REAL_MODELS = {
    "LeNet": vision(models.LeNet, 28, 1),
    "AlexNet": vision(models.alexnet, 64, num_classes=0),
    "VGG": vision(models.vgg11, num_classes=0, batch_norm=True),
    "GoogLeNet": vision(models.googlenet, 64, num_classes=0, with_pool=False),
    "InceptionV3": vision(models.inception_v3, 107),
    "ResNet": vision(models.resnet18, 48),
    "ResNeXt": vision(models.resnext50_32x4d, 48),
    "WideResNet": vision(models.wide_resnet50_2, 48),
    "DenseNet": vision(models.densenet121, 64),
    "MobileNetV1": vision(models.mobilenet_v1, 48),
    "MobileNetV2": vision(models.mobilenet_v2, 48),
    "MobileNetV3": vision(models.mobilenet_v3_small, 48),
    "ShuffleNetV2": vision(models.shufflenet_v2_x0_25, 48),
    "SqueezeNet": vision(models.squeezenet1_1, 48),
    "Transformer": transformer,
    "SimpleRNN": recurrent(lambda: nn.SimpleRNN(8, 8, 2)),
    "LSTM": recurrent(lambda: nn.LSTM(8, 8, 2, direction="bidirect", dropout=0.2)),
    "GRU": recurrent(lambda: nn.GRU(8, 8)),
    "cells": recurrent(lambda: nn.BiRNN(nn.LSTMCell(8, 8), nn.LSTMCell(8, 8))),
    "GAN": gan,
}
if importlib.util.find_spec("paddleformers") or importlib.util.find_spec("paddlenlp"):
    REAL_MODELS["Llama"] = llama


def build(name):
    paddle.seed(0)
    return REAL_MODELS[name]()


def loss_of(model, inputs):
    output = model(*inputs)
    if not paddle.is_tensor(output):
        output = output[0]
    return output.square().mean()
