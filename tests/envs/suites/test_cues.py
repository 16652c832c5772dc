"""The drill's dials, against what each should do to the rewards."""

from random import Random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envs import Reply
from envs.suites.cues import cues


def played(suite, task, correct):
    """The prompts, the states after each turn but the last, and what each turn paid, with the outcome last."""
    drill = suite.env(task)
    prompts, steps = [drill.reset()], []
    for is_correct in correct:
        (wrong,) = set(drill.legal_moves()) - {drill.best_move()}
        steps.append(drill.step(Reply(drill.best_move() if is_correct else wrong), str))
        prompts.append(steps[-1].prompt)
    assert prompts.pop() is None and not steps.pop().rewards
    paid = [*(step.rewards["paid"] for step in steps), drill.score("done").rewards["paid"]]
    return [prompt.messages[0]["content"] for prompt in prompts], [step.state for step in steps], paid


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.booleans(), min_size=1, max_size=32), st.integers(0, 40), st.sampled_from([0, 0.25]), st.booleans())
def test_no_delay_or_recurrence_changes_the_total(correct, delay, bait, recur):
    suite = cues(len(correct), delay, bait=bait, recur=recur)
    *_, paid = played(suite, suite.train[0], correct)
    assert sum(paid) == sum(correct) + bait * correct.count(False)


@pytest.mark.parametrize(
    ("dials", "paid"),
    [
        ({}, [1, 0, 1, 1]),
        ({"delay": 1}, [0, 1, 0, 2]),
        ({"delay": 4}, [0, 0, 0, 3]),
        ({"delay": 4, "bait": 0.25}, [0, 0.25, 0, 3]),
    ],
)
def test_when_a_move_is_paid(dials, paid):
    suite = cues(4, **dials)
    assert played(suite, suite.train[0], [True, False, True, True])[2] == paid


def test_noise_has_the_given_spread_and_favours_no_move():
    suite = cues(2, noise=0.5)
    good, bad = ([played(suite, task, [first, True])[2][0] for task in suite.train[:1000]] for first in (True, False))
    assert (np.mean(good), np.mean(bad)) == pytest.approx((1, 0), abs=0.05)
    assert (np.std(good), np.std(bad)) == pytest.approx((0.5, 0.5), abs=0.05)


def test_a_wrong_move_brings_the_same_state_back_only_if_states_recur():
    for recur in (True, False):
        suite = cues(6, recur=recur)
        prompts, states, _ = played(suite, suite.train[0], [True, False, False, False, False, True])
        assert len(set(states)) == (1 if recur else 5)
        assert (len({prompt.split()[1] for prompt in prompts[1:]}) == 1) == recur


def test_the_warm_up_knows_the_legal_moves_and_not_the_correct_ones():
    suite, random, shares = cues(32), Random(0), []
    for task in suite.train[:40]:
        drill = suite.env(task)
        for move in suite.demonstrate(task, random):
            assert move in drill.legal_moves()
            drill.step(Reply(move), str)
        shares.append(drill.score("done").metrics["correct"])
    assert np.mean(shares) == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("dials", [{"horizon": 33}, {"delay": -1}, {"noise": np.nan}, {"bait": 1}, {"split": "train"}])
def test_a_dial_out_of_range_is_refused(dials):
    with pytest.raises(ValueError, match=f"data.{next(iter(dials))}"):
        cues(**dials)
