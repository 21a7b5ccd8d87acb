"""Gives samples their index and name: from the data set that they came from, and from `describe_sample`."""

from __future__ import annotations

import dataclasses
import time
from typing import Any, Callable

from ..core.interruptions import is_interruption
from ..fault import Fault, Sample
from ..framework import data_sets, loaders
from ..framework.observers import unobserved
from ..messages import say
from ..report.notices import suppress_internal_errors
from .reloading import doubt_after_reload, may_replace_samples
from .sample_labels import as_label

_SECONDS_FOR_RELOADS = 1.0  # the samples that are left after that get no index and no name


def with_records(samples: list[Sample], loaded: loaders.Batch) -> list[Sample]:
    """Return the samples of a loader's batch, each with its index and file as far as those can be trusted."""
    if loaded.may_be_reordered and len(loaded.indices or ()) > 1:
        return [_without_record(sample, "reordered") for sample in samples]
    deadline = time.monotonic() + _SECONDS_FOR_RELOADS
    described = list(samples)
    with suppress_internal_errors("names of the samples"):
        for number, sample in enumerate(samples):
            located = loaded.locate(sample.position)
            if located is None:
                break
            doubt = None
            if located.record.can_reload or may_replace_samples(located.data_set):
                if number and time.monotonic() > deadline:
                    break
                doubt = doubt_after_reload(located, loaded, sample.position)
            described[number] = _with_record(sample, located.record, doubt)
    return described


def _with_record(sample: Sample, record: data_sets.Record, doubt: str | None) -> Sample:
    if doubt in ("replaced", "differs"):
        return _without_record(sample, doubt)
    if record.is_mixed:
        doubt = "mixed"
    return dataclasses.replace(sample, index=record.index, name=record.name, doubt=doubt)


def _without_record(sample: Sample, doubt: str) -> Sample:
    if sample.labels:  # those came with the sample itself, so it is known all the same
        return sample
    return dataclasses.replace(sample, doubt=doubt)


def add_users_names(fault: Fault, describe_sample: Callable[[int], Any] | None) -> None:
    """Name the samples with the user's callable. It knows the training data, so evaluation does not ask it."""
    if describe_sample is None or not fault.training:
        return
    errors = []
    samples = []
    for sample in fault.samples:
        try:
            with unobserved():
                samples.append(_with_users_name(sample, describe_sample))
        except Exception as error:
            if is_interruption(error):
                raise
            errors.append(type(error).__name__)  # its text may hold a sample's name, and notes go into files
            samples.append(sample)
    fault.samples = samples
    if errors:
        fault.notes.append(say("note.describe_sample", error=errors[0]))


def _with_users_name(sample: Sample, describe_sample: Callable[[int], Any]) -> Sample:
    if sample.index is None:
        return sample
    name = describe_sample(sample.index)
    if name is None:
        return sample
    return dataclasses.replace(sample, name=str(as_label(name)))
