"""Lists every detector of a cause, in the order in which they are asked.

The first detector that returns an explanation wins, so each may assume that those above it have found nothing. A
detector that cannot make its experiment raises NoEvidence. That ends the search, because a wrong cause is worse than
none.

To add a cause:

1. Write a file in `detectors/` with a function `detect(evidence)`. `evidence.py` has the sorts of evidence.
2. Add a line for it below.
3. Add its sentences, `why.<id>` and `advice.<id>`, to both catalogues in `messages/`.

The trials that follow depend on the explanation's kind alone. `remedies.py` lists them.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Generic, Sequence, TypeVar

from .detectors import (
    always_equal,
    broken_target,
    built_or_loaded,
    carried_state,
    clamped,
    constant,
    degenerate_batch,
    device_kernel,
    divergence,
    diverging_update,
    earlier_batch,
    empty_count,
    empty_input,
    equal_in_batch,
    equal_weights,
    grown_weights,
    growth_in_call,
    hidden_nan,
    hidden_overflow,
    huge_first_weight,
    huge_scale,
    huge_weight,
    infinite_constant,
    initial_state,
    kept_overflow,
    known_origin,
    large_batch,
    large_weight,
    made_before_training,
    mask_in_arithmetic,
    narrow_type,
    no_floor,
    non_finite_argument,
    non_finite_batch,
    non_finite_rate,
    non_finite_table,
    optimizer_update,
    outlier,
    outside_as_loaded,
    outside_by_formula,
    outside_by_noise,
    outside_by_weight,
    outside_in_batch,
    picked_by_batch,
    random_draw,
    raw_scores,
    round_gradient,
    round_state,
    round_weight,
    rounding,
    saturation,
    square_overflow,
    step_overflow,
    too_few_elements,
    uncleared_gradients,
    unseen_write,
    unstable_setting,
    wrong_kernel,
    wrong_sign,
    zero_divisor,
    zero_epsilon,
)
from .evidence import (
    DatumEvidence,
    EdgeEvidence,
    Evidence,
    GrowthEvidence,
    InitialValueEvidence,
    OpEvidence,
    OutsideEvidence,
    SizeEvidence,
    UnreproducedEvidence,
    UpdateEvidence,
    WriteEvidence,
)
from .explanation import Explanation

SomeEvidence = TypeVar("SomeEvidence", bound=Evidence)


@dataclass(frozen=True)
class Detector(Generic[SomeEvidence]):
    """A test for one cause. It is asked only about its own sort of evidence."""

    evidence_type: type[SomeEvidence]
    detect: Callable[[SomeEvidence], Explanation | None]
    overrides: bool = False  # it is asked only after another has answered, and its answer replaces that one


DETECTORS: Sequence[Detector[Any]] = (
    # An op failed. First come the causes for which its inputs do not matter, since they make the rest meaningless.
    Detector(OpEvidence, device_kernel.detect),
    Detector(OpEvidence, made_before_training.detect),
    Detector(OpEvidence, wrong_kernel.detect),
    # It fails for any values, so the cause is in its shapes or its constants.
    Detector(OpEvidence, too_few_elements.detect),
    Detector(OpEvidence, infinite_constant.detect),
    Detector(OpEvidence, non_finite_argument.detect),
    Detector(OpEvidence, zero_divisor.detect),
    # It fails at certain elements. Rounding is ruled out before they are followed back, since it can make any of them.
    Detector(OpEvidence, hidden_overflow.detect),
    Detector(OpEvidence, mask_in_arithmetic.detect),
    Detector(OpEvidence, rounding.detect),
    # The elements are on the edge of the op's domain, and were followed back. Each group is for one place to stop.
    Detector(EdgeEvidence, random_draw.detect),
    Detector(EdgeEvidence, empty_input.detect),
    Detector(EdgeEvidence, hidden_nan.detect),
    # Values cancel. The formula is blamed only if neither the batch nor the weights make them equal.
    Detector(EdgeEvidence, equal_in_batch.detect),
    Detector(EdgeEvidence, equal_weights.detect),
    Detector(EdgeEvidence, always_equal.detect),
    # An op is flat there: by rounding, or else by design.
    Detector(EdgeEvidence, saturation.detect),
    Detector(EdgeEvidence, clamped.detect),
    # They are an input of the step. Any that is not the batch, a weight, a gradient or a state is a constant.
    Detector(EdgeEvidence, degenerate_batch.detect),
    Detector(EdgeEvidence, round_weight.detect),
    Detector(EdgeEvidence, round_gradient.detect),
    Detector(EdgeEvidence, round_state.detect),
    Detector(EdgeEvidence, picked_by_batch.detect),
    Detector(EdgeEvidence, constant.detect),
    # "The mask picks nothing" says more than any of the above can say about a count of 0.
    Detector(EdgeEvidence, empty_count.detect, overrides=True),
    # The elements are well outside the domain, and were followed back. The formula is what is left.
    Detector(OutsideEvidence, outside_in_batch.detect),
    Detector(OutsideEvidence, outside_as_loaded.detect),
    Detector(OutsideEvidence, outside_by_weight.detect),
    Detector(OutsideEvidence, outside_by_noise.detect),
    Detector(OutsideEvidence, outside_by_formula.detect),
    # Values are too large: the op overflowed, or a cause above may be only a symptom. Clear growth wins over one
    # odd batch, and unclear growth loses to it.
    Detector(SizeEvidence, huge_weight.detect),
    Detector(SizeEvidence, divergence.detect),
    Detector(SizeEvidence, carried_state.detect),
    Detector(SizeEvidence, outlier.detect),
    Detector(SizeEvidence, grown_weights.detect),
    # Nothing has grown, so the cause is in this step.
    Detector(SizeEvidence, large_batch.detect),
    Detector(SizeEvidence, large_weight.detect),
    Detector(SizeEvidence, growth_in_call.detect),
    Detector(SizeEvidence, narrow_type.detect),
    # The weights have grown. A mistake that makes them grow at any learning rate comes first, the most exact first.
    Detector(GrowthEvidence, huge_first_weight.detect),
    Detector(GrowthEvidence, unstable_setting.detect),
    Detector(GrowthEvidence, broken_target.detect),
    Detector(GrowthEvidence, raw_scores.detect),
    Detector(GrowthEvidence, wrong_sign.detect),
    Detector(GrowthEvidence, no_floor.detect),
    Detector(GrowthEvidence, uncleared_gradients.detect),
    Detector(GrowthEvidence, huge_scale.detect),
    Detector(GrowthEvidence, earlier_batch.detect),
    # The step is finite when it runs again by itself.
    Detector(UnreproducedEvidence, kept_overflow.detect),
    # No op made the value.
    Detector(DatumEvidence, non_finite_batch.detect),
    Detector(DatumEvidence, non_finite_table.detect),
    # An optimizer made it from finite gradients. A wrong setting is sure, so it comes before any overflow.
    Detector(UpdateEvidence, non_finite_rate.detect),
    Detector(UpdateEvidence, zero_epsilon.detect),
    Detector(UpdateEvidence, diverging_update.detect),
    Detector(UpdateEvidence, square_overflow.detect),
    Detector(UpdateEvidence, step_overflow.detect),
    Detector(UpdateEvidence, optimizer_update.detect),
    # Something else wrote it to a weight or to optimizer state.
    Detector(WriteEvidence, initial_state.detect),
    # A cause above says that a tensor was non-finite from the start. These say how, the most exact first.
    Detector(InitialValueEvidence, known_origin.detect),
    Detector(InitialValueEvidence, unseen_write.detect),
    Detector(InitialValueEvidence, built_or_loaded.detect),
)
