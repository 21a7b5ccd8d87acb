"""Reports a non-finite output of a `paddle.inference` Predictor, in a script under `nanwatch run`.

The exported model is run again in a child process, and the script always goes on.
"""

from __future__ import annotations

import dataclasses
from typing import Hashable, NamedTuple

import numpy as np
import paddle

from ..core.arrays import count_bad
from ..core.child import ChildFailed, call_in_child
from ..core.sites import user_site
from ..fault import Fault
from ..framework.exported.files import ModelFile
from ..framework.exported.layer import ExportedModel, checked_outputs
from ..framework.exported.program import CannotInterpret
from ..framework.predictors import Prediction, Source
from ..guard import handle
from ..messages import say
from ..options import Options
from ..report import console
from ..report.notices import Throttle, suppress_internal_errors, tell, warn
from ..report.wording import short_site
from ..settings import keywords_for
from ..storage import folder
from ..watch import Watch

_PATIENCE_SECONDS = 300


class _Finding(NamedTuple):
    """What the exported model did with the same inputs. With neither field, its infinities are meant."""

    fault: Fault | None = None
    remark: str | None = None


class PredictorWatch:
    """Checks the outputs of every Predictor in this process."""

    def __init__(self) -> None:
        self._runs = 0
        self._masks: set[Hashable] = set()
        self._reported: set[Hashable] = set()
        self._throttle = Throttle()

    def after_run(self, prediction: Prediction) -> None:
        """Diagnose the first of each kind of non-finite output, and mention the others."""
        with suppress_internal_errors("check of a Predictor"):
            if self._runs == 0:
                folder.notify("watch")
            self._runs += 1
            kinds = _bad_kinds(prediction.outputs)
            key = (prediction.source, tuple(kinds.items()))
            if not kinds or key in self._masks:
                return
            headline = _headline(kinds, self._runs)
            if key in self._reported:
                tell(say("predictor.again", headline=headline), is_printed=self._throttle.admits())
            else:
                self._diagnose(prediction, key, headline)

    def _diagnose(self, prediction: Prediction, key: Hashable, headline: str) -> None:
        finding = _ask_child(prediction, step=self._runs - 1)
        if finding.fault is not None:
            warn(say("predictor.reproduced", headline=headline))
            console.announce(finding.fault, ranks=False)
        elif finding.remark is not None:
            warn(say("predictor.remark", headline=headline, remark=finding.remark))
        else:
            self._masks.add(key)
            return
        self._reported.add(key)


def _bad_kinds(outputs: dict[str, np.ndarray]) -> dict[str, tuple[bool, ...]]:
    """Say for each non-finite output whether it holds NaN, Inf and -Inf."""
    kinds = {}
    for name, array in outputs.items():
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            kinds[name] = tuple(count > 0 for count in count_bad(array))
    return kinds


def _headline(kinds: dict[str, tuple[bool, ...]], run: int) -> str:
    name = max(kinds, key=kinds.__getitem__)
    has_nan = kinds[name][0]
    kind = "Inf"
    if has_nan:
        kind = "NaN"
    site = user_site()
    place = "?"
    if site is not None:
        place = short_site(site)
    return say("predictor.headline", kind=kind, name=name, run=run, site=place)


def _ask_child(prediction: Prediction, step: int) -> _Finding:
    if not prediction.source.has_files():
        return _unknown(prediction, say("unknown.exported_no_file"))
    try:
        return call_in_child(_examine, prediction, step, patience=_PATIENCE_SECONDS)
    except ChildFailed as failure:
        return _unknown(prediction, say("unknown.replay_failed", error=str(failure)))


def _unknown(prediction: Prediction, reason: str) -> _Finding:
    """Say that the op is unknown. As under a watch, -Inf alone is then taken for a mask."""
    if not any(has_nan or has_posinf for has_nan, has_posinf, _ in _bad_kinds(prediction.outputs).values()):
        return _Finding()
    return _Finding(remark=say("predictor.unknown", reason=reason))


# The rest of this file runs in the child process.


def _examine(prediction: Prediction, step: int) -> _Finding:
    """Run the exported model on the same inputs, and diagnose it if it fails in the same way."""
    source = prediction.source
    assert source.program_path is not None
    try:
        file = ModelFile(source.program_path, source.weights_path)
        inputs = {spec.name: prediction.inputs[spec.name] for spec in file.program.inputs}
        outputs = checked_outputs(file, list(inputs.values()))
    except CannotInterpret as error:
        return _unknown(prediction, error.args[0])

    kinds = _bad_kinds(dict(zip(prediction.outputs, outputs)))
    if not kinds:
        return _Finding(remark=_blame_engine(source))
    if kinds != _bad_kinds(prediction.outputs):
        return _Finding(remark=say("predictor.unknown", reason=say("unknown.predictor_differs")))
    fault = _fault_of(ExportedModel(file), inputs, step)
    if fault is None and any(has_nan for has_nan, _, _ in kinds.values()):
        return _unknown(prediction, say("unknown.predictor_differs"))
    return _Finding(fault)


def _blame_engine(source: Source) -> str:
    if source.uses_tensorrt:
        return say("predictor.tensorrt")
    return say("predictor.engine")


def _fault_of(model: ExportedModel, inputs: dict[str, np.ndarray], step: int) -> Fault | None:
    keywords = keywords_for({}) or {}
    watch = Watch(dataclasses.replace(Options(**keywords), on_fault="warn"))
    with watch, paddle.no_grad():
        handle.Handle(watch, model)
        watch.step = step
        model(**{name: paddle.to_tensor(array) for name, array in inputs.items()})
    if not watch.faults:
        return None
    return watch.faults[0]
