"""The index and the name of a bad sample must lead to its record."""

import functools
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from paddle.io import DataLoader, Subset

import nanwatch
from tests.support import batch, fault_of, needs_paddle_3_3, tensor


def pixels(file):
    if "corrupt" in file:
        raise OSError(file)
    values = np.random.RandomState(sum(file.encode())).rand(4).astype("float32")
    if "blank" in file:
        values[:] = np.nan
    return values


def files_with(**places):
    files = [f"{number}.png" for number in range(12)]
    for name, place in places.items():
        files[place] = f"{name}.png"
    return files


class Plain(paddle.io.Dataset):
    def __init__(self, files):
        self.files = files

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return pixels(self.files[index]), index % 3


class LikePaddleClas(Plain):
    def __init__(self, files, substitute=0):
        super().__init__(files)
        self._img_root = "data"
        self.images = files
        self.substitute = substitute

    def __getitem__(self, index):
        try:
            return pixels(self.images[index]), 0
        except OSError:
            return self.__getitem__(self.substitute)


class LikePaddleOCR(Plain):
    def __init__(self, files, ops=()):
        super().__init__(files)
        self.data_lines = [f"{file}\ttext\n".encode() for file in reversed(files)]
        self.data_idx_order_list = list(range(len(files)))
        self.data_dir = "data"
        self.ops = ops

    def __getitem__(self, index):
        return pixels(self.data_lines[self.data_idx_order_list[index]].decode().split("\t")[0]), index


def fault_in(data_set, loader_options=None, **options):
    model = nn.Linear(4, 2)

    def epoch():
        for each in DataLoader(data_set, batch_size=4, **(loader_options or {})):
            model(each[0]).mean().backward()

    return fault_of(model, epoch, **options)


def records(fault):
    return [(sample.index, sample.name, sample.labels, sample.doubt) for sample in fault.samples]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_data_set_that_shuffles_its_list_gives_the_file_and_no_index(workers, capfd):
    fault = fault_in(LikePaddleOCR(files_with(blank=2)), {"num_workers": workers, "shuffle": True})
    assert records(fault) == [(None, "data/blank.png", {}, None)]
    assert "data/blank.png" in capfd.readouterr().err


def test_a_data_set_that_adds_other_images_is_said_to():
    fault = fault_in(LikePaddleOCR(files_with(blank=2), [SimpleNamespace(ext_data_num=2)]))
    assert records(fault) == [(None, "data/blank.png", {}, "mixed")]


def test_a_file_that_failed_to_load_is_not_blamed_for_its_substitute():
    fault = fault_in(LikePaddleClas(files_with(corrupt=1, blank=9), substitute=9))
    assert records(fault) == [(None, None, {}, "replaced")]


def test_a_list_that_a_worker_has_shuffled_names_no_file():
    data_set = LikePaddleClas(files_with(blank=9))
    fault = fault_in(data_set, {"num_workers": 1, "worker_init_fn": lambda _: data_set.images.reverse()})
    assert records(fault) == [(None, None, {}, "differs")]


def test_loading_a_sample_again_draws_no_random_numbers():
    class Noisy(LikePaddleClas):
        def __getitem__(self, index):
            return super().__getitem__(index)[0] + np.float32(np.random.rand() + random.random()), 0

    model = nn.Linear(4, 2)
    data_set = Noisy(files_with(blank=9))

    def epoch():
        for each in list(DataLoader(data_set, batch_size=4)):
            np.random.seed(0)
            random.seed(0)
            model(each[0]).mean().backward()

    assert records(fault_of(model, epoch)) == [(9, "blank.png", {}, None)]
    assert (np.random.rand(), random.random()) == (np.random.RandomState(0).rand(), random.Random(0).random())


def test_a_subset_gives_the_index_in_the_whole_data_set():
    files = files_with(blank=9)
    fault = fault_in(Subset(Subset(Plain(files), [3, 9, 5, 7, 1]), [4, 3, 2, 1]), describe_sample=files.__getitem__)
    assert records(fault) == [(9, "blank.png", {}, None)]


@pytest.mark.skipif(not hasattr(paddle.io, "ConcatDataset"), reason="this Paddle has no ConcatDataset")
def test_a_concatenated_data_set_gives_the_file_of_its_part():
    both = paddle.io.ConcatDataset([LikePaddleClas(files_with()), LikePaddleClas(files_with(blank=0))])
    assert records(fault_in(both)) == [(12, "blank.png", {}, None)]


def test_the_report_is_made_when_describe_sample_raises():
    fault = fault_in(Plain(files_with(blank=9)), describe_sample={}.__getitem__)
    assert records(fault) == [(9, None, {}, None)]
    assert "describe_sample raised KeyError" in fault.notes[-1]


@pytest.mark.parametrize("bundle_data", [True, False])
def test_names_are_data(bundle_data, capfd):
    fault_in(
        Plain(files_with(blank=9)), describe_sample=lambda index: f"\x1b[2Jpatient{index}", bundle_data=bundle_data
    )
    files = [path for path in Path("nanwatch_runs").rglob("*") if path.is_file()]
    assert any(b"patient9" in path.read_bytes() for path in files) == bundle_data
    assert "\\x1b[2Jpatient9" in capfd.readouterr().err


def test_describe_sample_is_not_asked_about_the_validation_set(warned):
    model = nn.Linear(4, 2)
    with nanwatch.attach(model, on_eval_fault="warn", describe_sample="train/{}.png".format) as watch:
        model(batch()).mean().backward()
        model.eval()
        with paddle.no_grad():
            for images, _ in DataLoader(Plain(files_with(blank=9)), batch_size=4):
                model(images)
    warned()
    assert [records(fault) for fault in watch.faults] == [[(9, None, {}, None)]]


