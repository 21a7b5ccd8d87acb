"""Runs the programs of this corpus, with and without a watch."""

import contextlib
import io
import re
import warnings
from pathlib import Path
from typing import List, NamedTuple, Optional

import nanwatch

RUNS = Path(__file__).parent


class Run(NamedTuple):
    score: Optional[float]  # None if the run was stopped
    faults: List[nanwatch.Fault]
    warnings: List[str]

    @property
    def rollbacks(self):
        return sum(fault.action == "rollback" for fault in self.faults)

    @property
    def onset(self):
        """The first onset that the user was told of."""
        for message in self.warnings:
            match = re.search(r"blow up near step (\d+)", message)
            if match:
                return int(match.group(1))
        for fault in self.faults:
            return fault.onset
        return None


def run_unwatched(train, **keywords):
    return train(lambda model, optimizer: None, **keywords)


def run_watched(train, **options):
    watches = []
    score = None
    with contextlib.ExitStack() as stack:
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always", nanwatch.NanWatchWarning)
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        stack.enter_context(contextlib.suppress(nanwatch.NonFiniteError))

        def attach(model, optimizer):
            watches.append(stack.enter_context(nanwatch.attach(model, optimizer, **options)))

        score = train(attach)
    faults = [fault for watch in watches for fault in watch.faults]
    messages = [str(each.message) for each in caught if each.category is nanwatch.NanWatchWarning]
    return Run(score, faults, messages)
