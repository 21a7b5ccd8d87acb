"""Makes one rescue checkpoint: writes it when an exception is met, and at exit names its files and describes them."""

from __future__ import annotations

import contextlib
from types import FrameType
from typing import Mapping, Sequence

from ...core.sites import is_user_frame
from ...errors import brief
from ...framework import distributed, optimizers
from ...framework.layers import Layer
from ...framework.optimizers import Optimizer
from ...messages import say
from ...report.notices import suppress_internal_errors
from ...report.wording import short_path
from ...storage import folder
from ...storage.drafts import FolderLock
from ...storage.rescue import RescueNote
from ..loop import Rescued, ResumePlan
from ..model import WatchedModel
from ..session import Session
from .first_weights import FirstWeights
from .occasion import Divergence, Occasion
from .rescue_files import WRITE_ERRORS, RescueFiles
from .rescue_state import LeftOut, NoRescue, RescueState

_MAX_NAMES = 3
_SECONDS_FOR_ANOTHER_RANK = 120.0


class Rescue:
    """The rescue checkpoint of all the watched models. Once it is written, it keeps no model alive."""

    def __init__(self, session: Session, models: Sequence[WatchedModel], occasion: Occasion) -> None:
        self.folder = session.files.folder(models[0].out_dir).path
        self._occasion = occasion
        self._loop = models[0].attachment.loop
        self._is_part = not all(map(session.ranks.hold_copies_of, models))
        self._lock = FolderLock(self.folder)
        self._is_left_to_another_rank = False
        self._files: RescueFiles | None = None
        self._lines: list[str] = []
        self._unknown_variables: list[str] = []  # a sentence for each
        self._may_resume = False
        self._plan: ResumePlan | None = None

    @property
    def size(self) -> int:
        """How many bytes were written."""
        if self._files is None:
            return 0
        return self._files.size

    def write(self, models: Mapping[WatchedModel, FirstWeights | None], frames: Sequence[FrameType]) -> None:
        """Write the present state into unnamed files, or keep the reason why that cannot be done."""
        is_shared = folder.world_size() > 1 and not self._is_part
        if is_shared and (not self._lock.acquire() or any(self.folder.glob("rescue*.pdparams"))):
            self._is_left_to_another_rank = True
            return
        try:
            self._write(models, frames)
        except NoRescue as reason:
            self._give_up(reason.args[0])
        except WRITE_ERRORS as error:
            self._give_up(say("rescue.failed", error=brief(error)))
        except BaseException:
            self.close()
            raise

    def publish(self) -> RescueNote:
        """Name the files, and return what to tell the user."""
        if self._is_left_to_another_rank:
            self._lock.acquire(_SECONDS_FOR_ANOTHER_RANK)  # the launcher kills that rank as soon as this one exits
        if self._files is None:
            return RescueNote(lines=self._lines)
        if self._files.weights_path.exists():  # on a file system with no locks, another rank may have been faster
            return RescueNote()
        try:
            self._files.publish()
        except FileExistsError:
            return RescueNote()
        except OSError as error:
            return RescueNote(lines=[say("rescue.failed", error=brief(error))])
        return RescueNote(self._files.names, self._lines + self._how_to_resume(self._files))

    def close(self) -> None:
        """Free the disk of the files that have no name."""
        if self._files is not None:
            self._files.close()
            self._files = None
        self._lock.release()

    def _give_up(self, reason: str) -> None:
        self.close()
        self._lines = [reason]

    def _write(self, models: Mapping[WatchedModel, FirstWeights | None], frames: Sequence[FrameType]) -> None:
        if self._occasion.was_updating:
            raise NoRescue(say("rescue.mid_update"))
        state = self._gather(models, frames)
        if state.left_out.weights and not state.has_weights:
            raise NoRescue(say("rescue.not_finite", name=state.left_out.weights[0]))
        files = self._new_files(has_all_weights=not state.left_out.weights)
        self._files = files
        files.write(state, self._loop.counters_in_optimizer_state(self._occasion.position))

        has_losses = state.left_out.has_losses or bool(files.omissions)
        self._lines = self._describe_saved(files, has_losses) + _describe_left_out(state.left_out) + files.omissions
        was_cast = self._occasion.step is None and bool(state.casts)
        if was_cast:
            name, before, now = state.casts[0]
            self._lines.append(say("rescue.cast", name=name, before=before, now=now))
        self._may_resume = not (self._is_part or state.left_out.weights or was_cast or self._occasion.is_wreck)
        lacks_part = state.left_out.buffers or state.left_out.optimizers or files.omissions
        if self._may_resume and state.optimizers and not lacks_part:
            with suppress_internal_errors("rescue"):
                self._plan = self._loop.plan_resume(frames, self._rescued(list(models)))

    def _rescued(self, models: Sequence[WatchedModel]) -> Rescued:
        endings = {}
        for number, optimizer in enumerate(optimizers_of(models), 1):
            endings[optimizer] = RescueFiles.ending_of_optimizer(number)
        return Rescued(self._occasion.position, [model.inventory.model() for model in models], endings)

    def _gather(self, models: Mapping[WatchedModel, FirstWeights | None], frames: Sequence[FrameType]) -> RescueState:
        state = RescueState(keeps_base=self._loop.needs_every_weight)
        layers = [model.inventory.model() for model in models]
        for model, layer, variable in zip(models, layers, self._variables_for(layers, "model", frames)):
            state.add_model(model, layer, variable, models[model])
        found = optimizers_of(list(models))
        for optimizer, variable in zip(found, self._variables_for(found, "optimizer", frames)):
            state.add_optimizer(optimizer, variable)
        return state

    def _variables_for(self, values: Sequence[object], word: str, frames: Sequence[FrameType]) -> list[str]:
        """Name each value for the code that resumes: one alone is `word`, and several have the program's names."""
        if len(values) == 1:
            return [word]
        variables: list[str] = []
        for number, value in enumerate(values, 1):
            variable = _variable_in(frames, value, taken=variables)
            if variable is None:
                variable = f"{word}_{number}"
                sentence = say("resume.stands_for", variable=variable, kind=type(value).__name__)
                self._unknown_variables.append(sentence)
            variables.append(variable)
        return variables

    def _new_files(self, has_all_weights: bool) -> RescueFiles:
        name = "rescue"
        writers = 1
        if not has_all_weights:
            name += "-incomplete"
        elif self._occasion.is_wreck:
            name += "-diverged"
        if self._is_part:
            name += f"-rank{folder.rank()}"
            writers = len({path.name.partition("-")[0] for path in self.folder.glob("rank*.journal")})
        return RescueFiles(self.folder / name, max(writers, 1))

    def _describe_saved(self, files: RescueFiles, has_losses: bool) -> list[str]:
        step = self._occasion.step
        path = short_path(str(files.weights_path))
        divergence = self._occasion.divergence
        if divergence is not None and divergence.snapshot_steps:
            lines = _describe_snapshots(divergence, path)
        elif divergence is not None:
            lines = [say("rescue.wreck", path=path)]
        elif step is None:
            lines = [say("rescue.saved_later", path=path)]
        elif has_losses:
            lines = [say("rescue.saved_in_part", path=path, step=step)]
        else:
            lines = [say("rescue.saved", path=path, step=step)]
        if self._is_part:
            lines.append(say("rescue.one_rank"))
        return lines

    def _how_to_resume(self, files: RescueFiles) -> list[str]:
        if not self._may_resume:
            return []
        option = None
        if self._plan is not None:
            with suppress_internal_errors("rescue"), contextlib.suppress(*WRITE_ERRORS):
                option = self._plan.prepare(files.stem)
        if self._plan is None or option is None:
            return [say("resume.code", code="; ".join(files.code)), *self._unknown_variables]
        if self._plan.loads_all or not files.further_code:
            return [option]
        return [option, say("resume.further", code="; ".join(files.further_code)), *self._unknown_variables]


