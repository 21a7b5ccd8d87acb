"""What a watch knows of the training loop around it. Each toolkit has a subclass in `integrations`."""

from __future__ import annotations

from pathlib import Path
from types import FrameType
from typing import Any, Sequence

from ..messages import say
from ..report.wording import short_path


class Loop:
    """A plain script's."""

    def position(self, frames: Sequence[FrameType]) -> dict[str, int]:
        """The toolkit's own counters, as its log shows them. `frames` are the stack or a traceback, innermost first."""
        return {}

    def checkpoint_at(self, path: str) -> str:
        """What the toolkit's resume option takes for weights that were saved to `path`."""
        return path

    def with_counters(self, optimizer_state: dict[str, Any], position: dict[str, int]) -> dict[str, Any]:
        """As the toolkit would save it."""
        return optimizer_state

    def prepare_resume(self, stem: Path, position: dict[str, int]) -> str:
        """The rescue files are `stem` with their suffixes. Writes what else a resume needs, and says how to resume."""
        weights, state = (short_path(f"{stem}.{suffix}") for suffix in ("pdparams", "pdopt"))
        id = "resume.plain" if Path(state).exists() else "resume.weights"
        return say(id, weights=repr(weights), state=repr(state))
