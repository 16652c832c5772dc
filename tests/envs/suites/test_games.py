"""The shipped games, against their known values."""

from random import Random

import pytest

from envs import Reply
from envs.suites.briefing import briefing
from envs.suites.games import dilemma, kuhn, signalling
from tests.helpers.poker import SITUATIONS, UNIFORM, best_response, exploitability, value


def played(suite, task, *texts):
    """What each seat was shown, and what it earned."""
    game, seen, earned = suite.env(task), {}, {}
    cue = game.reset()
    for text in texts:
        seen.setdefault(cue.seat, []).append(" ".join(message["content"] for message in cue.prompt.messages))
        cue = game.step(cue.seat, Reply(text), str)
        for seat, rewards in cue.rewards.items():
            earned[seat] = earned.get(seat, 0) + sum(rewards.values())
    assert cue.seat is None
    for seat, outcome in game.score("done").items():
        earned[seat] = earned.get(seat, 0) + sum(outcome.rewards.values())
    return seen, earned


def test_the_receiver_sees_the_word_and_not_the_state():
    suite = signalling()
    assert played(suite, suite.train[0], "zu", "sun") == (
        {"sender": ["sun"], "receiver": ["zu"]},
        {"sender": 1, "receiver": 1},
    )
    assert played(suite, suite.train[0], "zu", "moon")[1] == {"sender": 0, "receiver": 0}
    assert played(suite, suite.train[0], "sun") == ({"sender": ["sun"]}, {"sender": 0, "receiver": 0})


@pytest.mark.parametrize(
    ("moves", "won"),
    [
        ("pass pass", -1),
        ("pass bet pass", -1),
        ("pass bet bet", -2),
        ("bet pass", 1),
        ("bet bet", -2),
        ("x", -2),
        ("bet x", 2),
    ],
)
def test_a_hand_of_jack_against_king(moves, won):
    suite = kuhn()
    seen, earned = played(suite, next(task for task in suite.train if task.id == "JK"), *moves.split())
    assert earned == {"first": won, "second": -won}
    assert "K" not in str(seen["first"]) and "J" not in str(seen.get("second"))


def test_exact_poker_values_are_the_published_ones():
    assert best_response("first", UNIFORM) == pytest.approx(1 / 2)
    assert best_response("second", UNIFORM) == pytest.approx(5 / 12)
    bets = {("K", ("pass", "bet")): 1, ("Q", ("pass", "bet")): 1 / 3, ("K", ("pass",)): 1, ("J", ("pass",)): 1 / 3}
    bets |= {("K", ("bet",)): 1, ("Q", ("bet",)): 1 / 3}
    equilibrium = {s: {"bet": bets.get(s, 0), "pass": 1 - bets.get(s, 0)} for s in SITUATIONS}
    assert value(equilibrium, equilibrium) == pytest.approx(-1 / 18)
    assert exploitability(equilibrium) == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize(("sharing", "first", "second"), [(0, 3 + 0, 3 + 5), (0.5, 5.5, 5.5), (0.2, 4, 7)])
def test_the_dilemma_hides_this_rounds_move_and_shares_its_payoffs(sharing, first, second):
    suite = dilemma(2, sharing)
    seen, earned = played(suite, suite.train[0], "cooperate", "cooperate", "cooperate", "nonsense")
    assert earned == pytest.approx({"first": first, "second": second})
    seen, _ = played(suite, suite.train[0], "defect", "cooperate", "cooperate", "cooperate")
    assert seen == {"first": ["first ", "cooperate"], "second": ["second ", "defect"]}


def test_the_answerer_sees_the_brief_and_no_search():
    suite = briefing()
    task = suite.train[0]
    answer, search = f"<answer>{task.answers[0]}</answer>", f"<search>{task.question}</search>"
    seen, earned = played(suite, task, search, "<answer>a hint</answer>", answer)
    assert task.answers[0] in seen["searcher"][1] and task.answers[0] not in seen["answerer"][0]
    assert "a hint" in seen["answerer"][0] and earned == pytest.approx({"searcher": 1.7, "answerer": 1})
    assert played(suite, task, search, search, "<answer>?</answer>")[1] == pytest.approx(
        {"searcher": 0.7, "answerer": 0}
    )
    for seed in range(6):
        replies = suite.demonstrate(task, Random(seed))
        assert played(suite, task, *replies["searcher"], *replies["answerer"])[1]["answerer"] == 1
