import pytest

from envs import Reply
from rl.majority import majority_score
from rl.stages.success import with_success
from sampling.episode import ScoredTurn
from tests.helpers.episodes import episode


def scored(*tasks):
    """Each task is its samples' answers, and the right one is Lima."""
    episodes = [
        episode(group, sample, "lima" in str(answer).lower(), turns=(ScoredTurn(Reply(""), answer=answer),))
        for group, answers in enumerate(tasks)
        for sample, answer in enumerate(answers)
    ]
    return majority_score(with_success(episodes, None))


@pytest.mark.parametrize(
    ("answers", "score"),
    [
        (["Lima", "lima.", "Oslo", "Rome"], 1),
        (["Lima", "Oslo", "oslo", "Rome"], 0),
        (["Lima", "Lima", "Oslo", "Oslo"], 0.5),
        (["Lima", None, None, ""], 1),
    ],
)
def test_the_commonest_answer_is_scored(answers, score):
    assert scored(answers) == {"majority@4": score}
    assert scored(answers, [None] * 4) == {"majority@4": score / 2}


def test_there_is_no_majority_of_one_sample_or_of_no_answers():
    assert scored(["Lima"]) == scored([None, None]) == {}
