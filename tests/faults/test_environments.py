"""Environments with state, async tools and real services."""

import asyncio
import copy
import dataclasses
import functools
import logging
import sqlite3
import threading
import time
from email.utils import formatdate

import pytest

from envs import Env, Replay, Reply, Task, ToolEnv
from envs.mcp_tools import mcp_tools
from envs.rewards import weighted
from envs.runtime.deadline import MAX_ABANDONED
from rl.policy import play
from sampling import Forks
from sampling.settings import Request
from tests import tiny
from tests.envs.test_judges import mock  # noqa: F401
from tests.envs.test_mcp_tools import free_port, serve
from tests.faults.test_training import played

TASK = tiny.TASKS[0]
CALLS = ["<echo>a</echo>", "<echo>b</echo>", "<answer>c</answer>"]


def sample(env, count, replies=CALLS, **options):
    script = [tiny.policy().sampler.chat.encode(reply) for reply in replies]
    return play(tiny.policy(), [Request(env, TASK, sample=n, script=script, **options) for n in range(count)])[0]


def results(episodes):
    return [call.result for episode in episodes for turn in episode.turns for call in turn.calls]


class Notes(ToolEnv):
    closed = 0

    def __init__(self, task):
        self.db = sqlite3.connect(":memory:")
        self.db.execute("create table notes (text)")
        super().__init__(task, tools=[self.echo], outcome_rewards={"notes": lambda transcript: self.count()})

    def echo(self, text: str) -> int:
        self.db.execute("insert into notes values (?)", [text])
        return self.count()

    def count(self):
        return self.db.execute("select count(*) from notes").fetchone()[0]

    def close(self):
        self.db.close()
        Notes.closed += 1


class Copying(Notes):
    def fork(self):
        twin = Copying(TASK)
        self.db.commit()
        self.db.backup(twin.db)
        return twin


class Wrapper(Env):
    def __init__(self, make, task):
        self.inner = make(task)

    def __len__(self):
        return 0

    def reset(self):
        return self.inner.reset()

    def step(self, reply, clip):
        return self.inner.step(reply, clip)

    def score(self, end):
        return self.inner.score(end)

    def close(self):
        self.inner.close()


@pytest.mark.parametrize(
    ("env", "tree"),
    [(Notes, 1), (functools.partial(Wrapper, Notes), 1), (functools.partial(Replay, Notes), 2), (Copying, 2)],
    ids=["plain", "wrapped, of length 0", "replayed", "forked"],
)
def test_an_environment_its_tools_and_its_rewards_see_one_thread(env, tree):
    Notes.closed = 0
    episodes = sample(env, 8, forks=Forks(tree=tree))
    assert results(episodes) == ["1", "2"] * 8 * tree
    assert [episode.reward() for episode in episodes] == [2] * 8 * tree and Notes.closed == 8 * tree


def test_the_forks_of_a_stateless_environment_can_read_its_connection():
    def make(task):
        db = sqlite3.connect(":memory:")

        def echo(text: str) -> str:
            return db.execute("select ?", [text]).fetchone()[0]

        return ToolEnv(task, tools=[echo], stateless=True)

    assert results(sample(make, 2, forks=Forks(tree=2))) == ["a", "b"] * 4


def test_an_environment_of_length_0_plays():
    (episode,) = sample(functools.partial(Wrapper, tiny.tool_env()), 1)
    assert (results([episode]), episode.end) == (["a", "b"], "done")


class Counting(ToolEnv):
    lock, steps = threading.Lock(), 0

    def step(self, reply, clip):
        with self.lock:
            self.steps += 1
            return dataclasses.replace(super().step(reply, clip), state=self.steps)


@pytest.mark.parametrize("kind", ["plain", "replayed", "overridden"])
def test_an_episode_ends_when_a_call_overruns_and_nothing_of_the_users_runs_twice(kind):
    calls, release = [], threading.Event()

    def echo(text: str) -> str:
        calls.append(text)
        return release.wait(0.6 if kind == "overridden" else 30) if text == "hang" else text * 200

    options = {"tools": [echo], "timeout": 0.3, "max_calls": 3, "turn_rewards": {"turns": lambda t: len(t.turns)}}
    env = functools.partial(Counting if kind == "overridden" else ToolEnv, **options)
    replies = ["<echo>a</echo><echo>hang</echo><echo>b</echo>", "<answer>c</answer>"]
    episode = played(functools.partial(Replay, env) if kind == "replayed" else env, TASK, replies, timeout=10)
    release.set()
    time.sleep(0.1)
    assert [call.error for call in episode.turns[0].calls] == [None, "unavailable"]
    assert (calls, episode.fault, episode.clipped) == (["a", "hang"], "world", 1)


