import pytest

from envs import Outcome, Suite
from rl.calibrate import calibrate
from tests.helpers.paths import TASKS, Exact, Paths

pytestmark = pytest.mark.usefixtures("quick_compiles")


class Graded(Paths):
    """Task 0 always fails, 1 always passes, 2 is never scored, and 3 passes unless the policy stops at once."""

    def score(self, end):
        passed = {"t0": False, "t1": True}.get(self.task.id, self.path[0] != "S")
        return Outcome({"end": None if self.task.id == "t2" else 0}, {"exact_match": passed})


SUITE = Suite(TASKS[:4], TASKS[4:], Graded, metric="exact_match")


def test_a_band_keeps_the_tasks_with_their_pass_rates(policy):
    band = calibrate(policy, SUITE, 0.01, 0.99, samples=64)
    assert [task.id for task in band.train] == ["t3"]
    assert band.train[0].info["pass_rate"] == pytest.approx(1 - Exact(policy).chances(3, "")["S"], abs=3 * 0.5 / 8)
    assert (band.eval, band.env) == (SUITE.eval, Graded)


def test_the_ends_are_included_and_unscored_tasks_are_not(policy, monkeypatch):
    monkeypatch.setattr("rl.calibrate.CHUNK", 3)
    assert [task.id for task in calibrate(policy, SUITE, 0, 1, samples=2).train] == ["t0", "t1", "t3"]


def test_an_empty_band_lists_the_rates(policy):
    with pytest.raises(ValueError, match="rates found: 0, 1"):
        calibrate(policy, Suite(TASKS[:2], (), Graded, metric="exact_match"), 0.4, 0.6, samples=2)


def test_bad_arguments_are_refused(policy):
    class Ungraded(Paths):
        def score(self, end):
            return Outcome()

    with pytest.raises(ValueError, match="exact_match"):
        calibrate(policy, Suite(TASKS[:1], (), Ungraded, metric="exact_match"), 0, 1, samples=1)
    with pytest.raises(ValueError, match="low=20"):
        calibrate(policy, SUITE, 20, 80)
