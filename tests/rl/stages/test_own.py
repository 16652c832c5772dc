"""A stage of one's own, in `config.stages`."""

import dataclasses

import numpy as np
import pytest

from experiments import runs
from tests.helpers import tiny


def length_penalty(state, episodes):
    def charged(episode):
        cost = (state.step + 1) * len(episode.policy_tokens("turn"))
        return dataclasses.replace(episode, rewards={**episode.rewards, "length": -1000.0 * cost})

    return [charged(episode) for episode in episodes]


def test_its_reward_is_credited_logged_and_timed_and_evaluation_is_left_alone():
    trainer, state = runs.load(tiny.config(stages=[length_penalty], credit="rloo"))
    state, metrics, episodes = trainer.step(state)
    lengths = [len(episode.policy_tokens("turn")) for episode in episodes[:4]]
    advantages = [episode.annotations["advantage"]["values"][0] for episode in episodes[:4]]
    assert np.corrcoef(lengths, advantages)[0, 1] < -0.999
    assert metrics["rewards/length"] < 0 < metrics["time/stages/0"]
    assert "eval/rewards/length" not in trainer.evaluate(state)[0]


def test_one_that_returns_no_episodes_is_named():
    trainer, state = runs.load(tiny.config(stages=[lambda state, episodes: None]))
    with pytest.raises(ValueError, match=r"stages\[0\] returned None"):
        trainer.step(state)
