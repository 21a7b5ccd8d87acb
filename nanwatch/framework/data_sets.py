"""Finds the record behind an index of a data set. The toolkits' data sets are known by their attributes."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import paddle

_WHOLE_NUMBERS = (int, np.integer)
_PATHS = (str, os.PathLike)
_INDEX_IN_MULTI_SCALE_KEY = 2  # the samplers of PaddleClas and PaddleOCR give (width, height, index, ...)
_ORDER_ATTRIBUTES = frozenset(["indices", "datasets", "data_lines", "data_idx_order_list"])
_MIXING_EPOCHS = ("mixup_epoch", "cutmix_epoch", "mosaic_epoch", "pre_img_epoch")


@dataclass(frozen=True)
class Record:
    """What a data set's own lists say of one sample."""

    index: int | None  # None if the data set has shuffled its list, so that the user cannot look the index up
    name: str | None = None
    is_mixed: bool = False  # the data set may put parts of other samples into it
    can_reload: bool = False  # it is safe to load it again, and that gives what goes into the batch


class Located(NamedTuple):
    """A record, with the data set that loads it and its key there."""

    record: Record
    data_set: Any
    key: Any


def has_own_order(data_set: Any) -> bool:
    """Return whether the data set turns a sampler's index into another."""
    return not _ORDER_ATTRIBUTES.isdisjoint(getattr(data_set, "__dict__", ()))


def locate(data_set: Any, key: Any) -> Located:
    """Find the record for what a sampler gave. The index of a `Subset` becomes that in the data set it was cut from."""
    if isinstance(data_set, paddle.io.Subset):
        return locate(data_set.dataset, data_set.indices[key])
    if not hasattr(data_set, "cumulative_sizes") or not hasattr(data_set, "datasets"):
        return Located(_record_of(data_set, key), data_set, key)

    part = int(np.searchsorted(data_set.cumulative_sizes, key, side="right"))  # of a ConcatDataset
    starts = [0, *data_set.cumulative_sizes]
    located = locate(data_set.datasets[part], key - starts[part])
    if located.record.index is None:
        return located
    return located._replace(record=replace(located.record, index=int(key)))


def _record_of(data_set: Any, key: Any) -> Record:
    index = None
    if isinstance(key, _WHOLE_NUMBERS):
        index = int(key)
    for read in (_paddleocr_lines, _paddleocr_lmdb, _paddleclas, _paddledet, _paddleseg):
        try:
            record = read(data_set, key)
        except (AttributeError, LookupError, TypeError, ValueError):  # it is not that toolkit's
            continue
        if record is not None:
            return record
    if hasattr(data_set, "data_lines") and hasattr(data_set, "do_shuffle"):  # one of PaddleOCR's other data sets
        return Record(None)
    return Record(index)


def _index_in(key: Any) -> int:
    if isinstance(key, _WHOLE_NUMBERS):
        return int(key)
    return int(key[_INDEX_IN_MULTI_SCALE_KEY])


def _paddleocr_lines(data_set: Any, key: Any) -> Record | None:
    order = data_set.data_idx_order_list
    if getattr(data_set, "ds_width", False) and key[_INDEX_IN_MULTI_SCALE_KEY + 1] is not None:
        order = data_set.wh_ratio_sort
    line = data_set.data_lines[order[_index_in(key)]]
    if isinstance(line, bytes):
        line = line.decode(errors="replace")
    file = line.rstrip("\r\n").split(getattr(data_set, "delimiter", "\t"))[0]
    path = os.path.join(getattr(data_set, "data_dir", ""), file)
    return Record(None, path, _adds_other_images(data_set), can_reload=True)


def _paddleocr_lmdb(data_set: Any, key: Any) -> Record | None:
    database, number = data_set.data_idx_order_list[key]
    folder = data_set.lmdb_sets[int(database)]["dirpath"]
    return Record(None, f"{folder}, record {int(number)}", _adds_other_images(data_set), can_reload=True)


def _adds_other_images(data_set: Any) -> bool:
    return any(getattr(op, "ext_data_num", 0) for op in getattr(data_set, "ops", ()))


def _paddleclas(data_set: Any, key: Any) -> Record | None:
    if not hasattr(data_set, "_img_root") and not hasattr(data_set, "_cls_path"):
        return None
    index = _index_in(key)
    path = data_set.images[index]
    if not isinstance(path, _PATHS):
        return None
    return Record(index, str(path), can_reload=True)


def _paddledet(data_set: Any, key: Any) -> Record | None:
    index = int(key) % len(data_set.roidbs)  # with `repeat`, the data set is several times as long as its list
    epoch = getattr(data_set, "_epoch", 0)
    # 0 means every epoch. The last epoch counts too, since a worker's copy of the data set can be one behind.
    limits = [getattr(data_set, name, -1) for name in _MIXING_EPOCHS]
    is_mixed = any(limit == 0 or epoch <= limit for limit in limits)
    return Record(index, str(data_set.roidbs[index]["im_file"]), is_mixed)


def _paddleseg(data_set: Any, key: Any) -> Record | None:
    files = data_set.file_list[key]
    if not isinstance(files, (list, tuple)) or not isinstance(files[0], _PATHS) or not hasattr(data_set, "transforms"):
        return None
    paths = [str(file) for file in files if isinstance(file, _PATHS)]  # the image and its labels
    return Record(int(key), ", ".join(paths), can_reload=True)
