"""A tiny YOLOv3 in the real PaddleDetection Trainer. Usage: det_job.py CONFIG [CHECKPOINT]"""

import json
import os
import sys
from pathlib import Path

import cv2
import numpy as np
import paddle
from ppdet.core.workspace import global_config, load_config
from ppdet.data import transform
from ppdet.data.transform.operators import BaseOperator
from ppdet.engine import Trainer

CONFIG = """
{use_gpu: false, use_xpu: false, use_mlu: false, use_npu: false, log_iter: 100, save_dir: output, snapshot_epoch: 1,
 filename: tiny, metric: COCO, num_classes: 1, worker_num: 0, epoch: 3, architecture: YOLOv3,
 YOLOv3: {backbone: MobileNet, neck: PPYOLOTinyFPN, yolo_head: YOLOv3Head, post_process: BBoxPostProcess},
 MobileNet: {scale: 0.25, feature_maps: [13]},
 PPYOLOTinyFPN: {detection_block_channels: [16]},
 YOLOv3Head: {anchors: [[16, 16]], anchor_masks: [[0]], loss: YOLOv3Loss},
 YOLOv3Loss: {downsample: [32]},
 BBoxPostProcess: {decode: {name: YOLOBox}, nms: {name: MultiClassNMS}},
 TrainDataset: {name: COCODataSet, dataset_dir: ., image_dir: images, anno_path: boxes.json,
                data_fields: [image, gt_bbox, gt_class, is_crowd]},
 TrainReader: {batch_size: 2, shuffle: false, use_shared_memory: false, sample_transforms: [Decode: {}],
               batch_transforms: [NormalizeBox: {}, PadBox: {num_max_boxes: 2}, BboxXYXY2XYWH: {}, NormalizeImage: {},
                                  Spoil: {}, Permute: {},
                                  Gt2YoloTarget: {anchors: [[16, 16]], anchor_masks: [[0]], downsample_ratios: [32]}]},
 LearningRate: {base_lr: 0.001, schedulers: [!PiecewiseDecay {milestones: [2], use_warmup: false}]},
 OptimizerBuilder: {optimizer: {type: Momentum, momentum: 0.9}, regularizer: {type: L2, factor: 0.0005}},
 %s}
"""


class Spoil(BaseOperator):
    """$SPOIL is an image's id, and how many times it comes clean first."""

    def __init__(self):
        super().__init__()
        self.image, self.clean = map(int, os.environ.get("SPOIL", "0 0").split())

    def apply(self, sample, context=None):
        if sample["im_id"][0] == self.image:
            sample["image"][3, 3, 0] = np.nan if self.clean == 0 else sample["image"][3, 3, 0]
            self.clean -= 1
        return sample


transform.Spoil = Spoil  # the reader looks for its steps there


def write_data(section=""):
    """Four images, with the ids 101 to 104."""
    Path("images").mkdir(exist_ok=True)
    ids = range(101, 105)
    for id in ids:
        cv2.imwrite(f"images/{id}.png", np.random.RandomState(id).randint(0, 255, (64, 64, 3), "uint8"))
    images = [{"id": id, "file_name": f"{id}.png", "width": 64, "height": 64} for id in ids]
    box = {"category_id": 1, "bbox": [8, 8, 20, 24], "area": 480, "iscrowd": 0}
    boxes = [{"id": id, "image_id": id, **box} for id in ids]
    categories = [{"id": 1, "name": "thing"}]
    Path("boxes.json").write_text(json.dumps({"images": images, "annotations": boxes, "categories": categories}))
    Path("tiny.yml").write_text(CONFIG % section)


def trainer_for(path="tiny.yml"):
    paddle.seed(0)
    global_config.pop("nanwatch", None)
    return Trainer(load_config(path), mode="train")


if __name__ == "__main__":
    trainer = trainer_for(sys.argv[1])
    if len(sys.argv) > 2:
        trainer.resume_weights(sys.argv[2])
    trainer.train()
