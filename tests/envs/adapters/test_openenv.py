"""The slow tests run OpenEnv's own server, in its own interpreter."""

import json
import socket
import subprocess
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Literal

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from envs import Reply, Task, Terse
from envs.adapters.guests import openenv_server
from envs.adapters.openenv import openenv
from envs.adapters.openenv_actions import Fields, observation_text
from envs.runtime.guest import Guest
from rl.policy import load_policy, play
from sampling.settings import Request
from tests.helpers import tiny
from tests.helpers.interpreters import FOREIGN, VARIABLES, interpreter
from tests.helpers.scripted import ended

slow = pytest.mark.slow


def fields(**kinds):
    schema = pydantic.create_model("Move", metadata=(dict, {}), **kinds).model_json_schema()
    return Fields(schema, None, observation_text)


@pytest.mark.parametrize(
    ("kinds", "text", "action"),
    [
        ({"code": str}, "<think>2</think> 1 ", {"code": "1"}),
        ({"way": Literal["up", "down"]}, "up", {"way": "up"}),
        ({"cell": int, "game": (str, "catch")}, "4", {"cell": 4}),
        ({"kind": str, "text": (str | None, None)}, '{"kind": "type", "text": "a"}', {"kind": "type", "text": "a"}),
        ({"x": int, "y": int}, '```json\n{"x": 1, "y": 2}\n```', {"x": 1, "y": 2}),
        ({"x": int, "y": int}, "[1, 2]", None),
        ({"x": float}, "NaN", None),
        ({"x": list}, "[" * 10**5, None),
    ],
    ids=range(8),
)
def test_a_reply_is_the_main_field_or_a_whole_action(kinds, text, action):
    call = fields(**kinds).read(Reply(text))
    assert (call.args, call.error) == ((action, None) if action else ({}, "malformed"))


PAIR = fields(x=int, y=int)


@given(st.text() | st.dictionaries(st.text(), st.floats() | st.text()).map(json.dumps))
def test_any_reply_is_malformed_or_is_an_object_that_can_be_sent(text):
    call = PAIR.read(Reply(text))
    assert call.error == "malformed" or json.dumps(call.args, allow_nan=False).startswith("{")


def test_an_observation_hides_its_metadata_unless_it_has_nothing_else():
    assert observation_text({"hint": "low", "left": 0, "log": [], "metadata": {"secret": 7}}) == "hint: low\nleft: 0"
    assert observation_text({"hint": "", "metadata": {"secret": 7}}) == ""
    assert observation_text({"metadata": {"task": "Count."}}) == "Count."


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({}, "either data.app"),
        ({"app": "a:b", "url": "http://127.0.0.1"}, "not both"),
        ({"app": "a:b"}, "needs data.python"),
        ({"app": "a:b", "python": "python", "servers": 0}, "data.servers"),
        ({"url": "file:///schema"}, "must begin with http"),
        ({"url": "http://127.0.0.1", "key_env": "NO_SUCH_VARIABLE"}, "does not set"),
        ({"invalid": "low"}, "data.invalid"),
    ],
)
def test_a_wrong_key_is_named(data, message):
    with pytest.raises(ValueError, match=message):
        openenv(**data)


def suite_of(app, **data):
    return openenv(f"counting:{app}", interpreter("openenv"), str(FOREIGN), **data)


@pytest.fixture(scope="module")
def counting():
    return suite_of("app")


@cache
def roomy():
    return tiny.limited(max_context=1024, max_turn_tokens=80, deterministic=False)


def played(suite, *replies, task=None):
    return play(roomy(), [Request(suite.env, task or suite.train[5], script=ended(replies))])[0]


@slow
def test_turns_get_their_rewards_numbers_and_states(counting):
    won, lost = played(counting, "1", "-1", "3"), played(counting, "2", "-1", "7")
    assert [turn.calls[0].result for turn in won.turns] == ["6", "5", "8"]
    assert [turn.rewards for turn in won.turns] == [{"step": -0.05}, {"step": -0.05}, {}]
    assert won.turns[0].info == {"total": 6, "target": 8}
    assert (won.end, won.rewards, won.metrics["return"]) == ("done", {"outcome": 1}, 0.9)
    assert (lost.end, lost.rewards, lost.turns[-1].rewards) == ("turns", {"outcome": 0}, {"step": -0.05})
    start, six, again = (turn.state for turn in won.turns)
    assert start == again != six == lost.turns[2].state != lost.turns[1].state


@slow
def test_a_task_has_its_own_arguments_for_reset(counting):
    assert played(counting, "1", task=Task("own", "", info={"reset": {"seed": 0, "target": 1}})).end == "done"


