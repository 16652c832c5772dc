from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envs import Reply
from envs.suites.lookup import lookup

SUITES = {hops: lookup(hops) for hops in (1, 3, 7)}


def follow(suite, task, colour):
    """Plays from what the pages say alone."""
    env = suite.env(task)
    name, page, steps = env.reset().messages[-1]["content"].split()[-1], "", []
    while not page.startswith("end") and len(steps) < 20:
        steps.append(env.step(Reply(f"<look>{name}</look>"), str))
        page = steps[-1].calls[0].result
        (name,) = (word for word in page.split() if word.startswith(colour))
    env.step(Reply(f"<answer>{name}</answer>"), str)
    return steps, env.score("done")


@given(st.sampled_from(list(SUITES)), st.integers(0, 255))
def test_following_red_until_the_end_earns_everything_and_blue_does_not(hops, index):
    suite = SUITES[hops]
    steps, outcome = follow(suite, suite.eval[index], "red")
    assert len(steps) in (hops - 1, hops)
    assert sum(sum(step.rewards.values()) for step in steps) == pytest.approx(0.5 - 0.02 * len(steps))
    assert outcome.rewards["exact_match"] == outcome.metrics["exact_match"] == outcome.metrics["tool_use"] == 1
    steps, outcome = follow(suite, suite.eval[index], "blue")
    assert not any(step.rewards["evidence_found"] for step in steps[1:]) and not outcome.rewards["exact_match"]


def test_no_trail_is_in_two_splits():
    def trails(tasks):
        return {(task.question, *task.info["evidence"]) for task in tasks}

    test, dev = SUITES[3], lookup(3, "dev")
    assert not trails(test.eval) & (trails(test.train) | trails(dev.train) | trails(dev.eval))
    assert not trails(dev.eval) & trails(dev.train)
    assert {len(task.info["evidence"]) for task in test.eval} == {2, 3}


def test_demonstrations_prefer_no_colour_and_are_seldom_right():
    suite, random = SUITES[3], Random(0)
    shown = [(task, suite.demonstrate(task, random)) for task in suite.train[:1000]]
    choices = [reply for _, replies in shown for reply in replies[1:]]
    assert sum("red" in reply for reply in choices) / len(choices) == pytest.approx(0.5, abs=0.04)
    assert sum(task.answers[0] in replies[-1] for task, replies in shown) < 60


def test_an_unknown_name_is_an_error_and_bad_arguments_are_refused():
    assert SUITES[3].env(SUITES[3].train[0]).step(Reply("<look>green</look>"), str).calls[0].error == "raised"
    for hops in (0, 8, "3"):
        with pytest.raises(ValueError, match=r"data\.hops"):
            lookup(hops)
