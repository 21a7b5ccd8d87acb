"""The two pure functions at the heart of a check."""

import pytest

from nanwatch import options
from nanwatch.capture.record import ScanGroup, TensorRole, Trigger
from nanwatch.core.arrays import F32, Counts, is_accepted_start
from nanwatch.guard.harm import find_harm
from nanwatch.guard.policy import ACTIONS, SKIP, STOP, UNDO_AND_WARN, WARN, Circumstances, Skip, decide
from nanwatch.scan.readings import Readings

NAN, POSINF, NEGINF = Counts(nan=1), Counts(posinf=1), Counts(neginf=1)


def harms(*scanned):
    """Each argument is a role and its tensors' counts by name."""
    groups = [ScanGroup(role, list(counts), names=list(counts)) for role, counts in scanned]
    bad = [{slot: each for slot, each in enumerate(counts.values()) if each} for _, counts in scanned]
    readings = [Readings([1.0] * 9, [0.0] * 9, [F32] * 9, each) for each in bad]
    return [harm.name for harm in find_harm(groups, readings)]


def test_finite_tensors_and_the_loss_scale_are_no_harm():
    assert harms((TensorRole.LOSS, {"loss": None}), (TensorRole.MEASURED, {"scale": POSINF})) == []


def test_the_harm_nearest_to_its_cause_comes_first():
    gradients = (TensorRole.GRADIENT, {"first": NAN, "middle": None, "last": POSINF})
    assert harms((TensorRole.LOSS, {"loss": NAN}), gradients) == ["loss", "last", "first"]
    assert harms((TensorRole.OUTPUT, {"masked": NEGINF, "spoiled": NAN})) == ["spoiled", "masked"]


@pytest.mark.parametrize(
    ("requests", "circumstances", "action", "has_note"),
    [
        ([WARN], Circumstances(Trigger.BACKWARD), WARN, False),
        ([WARN, STOP, SKIP], Circumstances(Trigger.BACKWARD), STOP, False),
        ([WARN, SKIP], Circumstances(Trigger.BACKWARD, skips_in_a_row=1, max_skips=2), SKIP, False),
        ([SKIP], Circumstances(Trigger.BACKWARD, skips_in_a_row=2, max_skips=2), STOP, True),
        ([SKIP], Circumstances(Trigger.EVALUATION, skips_in_a_row=2, max_skips=2), UNDO_AND_WARN, False),
        ([SKIP], Circumstances(Trigger.GRAD, max_skips=2), STOP, True),
        ([SKIP], Circumstances(Trigger.WEIGHTS, weights_are_harmed=True, max_skips=2), STOP, True),
        ([SKIP], Circumstances(Trigger.BACKWARD, weights_have_moved=True, max_skips=2), STOP, True),
        ([WARN], Circumstances(Trigger.SAVE), WARN, False),
        ([SKIP], Circumstances(Trigger.SAVE), STOP, False),
    ],
)
def test_the_policy(requests, circumstances, action, has_note):
    decision = decide(requests, circumstances)
    assert (decision.action, decision.note is not None) == (action, has_note)


@pytest.mark.parametrize(
    ("counts", "in_a_weight", "in_a_buffer"),
    [(NAN, False, False), (POSINF, False, True), (NEGINF, True, True), (Counts(neginf=4), False, True)],
)
def test_the_infinities_that_a_tensor_may_start_with(counts, in_a_weight, in_a_buffer):
    assert (is_accepted_start(counts, 4, False), is_accepted_start(counts, 4, True)) == (in_a_weight, in_a_buffer)


def test_each_policy_that_the_options_take_has_its_action():
    assert set(options.ACTIONS) == set(ACTIONS)


def test_another_action_that_skips_has_the_limits_of_a_skip(monkeypatch):
    action = Skip()
    monkeypatch.setitem(ACTIONS, "another", action)
    assert decide([action], Circumstances(Trigger.BACKWARD, max_skips=1)).action is action
    assert decide([action], Circumstances(Trigger.BACKWARD, skips_in_a_row=1, max_skips=1)).action is STOP