@slow
def test_an_invalid_action_costs_and_an_error_is_the_policys_fault(counting):
    episode = played(counting, "many", "1.5", "3")
    assert [turn.calls[0].error for turn in episode.turns] == ["malformed", "bad_arguments", None]
    assert [turn.rewards for turn in episode.turns] == [{"invalid": -0.1}, {"invalid": -0.1}, {}]
    assert len({turn.state for turn in episode.turns}) == 1 and "amount: " in episode.turns[1].calls[0].result
    assert played(counting, "1" * 100).turns[0].rewards == {"invalid": -0.1}
    unlucky = played(counting, "13")
    assert unlucky.fault == "policy" and "Unlucky." in unlucky.error


@slow
def test_more_episodes_than_sessions_each_get_their_own_and_waiting_misses_no_deadline(counting):
    class Slowly:
        def __init__(self, task):
            self.env = counting.env(task)

        def __getattr__(self, name):
            return getattr(self.env, name)

        def score(self, end):
            time.sleep(1)
            return self.env.score(end)

    policy = tiny.limited(max_context=1024, deterministic=False, timeout=3)
    script = ended("12")
    episodes = play(policy, [Request(Slowly, task, n, script=script) for n, task in enumerate(counting.train[:12])])
    assert [episode.error for episode in episodes] == [None] * 12
    assert [[turn.info["total"] for turn in one.turns] for one in episodes] == [[n + 1, n + 3] for n in range(12)]


@slow
def test_a_server_that_dies_is_the_worlds_fault_and_is_started_again(counting):
    assert played(counting, "99").fault == "world"
    assert played(counting, "3").rewards == {"outcome": 1}


@slow
def test_a_step_that_hangs_does_not_keep_the_only_session():
    suite, hasty = suite_of("scaled"), tiny.limited(max_context=1024, deterministic=False, timeout=3)
    (hung,) = play(hasty, [Request(suite.env, suite.train[5], script=ended(['{"amount": 77, "times": 1}']))])
    assert hung.fault == "world"
    assert played(suite, '{"amount": 3, "times": 1}').rewards == {"outcome": 1}


@slow
def test_episodes_in_flight_make_way_for_an_evaluation():
    suite = suite_of("app", action=lambda text: {"amount": 1})
    settings = tiny.settings(sampling__staleness=1, sampling__deterministic=False, steps=10)
    trainer, state = tiny.started(settings, load_policy(settings), suite)
    for _ in range(2):
        state, *_ = trainer.step(state)
        evaluation = ThreadPoolExecutor().submit(trainer.evaluate, state)
        assert evaluation.result(timeout=60)[0]["eval/failed"] == 0
    trainer.close()


@slow
def test_mcp_tools_are_called_and_paid():
    suite = suite_of("tooled", format=Terse())
    episode = played(suite, "<add>x</add>", "<add>1</add>", "<add>2</add>")
    calls = [turn.calls[0] for turn in episode.turns]
    assert calls[0].error and [(call.error, call.result) for call in calls[1:]] == [(None, "1"), (None, "3")]
    assert episode.rewards == {"outcome": 1} and "Count to 3." in "".join(episode.segments[0].text)
    assert suite.env(suite.train[0]).format == Terse()  # `serve` reads this.
    stopped = played(suite, "<answer>3</answer>")
    assert (stopped.end, stopped.rewards) == ("done", {"outcome": 0})


@slow
def test_a_server_at_a_url_is_used_until_it_goes_away():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, descriptor = f"http://127.0.0.1:{listener.getsockname()[1]}/", listener.fileno()
        command = [f"{interpreter('openenv')}/bin/python", "-m", "uvicorn", "counting:scaled", f"--fd={descriptor}"]
        server = subprocess.Popen(command, cwd=FOREIGN, env=VARIABLES, pass_fds=[descriptor])
    try:
        suite = openenv(url=url, options={"target": 6})
        assert played(suite, '{"amount": 2, "times": 3}').rewards == {"outcome": 1}
        own = partial(openenv, url=url, states=lambda observation, state: state["total"] % 2)
        episode = played(own(action=lambda text: {"amount": len(text), "times": 2}), "a", "a", "a")
        assert [turn.info["total"] for turn in episode.turns] == [7, 9, 11]
        assert len({turn.state for turn in episode.turns}) == 1
        with pytest.raises(ValueError, match="cannot be reset"):
            openenv(url=url, options={"target": "far"})
    finally:
        server.kill()
        server.wait()
    assert played(suite, "1").fault == "world"
    with pytest.raises(ValueError, match="No OpenEnv server"):
        openenv(url=url)


@slow
def test_a_local_server_wants_its_key(monkeypatch):
    guest = Guest(interpreter("openenv"), str(FOREIGN), openenv_server, app="counting:app")
    url, key = guest.process().description.values()
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/schema")
    monkeypatch.setenv("COUNTING_KEY", key)
    assert played(openenv(url=url, key_env="COUNTING_KEY"), "3").rewards == {"outcome": 1}


@slow
def test_an_app_that_does_not_load_is_explained():
    with pytest.raises(ValueError, match=r"did not load.*absent"):
        suite_of("absent")