def test_forks_wait_for_each_other_only_if_they_need_one_thread():
    together = threading.Barrier(4, timeout=5)

    class Meeting(ToolEnv):
        def fork(self):
            return copy.copy(self)

    def echo(text: str) -> int:
        return together.wait() if text == "b" else 9

    episodes = sample(functools.partial(Meeting, tools=[echo]), 1, forks=Forks(tree=4))
    assert sorted(results(episodes)) == ["0", "1", "2", "3", "9", "9", "9", "9"]


def test_async_tools_that_block_for_a_while_do_not_time_each_other_out():
    async def echo(text: str) -> str:
        time.sleep(0.15)
        return text

    assert results(sample(tiny.tool_env(echo, timeout=0.6), 8, CALLS[1:])) == ["b"] * 8


def test_async_tools_share_a_semaphore():
    places, spans = asyncio.Semaphore(2), []

    async def echo(text: str) -> str:
        async with places:
            spans.append(time.monotonic())
            await asyncio.sleep(0.1)
            return text

    assert results(sample(tiny.tool_env(echo, timeout=3), 6, CALLS[1:])) == ["b"] * 6
    assert 0.19 < max(spans) - min(spans) < 1


def test_an_async_tool_that_blocks_for_good_does_not_take_the_others_with_it():
    release = threading.Event()

    async def echo(text: str) -> str:
        return release.wait(30) if text == "a" else text

    blocked, other = (
        played(tiny.tool_env(echo, timeout=0.3), TASK, calls, max_turns=3) for calls in (CALLS, CALLS[1:])
    )
    release.set()
    assert (blocked.fault, results([other])) == ("world", ["b"])


def test_a_hidden_argument_may_have_a_type_that_is_only_imported_for_checking():
    def echo(text: "str", client: "OnlyForChecking") -> "NorIsThis":
        return client + text

    env = ToolEnv(TASK, tools=[functools.partial(echo, client=">")])
    assert env.step(Reply(CALLS[0]), str).calls[0].result == ">a"
    with pytest.raises(ValueError, match="'client' must be imported"):
        ToolEnv(TASK, tools=[echo])


def halved(reward):
    return lambda transcript: reward(transcript) / 2


@pytest.mark.parametrize("wrap", [functools.partial(weighted, 0.5), halved])
def test_a_hanging_reward_gets_no_other_refused_for_sharing_its_wrapper(wrap):
    def paid(reward, timeout):
        return ToolEnv(TASK, outcome_rewards={"r": wrap(reward)}, timeout=timeout).score("done").rewards["r"]

    release = threading.Event()
    try:
        assert {paid(lambda transcript: release.wait(30), 0.002) for _ in range(MAX_ABANDONED + 1)} == {None}
        assert paid(lambda transcript: 1, 5) == 0.5
    finally:
        release.set()


def test_an_async_reward_can_be_weighted():
    async def one(transcript):
        return 1

    env = ToolEnv(Task("id", "?"), outcome_rewards={"r": weighted(0.5, weighted(0.5, one))})
    assert env.score("done").rewards == {"r": 0.25}


def test_a_reasoning_model_can_judge(mock):  # noqa: F811
    def reply(request):
        if "max_tokens" in request:
            return (
                400,
                {},
                b"Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead.",
            )
        if request.get("temperature", 1) != 1:
            return 400, {}, b"Unsupported value: 'temperature' does not support 0 with this model."
        has_thought = request["max_completion_tokens"] > 2000
        return "yes" if has_thought else {"message": {"content": ""}, "finish_reason": "length"}

    judge, requests = mock(reply, retries=0)
    assert [judge("Is it?"), judge("And this?"), len(requests)] == [1, 1, 4]


@pytest.mark.parametrize(
    "when", [lambda: "1", lambda: formatdate(time.time() + 2, usegmt=True)], ids=["seconds", "date"]
)
def test_a_judge_waits_as_told_and_logs_each_kind_of_fault_once(mock, caplog, when):  # noqa: F811
    judge, _ = mock(lambda request: (429, {"Retry-After": when()}, b"Slow down."), 500, 500, "yes", retries=3)
    started = time.monotonic()
    assert judge("Is it?") == 1 and 1 <= time.monotonic() - started < 5
    logged = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert len(logged) == 2 and "Slow down" in logged[0] and "HTTP 500" in logged[1]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["auto", "legacy"], ids=["without sessions", "with sessions"])
def test_the_first_call_after_an_http_mcp_server_restarts_connects_again(monkeypatch, mode):
    import mcp

    monkeypatch.setattr(mcp, "Client", functools.partial(mcp.Client, mode=mode))
    port, add = free_port(), None
    for _ in range(3):
        with serve(port) as process:
            try:
                add = add or mcp_tools(f"http://127.0.0.1:{port}/mcp", ["add"])[0]
                assert add(a=1, b=2) == "3"
            finally:
                process.kill()
