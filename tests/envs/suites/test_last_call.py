"""What a call earns when its result is never read."""

import json

import pytest

from envs.rewards import tool_ran
from envs.search import Index
from envs.suites.gsm8k import gsm8k
from envs.suites.lookup import lookup
from envs.suites.retrieval import search_suite
from envs.suites.triviaqa import triviaqa
from tests.helpers import tiny
from tests.helpers.episodes import PERU, played

PASSAGES = ["Lima is the capital of Peru.", "Oslo lies on a fjord."]


@pytest.fixture(params=["search", "triviaqa", "gsm8k", "lookup"])
def shipped(request, tmp_path):
    """A suite's environment and a task, with a useless call, a useful one and a wrong answer."""
    wrong = "<answer>0</answer>"
    if request.param == "search":
        suite = search_suite([PERU], [], Index.build(PASSAGES).tool())
        return suite.env, PERU, "<search>fjord</search>", "<search>Peru</search>", wrong
    if request.param == "triviaqa":
        Index.build(PASSAGES, tmp_path / "index")
        (path := tmp_path / "q.csv").write_text("question,answers\n" + "".join(f"Q{n}?,Lima\n" for n in range(8)))
        call = '<reasoning>So.</reasoning><tool>{"name": "wiki_search", "args": {"query": "%s"}}</tool>'
        env = triviaqa(str(path), str(tmp_path / "index")).env
        return env, PERU, call % "fjord", call % "Peru", f"<reasoning>So.</reasoning>{wrong}"
    if request.param == "gsm8k":
        for split in ("train", "test"):
            (tmp_path / f"{split}.jsonl").write_text(json.dumps({"question": "6 x 7?", "answer": "<<6*7=42>> #### 42"}))
        suite = gsm8k(str(tmp_path))
        return suite.env, suite.train[0], "<calculator>1+1</calculator>", "<calculator>6*7</calculator>", wrong
    suite = lookup()
    return suite.env, suite.train[0], "<look>blue0</look>", f"<look>{suite.train[0].info['start']}</look>", wrong


def test_an_unread_call_earns_nothing_and_never_answering_ranks_below_a_wrong_answer(shipped):
    env, task, useless, useful, wrong = shipped
    assert played(env, task, [useful, wrong]).reward() > played(env, task, [useless, wrong]).reward()
    unread = played(env, task, [useless, useful])
    assert unread.end == "turns" and max(unread.turns[-1].rewards.values()) <= 0
    for never in (unread, played(env, task, [useless, "I wonder."])):
        assert never.reward() < played(env, task, [useless, wrong]).reward()


def test_a_call_whose_result_does_not_fit_the_context_earns_nothing(shipped):
    env, task, _, useful, _ = shipped
    room = len(played(env, task, [useful], max_turns=1).segments[0].tokens) + 2
    cramped = played(env, task, [useful], max_context=room)
    assert cramped.end == "context" and max(cramped.turns[0].rewards.values()) <= 0


def test_a_users_own_environment_pays_a_last_call_only_if_told_to():
    envs = (tiny.tool_env(turn_rewards={"ran": tool_ran}, **own) for own in ({}, {"pay_unread": True}))
    assert [played(env, PERU, ["<echo>a</echo>"], max_turns=1).reward() for env in envs] == [0, 1]
