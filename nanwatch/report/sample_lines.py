"""Words the lines of a report that name the bad samples."""

from __future__ import annotations

from ..fault import Fault, Sample
from ..messages import say, say_if_known

_POSITIONS_SHOWN = 8
_SAMPLES_SHOWN = 3


def describe_sample(sample: Sample) -> str:
    """Return a line with a sample's position in the batch, its name, its index in the data set and its labels."""
    parts = []
    if sample.name is not None:
        parts.append(sample.name)
    if sample.index is not None:
        parts.append(say("sample.index", index=sample.index))
    parts += [f"{key}={value!r}" for key, value in sample.labels.items() if value != sample.name]
    if sample.doubt is not None:
        parts.append(say_if_known(f"sample.{sample.doubt}", sample.doubt))
    if parts:
        return say("sample", position=sample.position, parts=parts)
    return say("sample.bare", position=sample.position)


def sample_lines(fault: Fault) -> list[str]:
    """Return a line for each of the first bad samples, or one line for all if only their positions are known."""
    lines = []
    has_names = any(sample != Sample(sample.position) for sample in fault.samples)
    if has_names:
        shown_count = _SAMPLES_SHOWN
        lines += [describe_sample(sample) for sample in fault.samples[:shown_count]]
    else:
        shown_count = _POSITIONS_SHOWN
        if fault.samples and fault.phase != "input":  # the headline of a fault in the input has the positions
            lines.append(say("samples", positions=[sample.position for sample in fault.samples[:shown_count]]))
    if len(fault.samples) > shown_count:
        lines.append(say("samples.more", count=len(fault.samples) - shown_count))
    return lines
