"""How the pacer prices rows and drafts, and what it makes of stored costs. No round is run."""

import numpy as np
import pytest

from edgespec.models.machine import machine_key
from edgespec.session.pacing.costs import ASSUMED_ROW, Curve, VerifyCosts
from edgespec.session.pacing.history import History
from edgespec.session.pacing.pacer import Pacer
from edgespec.session.pacing.plan import Plan
from edgespec.storage import remember
from tests.doubles import Knowing


def test_padded_drafts_are_priced_by_the_longest():
    pacers = [Pacer("target", pads=pads) for pads in (False, True)]
    for pacer in pacers:
        pacer.use({"copy": Knowing([])})
        for rows in [0, 4, 8] * 8:
            pacer.costs.observe(4, rows, 1 + rows / 10)
    packed, padded = (pacer.plan("copy", 4, drafting=1, most=2).verifying[2] for pacer in pacers)
    assert (packed, padded) == pytest.approx((4 * 0.2, 4 * 0.8))


def test_a_context_that_was_stored_with_no_costs_starts_from_those_of_the_nearest():
    costs = VerifyCosts()
    costs.load({"rounds": [[1, 0, [[1, 1.9]] * 15], [1, 2, []]]}, "rounds")
    costs.context = 1500
    assert costs[1](1) == pytest.approx(1.9)


@pytest.mark.parametrize(
    ("stored", "row_cost"),
    [
        ({"rounds": [[1, 0, [[1, 1.5]] * 3]], "always": {"drafting": [[1, [[1, 0.2]]]], "catch_ups": [0.01]}}, 0.5),
        ({"rounds": [[1, 0]], "always": None}, ASSUMED_ROW),
        ("damaged", ASSUMED_ROW),
        ({"rounds": [[1, 0, [[0, 1.5], [-1, 1.5], [10**12, 1.5], [1, np.nan], [1, np.inf], [1, -1]]]]}, ASSUMED_ROW),
        ({"rounds": [[np.inf, 0, [[1, 1.5]]]]}, ASSUMED_ROW),
    ],
    ids=["an earlier version's", "of another shape", "damaged", "impossible samples", "an impossible batch"],
)
def test_stored_costs_are_used_if_they_can_be_read_and_else_measured_again(stored, row_cost):
    remember("costs", f"{machine_key()} target", stored)
    for _ in ("as stored", "as saved again"):
        pacer = Pacer("target")
        pacer.use({"model": Knowing([])})
        assert pacer.plan("model", 1, drafting=1, most=1).verifying[1] == pytest.approx(row_cost)
        pacer.save()


def test_a_draft_model_that_was_timed_in_a_busy_spell_is_tried_again_by_short_sessions():
    remember("costs", f"{machine_key()} target", {"always": [[1, 0, [[1, 5.0]] * 15]]})

    def can_pay_in_a_new_session():
        pacer = Pacer("target")
        pacer.use({"model": Knowing([])})
        pacer.save()
        return pacer.plan("model", 1, drafting=1, most=2).can_pay

    assert [can_pay_in_a_new_session() for _ in range(5)] == [False, False, False, False, True]


def test_one_slow_count_does_not_set_the_price_of_longer_drafts():
    curve = Curve(1, ASSUMED_ROW)
    for count, cost in [(1, 1.1), (2, 3.0), (3, 1.3)] * 3:
        curve.add(count, cost)
    assert curve(1) <= curve(2) <= curve(3) < 3


def test_a_draft_goes_on_across_a_step_in_the_cost_of_rows():
    plan = Plan(History(0.1), np.array([0, 0.05, 0.47, 0.47, 0.73]), np.arange(5) * 0.12, rollback=0)
    assert (plan.continues([0.99]), plan.continues([0.5]), plan.continues([0.99] * 4)) == (True, False, False)


def test_one_stalled_draft_does_not_price_longer_ones_out():
    curve = Curve(0, 0.1)
    for count, cost in [(1, 0.1), (3, 0.3), (4, 0.4), (2, 8.0)]:
        curve.add(count, cost)
    assert curve(2) < 0.45 and curve(4) < 0.45
    curve.add(2, 8.0)
    assert curve(2) > 4
