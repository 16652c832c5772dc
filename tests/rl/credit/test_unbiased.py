"""The exact expectation of each credit's gradient, over every possible group of a small task.

A turn is one token, "stop", or two: "go" and then a choice of tool. The second turn is the last. Rewards are
arbitrary functions of the history, so the policy decides both what it earns and when it stops.
"""

import functools
import itertools
import re
import types

import jax
import numpy as np
import pytest

from rl import credit
from rl.credit import PRESETS, Credit, Group, center, discount
from rl.credit.presets import resolve
from rl.learner import aggregation_weights
from rl.settings import Loss, Settings

STOP, GO = (0,), [(1, 0), (1, 1)]
EPISODES = [(STOP,), *itertools.product(GO, [STOP, *GO])]
TOKENS = [sum(episode, ()) for episode in EPISODES]
PREFIXES = sorted({tokens[:t] for tokens in TOKENS for t in range(len(tokens))})
HISTORIES = sorted({episode[: k + 1] for episode in EPISODES for k in range(len(episode))})

RNG = np.random.default_rng(0)
LOGITS = RNG.normal(size=len(PREFIXES))
PAY = dict(zip(HISTORIES, RNG.random(len(HISTORIES)), strict=True))
TURN_REWARDS = np.array([[PAY[e[: k + 1]] if k < len(e) else 0 for k in range(2)] for e in EPISODES])
OUTCOMES = 2 * RNG.random(len(EPISODES))
TURN = np.array([([k for k, turn in enumerate(e) for _ in turn] + [-1] * 3)[:4] for e in EPISODES])


def probabilities(logits):
    one = dict(zip(PREFIXES, 1 / (1 + np.exp(-logits)), strict=True))
    return np.array([np.prod([one[s[:t]] if a else 1 - one[s[:t]] for t, a in enumerate(s)]) for s in TOKENS])


def true_gradient():
    """Central differences of the expected total reward: no score function is involved."""
    total = TURN_REWARDS.sum(1) + OUTCOMES
    steps = 1e-6 * np.eye(len(LOGITS))
    return np.array([(probabilities(LOGITS + h) - probabilities(LOGITS - h)) @ total / 2e-6 for h in steps])


def scores():
    """The gradient of each token's log-prob: [episode, token, parameter]."""
    result = np.zeros((*TURN.shape, len(LOGITS)))
    for e, tokens in enumerate(TOKENS):
        for t, token in enumerate(tokens):
            i = PREFIXES.index(tokens[:t])
            result[e, t, i] = token - 1 / (1 + np.exp(-LOGITS[i]))
    return result


def expected_gradient(function, size, weigh=lambda members: 1 / len(members), forked=False):
    """Every value is the return of one fork, and the forks are enumerated along with the episodes."""
    p, rows = probabilities(LOGITS), []
    for e, episode in enumerate(EPISODES):
        forks = [f for f, other in enumerate(EPISODES) if other[0] == episode[0]]
        rows += [(e, TURN_REWARDS[f, 1] + OUTCOMES[f], p[e] * p[f] / p[forks].sum()) for f in forks]
    episode, later_value, chance = map(np.array, zip(*rows, strict=True))
    # Any first value is a baseline, so a wrong one must do no harm.
    value = np.stack([np.full(len(rows), 0.3), later_value], axis=1)
    picks = np.array(list(itertools.product(range(len(rows)), repeat=size)))
    members = episode[picks]
    annotations = {"value": value[picks]} | ({"forked": np.ones(picks.shape)} if forked else {})
    groups = Group(TURN[members], {"r": TURN_REWARDS[members]}, {"R": OUTCOMES[members]}, annotations=annotations)
    advantage = np.asarray(jax.jit(jax.vmap(function))(groups))
    weights = np.array([np.broadcast_to(weigh(tuple(own)), size) for own in members])
    return np.einsum("n,ng,ngt,ngtp->p", chance[picks].prod(1), weights, advantage, scores()[members])