def test_describe_sample_must_be_callable():
    with pytest.raises(TypeError, match="describe_sample must be a callable"):
        nanwatch.attach(nn.Linear(4, 2), describe_sample=["a.png"])


def test_a_batch_of_only_bad_samples_points_at_the_preprocessing():
    assert "preprocessing" in fault_in(Plain(["blank.png"] * 4)).advice
    assert "preprocessing" not in fault_in(Plain(files_with(blank=9))).advice


class Texts(paddle.io.Dataset):
    """Texts 4 and 5 have no label."""

    def __len__(self):
        return 8

    def __getitem__(self, index):
        labels = np.arange(5)
        if index in (4, 5):
            labels[:] = -100
        return {"tokens": np.arange(5), "labels": labels}


def by_count(each, labels):
    mask = (labels[:, 1:] != -100).astype("float32")
    return (each[:, 1:] * mask).sum() / mask.sum()


def by_whole_count(each, labels):
    return each.sum() / (labels != -100).astype("int64").sum().astype("float32")


def by_positive_losses(each, labels):
    mask = paddle.where(each > 0, paddle.ones_like(each), paddle.zeros_like(each))
    return (each * mask).sum() / mask.sum()


def by_selection(each, labels):
    return paddle.masked_select(each, labels != -100).mean()


def of_last_sample(each, labels):
    mask = (labels != -100).astype("float32")[-1]
    return (each[-1] * mask).sum() / mask.sum()


@pytest.mark.parametrize(
    ("mean", "size", "indices"),
    [
        (by_count, 1, [4]),
        (by_count, 2, [4, 5]),
        (by_whole_count, 2, [4, 5]),
        (by_positive_losses, 1, [4]),
        pytest.param(by_selection, 2, [4, 5], marks=needs_paddle_3_3),  # 2.6 raises at the mean of nothing
        (of_last_sample, 3, [5]),
        (of_last_sample, 5, [4]),
    ],
)
def test_an_empty_mask_names_its_key_and_its_samples(mean, size, indices):
    model = nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 8))

    def epoch():
        for texts in DataLoader(Texts(), batch_size=size):
            each = F.cross_entropy(model(texts["tokens"]), texts["labels"].unsqueeze(-1), reduction="none")
            mean(each.squeeze(-1), texts["labels"]).backward()

    fault = fault_of(model, epoch)
    assert ([sample.index for sample in fault.samples], fault.cause.subject) == (indices, "texts['labels']")
    assert fault.advice.startswith("fix or drop these samples")


def test_a_mask_that_the_model_makes_blames_no_sample():
    model = nn.Linear(4, 2)

    def step():
        output = model(batch())
        mask = (output > 1e6).astype("float32")
        ((output * mask).sum() / mask.sum()).backward()

    assert fault_of(model, step).samples == []


def test_a_call_of_forward_names_the_real_input_and_no_feature():
    class Ranker(nn.Layer):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(20, 3)
            self.top = nn.Linear(7, 1)

        def forward(self, slot, dense):
            return self.top(paddle.concat([self.embedding(slot), dense], axis=1))

    model = Ranker()

    def step():
        features = [tensor(range(10, 16), "int64"), batch(poison=np.nan)]
        model.forward(*features).mean().backward()

    fault = fault_of(model, step)
    assert (fault.output.shape, fault.samples) == ([6, 4], [nanwatch.Sample(2)])
    assert fault.subject in ("dense", "features[1]")


def stacked(samples):
    return np.stack([values for values, _ in samples]), np.array([label for _, label in samples])


def by_label(samples):
    return stacked(sorted(samples, key=lambda sample: -sample[1]))


def sorts_in_place(samples, descending):
    samples.sort(key=lambda sample: sample[1], reverse=descending)
    return stacked(samples)


class Collator:
    def __call__(self, samples):
        return stacked([samples[index] for index in self.order(samples)])

    def order(self, samples):
        return np.argsort([-label for _, label in samples])


@pytest.mark.parametrize(
    "collate",
    [by_label, functools.partial(sorts_in_place, descending=True), Collator(), lambda samples: by_label(samples)],
)
def test_no_index_is_given_if_the_collate_fn_may_have_moved_the_sample(collate):
    fault = fault_in(Plain(files_with(blank=6)), {"collate_fn": collate})
    assert [(sample.index, sample.doubt) for sample in fault.samples] == [(None, "reordered")]
    assert "the collate_fn may change the order" in str(fault)


def test_a_collate_fn_that_keeps_the_order_keeps_the_index():
    fault = fault_in(Plain(files_with(blank=6)), {"collate_fn": stacked})
    assert [(sample.index, sample.doubt) for sample in fault.samples] == [(6, None)]


class Sequences(paddle.io.Dataset):
    """Record 5 has a NaN at its third time step."""

    def __init__(self, length):
        self.values = np.random.RandomState(0).randn(8, length, 4).astype("float32")
        self.values[5, 2, 0] = np.nan

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return self.values[index]


@pytest.mark.parametrize("length", [4, 6])
@pytest.mark.parametrize(("time_major", "indices"), [(False, [5]), (True, [])])
def test_a_time_step_is_not_taken_for_a_sample(length, time_major, indices):
    model = nn.GRU(4, 3, time_major=time_major)
    collate = functools.partial(np.stack, axis=int(time_major))

    def run():
        for sequences in DataLoader(Sequences(length), batch_size=4, collate_fn=collate):
            model(sequences)[0].sum().backward()

    assert [sample.index for sample in fault_of(model, run).samples] == indices