def optimizers_of(models: Sequence[WatchedModel]) -> list[Optimizer]:
    """List the models' optimizers in the order of first use, and then those that train only unwatched weights.

    The one inside a LookAhead comes last. Its state is not in the LookAhead's own `state_dict`.
    """
    found: list[Optimizer] = []
    for model in models:
        found += model.latest_optimizers()
    for model in models:
        found += model.other_optimizers()
    found += [optimizers.innermost(optimizer) for optimizer in found]
    return list(dict.fromkeys(found))


def _variable_in(frames: Sequence[FrameType], wanted: object, taken: Sequence[str]) -> str | None:
    """Find the program's outermost variable that holds `wanted`, or one of Paddle's wrappers around it."""
    for frame in filter(is_user_frame, reversed(frames)):
        for name, value in list(frame.f_locals.items()):
            if name.isidentifier() and name != "self" and name not in taken and _unwrapped(value) is wanted:
                return name
    return None


def _unwrapped(value: object) -> object:
    if not str(type(value).__module__).startswith("paddle.distributed."):
        return value
    if isinstance(value, Layer):
        return distributed.unwrap(value)
    return optimizers.unwrap(value)


def _describe_snapshots(divergence: Divergence, path: str) -> list[str]:
    steps = divergence.snapshot_steps
    if len(set(steps)) == 1:
        saved = say("rescue.snapshot", onset=divergence.onset, step=steps[0], path=path)
    else:
        saved = say("rescue.snapshots", onset=divergence.onset, steps=list(steps), path=path)
    return [saved, say("rescue.schedule_went_on"), say("rescue.holds_old_rate")]


def _describe_left_out(left_out: LeftOut) -> list[str]:
    lines = []
    groups = {
        "rescue.no_weights": left_out.weights,
        "rescue.no_buffers": left_out.buffers,
        "rescue.no_moments": left_out.moments,
        "rescue.no_masters": left_out.masters,
    }
    for id, names in groups.items():
        if names:
            lines.append(say(id, names=_first_few(names)))
    for name in left_out.optimizers:
        lines.append(say("rescue.no_optimizer", name=name, reason=say("rescue.state_not_finite")))
    if left_out.base:
        lines.append(say("rescue.no_base", count=len(left_out.base), size=sum(left_out.base.values()) >> 20))
    return lines


def _first_few(names: list[str]) -> list[str] | str:
    if len(names) <= _MAX_NAMES:
        return names
    return say("rescue.and_more", names=names[:_MAX_NAMES], count=len(names) - _MAX_NAMES)