UNBIASED = {
    "fitted": (credit.fitted().at(), "(G - 1) / G"),
    "rloo": (credit.rloo(), "1"),
    "dr_grpo": (credit.dr_grpo(), "(G - 1) / G"),
    "reward_to_go": (credit.reward_to_go(), "(G - 1) / G"),
    "token_discount": (credit.token_discount(gamma=1), "(G - 1) / G"),
    "fork_values": (credit.fork_values(), "1"),
    "gae": (credit.gae(), "1"),
    "ppo": (credit.ppo(), "1"),
    "mt_ppo": (credit.mt_ppo(), "1"),
}


def among_survivors(group, advantage):
    return discount(center(group.turn_reward(), group.turn_mask()), 1.0) + advantage[:, None]


BIASED = {
    "grpo_mr": credit.grpo_mr(),
    "mt_grpo": credit.mt_grpo(),
    "discounted": credit.reward_to_go(gamma=0.8),
    "among_survivors": Credit(lambda group: center(group.outcome_reward(), group.valid), among_survivors),
}


def test_every_claim_of_no_bias_is_checked_with_its_constant():
    docs = {name: " ".join(preset.__doc__.split()) for name, preset in PRESETS.items()}
    claims = {name: doc for name, doc in docs.items() if "unbiased" in doc.lower()}
    stated = {name: re.search(r"the constant `?(1|\(G - 1\) / G)", doc)[1] for name, doc in claims.items()}
    assert stated == {name: constant for name, (_, constant) in UNBIASED.items()}


@pytest.mark.parametrize("size", [pytest.param(2, marks=pytest.mark.slow), 3])
@pytest.mark.parametrize("name", UNBIASED)
def test_unbiased_credit_gives_the_policy_gradient(name, size):
    function, constant = UNBIASED[name]
    factor = 1 if constant == "1" else (size - 1) / size
    np.testing.assert_allclose(expected_gradient(function, size), factor * true_gradient(), atol=1e-7)


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n != "among_survivors")) for n in BIASED])
def test_biased_credit_misses_it_under_any_constant(name):
    got, truth = expected_gradient(BIASED[name], 3), true_gradient()
    assert np.abs(got - truth * (got @ truth) / (truth @ truth)).max() > 1e-3


def weights_under(loss):
    """The weight that the trainer gives the tokens of each of a group's episodes."""

    def episode(tokens):
        return types.SimpleNamespace(valid=True, probe=False, end="done", num_policy_tokens=len(tokens))

    return functools.cache(lambda members: aggregation_weights([episode(TOKENS[member]) for member in members], loss))


def test_with_no_evidence_the_default_credit_and_loss_give_the_policy_gradient():
    defaults = Settings()
    got = expected_gradient(resolve(defaults.credit).at(), 3, weights_under(defaults.loss))
    np.testing.assert_allclose(got * defaults.loss.episode_tokens, 2 / 3 * true_gradient(), atol=1e-7)


def test_dividing_by_the_batchs_tokens_biases_that_credit():
    got, truth = expected_gradient(credit.reward_to_go(), 3, weights_under(Loss(aggregation="token"))), true_gradient()
    assert np.abs(got / (got @ truth) * (truth @ truth) - truth).max() > 1e-3


def test_ppo_on_fork_values_counts_the_turn_rewards_that_were_already_earned():
    np.testing.assert_allclose(expected_gradient(credit.ppo(lam=0.5), 1, forked=True), true_gradient(), atol=1e-7)


@pytest.mark.parametrize("name", ["mt_ppo", "gae", "fork_values"])
def test_a_lone_valid_episode_gets_its_credit_from_a_value(name):
    values = {"value": np.full((4, 1), 0.25)}
    group = Group([[0]] * 4, {}, {"R": [1.0] * 4}, valid=[True, False, False, False], annotations=values)
    np.testing.assert_allclose(PRESETS[name]()(group), [[0.75], [0], [0], [0]])
