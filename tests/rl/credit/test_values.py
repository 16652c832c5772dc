"""Credit over a critic's values, against GAE written as a loop."""

import functools
import random

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rl.credit import Group, gae, mt_ppo, ppo
from tests.helpers.reference import pack, random_episodes, total


@pytest.mark.parametrize("preset", [gae, mt_ppo])
def test_a_group_of_one_gets_the_advantages_and_targets_worked_by_hand(preset):
    group = Group([[0, 0, 1, 2]], {"r": [[0.2, 0, 1]]}, {}, annotations={"value": [[0.5, 0.8, 0.6]]})
    credit = preset(gamma=1, lam=0.5)
    np.testing.assert_allclose(jax.jit(credit)(group), [[0.5, 0.5, 0, 0.4]], atol=1e-6)
    np.testing.assert_allclose(jax.jit(credit.target)(group), [[1, 1, 0.8, 1]], atol=1e-6)


def looped(episode, values, at_end, gamma, lam):
    paid = np.zeros(len(values))
    for turn, reward in enumerate([] if at_end else episode.r):
        paid[max(t for t, own in enumerate(episode.turn) if own == turn)] += reward
    paid[-1] += total(episode) if at_end else episode.R
    found, advantage, following = [], 0.0, 0.0
    for reward, value in zip(paid[::-1], values[::-1], strict=True):
        advantage = reward + gamma * following - value + gamma * lam * advantage
        found.insert(0, advantage)
        following = value
    return np.array(found)


@functools.cache
def compiled(preset):
    credit = preset(gamma=0.9, lam=0.7)
    return jax.jit(lambda group: (credit(group), credit.target(group)))


@pytest.mark.parametrize("preset", [ppo, mt_ppo])
@settings(max_examples=15)
@given(rng=st.integers(0, 2**32).map(random.Random))
def test_gae_runs_over_policy_tokens_where_they_have_values(preset, rng):
    episodes = random_episodes(rng, 3, 4)
    group = pack(episodes, 4, 4, 12)
    values = group.annotations["token_reward"]
    advantage, target = compiled(preset)(group.replace(annotations=group.annotations | {"token_value": values}))
    for row, episode in enumerate(episodes):
        own = slice(len(episode.turn))
        expected = looped(episode, values[row, own], preset is ppo, 0.9, 0.7)
        np.testing.assert_allclose(advantage[row, own], expected, atol=1e-5)
        np.testing.assert_allclose(target[row, own], expected + values[row, own], atol=1e-5)
    assert not np.asarray(advantage)[group.turn < 0].any()
