"""Episodes many times as long as the context window."""

import dataclasses
import functools
import gc

import jax
import jax.numpy as jnp
import numpy as np

import rl
from envs import ToolEnv, keep_last
from envs.rewards import exact_match
from rl.learner import Learner
from tests import tiny


def test_a_hundred_turns_sample_and_train_in_the_memory_of_forty(monkeypatch):
    policy, held = tiny.limited(max_turns=100), []
    policy = dataclasses.replace(policy, params=jax.tree.map(jnp.copy, policy.params))
    learner = Learner(policy.scorer, tiny.settings(sampling__max_turns=100))
    state, program = learner.start(policy), policy.scorer.program("clip")

    def note():
        held.append(sum(array.nbytes for array in jax.live_arrays()))

    def echo(text: str) -> str:
        """Says it back."""
        note()
        return text

    def spy(*inputs):
        """The one compiled program refuses other shapes, so its temporaries are fixed. Arrays are what could grow."""
        note()
        return program(*inputs)

    monkeypatch.setattr(policy.scorer, "program", lambda kind: spy)
    env = functools.partial(ToolEnv, tools=[echo], outcome_rewards={"right": exact_match}, compact=keep_last(1, 1))
    peaks = {}
    for turns in (40, 100):
        gc.collect()
        held.clear()
        episodes = []
        for sample, answer in enumerate(("Lima", "Oslo")):
            script = *(f"<echo>{answer}{n}</echo>" for n in range(turns - 1)), f"<answer>{answer}</answer>"
            episodes.append(dataclasses.replace(tiny.scripted(env, *script, using=state.policy), sample=sample))
        advantages = rl.advantages(episodes, "mt_grpo")
        state, metrics = learner.update(state, episodes, advantages)
        peaks[turns] = max(held)

    assert {(e.end, len(e.turns), len(e.segments)) for e in episodes} == {("done", 100, 99)}
    assert all(sum(len(segment.tokens) for segment in e.segments) > 4 * 256 for e in episodes)
    assert sorted(set(episodes[0].policy_tokens("turn"))) == list(range(100))
    assert np.all(advantages[0] > 0) and np.all(advantages[1] < 0)
    assert metrics["grad_norm"] > 0 and metrics["logp_gap"] < 1e-4
    assert peaks[100] < 1.01 * peaks[40]
