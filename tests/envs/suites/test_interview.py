"""`interview`, on an invented file in SQuAD's format."""

import json
from random import Random

import pytest

from envs import Reply
from envs.suites.interview import f1, interview


def paragraph(town):
    facts = {what: f"{what}x{town}" for what in ("mayor", "river", "bird", "song", "dish")}
    return {
        "context": " ".join(f"The {what} of {town} is {name}." for what, name in facts.items()),
        "qas": [
            {"id": name, "question": f"What is the {what} of {town}?", "answers": [{"text": name}]}
            for what, name in facts.items()
        ],
    }


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    data = [{"title": f"land{n}", "paragraphs": [paragraph(f"town{n}n{m}") for m in range(4)]} for n in range(12)]
    (file := tmp_path_factory.mktemp("squad") / "dev.json").write_text(json.dumps({"data": data}))
    return str(file)


def play(suite, task, reply):
    """Returns each turn's prompt and rewards, and the metrics. `reply` gets the turn's index and its last message."""
    env = suite.env(task)
    prompts, rewards = [env.reset()], []
    while prompts[-1] is not None:
        step = env.step(reply(len(rewards), prompts[-1].messages[-1]["content"]), str)
        prompts, rewards = [*prompts, step.prompt], [*rewards, sum(step.rewards.values())]
    assert step.end == "done"
    return prompts[:-1], rewards, env.score("done").metrics


@pytest.mark.parametrize(
    ("reply", "answers", "expected"),
    [
        ("The Denver Broncos!", ["denver broncos"], 1),
        ("Denver won the game", ["Denver Broncos", "Broncos"], 0.4),
        ("rain rain", ["rain"], 2 / 3),
        ("", ["rain"], 0),
    ],
)
def test_f1_is_squads(reply, answers, expected):
    assert f1(reply, answers) == pytest.approx(expected)


def test_each_answer_is_paid_at_once_and_a_passage_begins_a_new_context(path):
    suite = interview(path)
    gold = suite.demonstrate(suite.train[0], Random(0))
    prompts, rewards, metrics = play(
        suite, suite.train[0], lambda k, _: Reply(gold[k] if k % 3 else "no", cut=not k % 3)
    )
    assert rewards == [0, 1, 1] * 4 and metrics == {"f1": 2 / 3, "exact_match": 2 / 3}
    assert [prompt.follows for prompt in prompts] == [None, 0, 1, 2, None, 4, 5, 6, None, 8, 9, 10]
    assert all(gold[k] in prompts[k - k % 4].messages[-1]["content"] for k in range(12))


def test_a_search_is_paid_only_by_an_answer_one_or_two_turns_later(path):
    suite = interview(path, search=True)

    def rewards_with(bad_turn):
        def reader(turn, text):
            found, _, _ = text.rpartition("\n\n")
            return Reply(found.split()[-1] if found else "what" if turn == bad_turn else text)

        return play(suite, suite.train[0], reader)[1:]

    best, metrics = rewards_with(None)
    assert best == [0, 1, 0, 0, 1, 1] * 2 and metrics == {"f1": 1, "exact_match": 1, "retrieval_hit": 1}
    for turn, lag in {0: 1, 2: 2, 3: 2, 6: 1, 8: 2, 9: 2}.items():
        rewards, metrics = rewards_with(turn)
        assert [k for k in range(12) if rewards[k] != best[k]] == [turn + lag] and metrics["retrieval_hit"] == 5 / 6


@pytest.mark.parametrize("search", [False, True])
@pytest.mark.parametrize("turns", [4, 8, 16])
def test_a_demonstration_has_every_turn_and_a_fork_goes_its_own_way(path, search, turns):
    suite = interview(path, turns, search)
    replies = suite.demonstrate(suite.train[0], Random(0))
    _, rewards, metrics = play(suite, suite.train[0], lambda turn, _: Reply(replies[turn]))
    assert len(rewards) == len(replies) == turns and metrics["f1"] == metrics.get("retrieval_hit", 1)
    env = suite.env(suite.train[0])
    first = env.reset()
    env.fork().step(Reply(replies[0]), str)
    assert env.reset() == first and env.score("turns").metrics["f1"] == 0


@pytest.mark.parametrize("search", [False, True])
def test_training_development_and_test_have_no_article_in_common(path, search):
    def lands(tasks):
        return {one["question"].split()[-1].rpartition("n")[0] for task in tasks for one in task.info["asked"]}

    test, dev = (interview(path, search=search, split=split) for split in ("test", "dev"))
    assert lands(test.eval) and not lands(test.eval) & lands(test.train)
    assert lands(dev.eval) and not (lands(dev.eval) | lands(test.eval)) & lands(dev.train)


def test_turns_that_do_not_fit_are_refused_by_their_key(path):
    with pytest.raises(ValueError, match=r"data\.turns is 6; expected a positive multiple of 4"):
        interview(path, turns=6)
    with pytest.raises(ValueError, match=r"needs 40 short questions, .* has 32\. Use a larger file"):
        interview(path, turns=40)
