"""`fitted` against a plain computation, and what it concludes from a table of logits whose gradients are exact."""

import functools
import itertools
import random

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rl.credit import Group, fitted, lags, reward_to_go
from tests.helpers import reference

G, K, T, LAGS = 8, 5, 16, 2
seeds = st.integers(0, 2**32).map(random.Random)
credit = fitted(lags=LAGS, steps=2)
apply, update = jax.jit(credit), jax.jit(credit.update)


@settings(max_examples=10)
@given(rng=seeds)
def test_any_weights_give_the_weighted_sum_of_the_terms(rng):
    episodes, weights = reference.random_episodes(rng, 5, K), [rng.choice([0.0, 2.5]) for _ in range(LAGS + 2)]
    memory = credit.init()._replace(weights=np.array(weights))
    expected = reference.advantages("fitted", episodes, (G, T), lags=LAGS, weights=weights)
    np.testing.assert_allclose(apply(reference.pack(episodes, G, K, T).replace(memory=memory)), expected, atol=1e-4)


@settings(max_examples=5)
@given(rng=seeds)
def test_the_evidence_is_a_fading_sum_over_pairs_of_turns_of_valid_episodes(rng):
    memory, folds, earlier = credit.init(), itertools.cycle(range(lags.FOLDS)), []
    agreement, products = np.zeros(memory.agreement.shape), np.zeros(memory.products.shape)
    for step in range(3):
        batch = [reference.random_episodes(rng, rng.randint(2, G), K) for _ in range(2)]
        sketch = np.random.default_rng(step).normal(size=(2, G, K, lags.SKETCH)) / 16
        groups = jax.tree.map(lambda *x: np.stack(x), *(reference.pack(episodes, G, K, T) for episodes in batch))
        memory = update(memory, groups.replace(annotations={"sketch": sketch}, node=None))
        agreement, products, earlier = agreement / 2, products / 2, [gradient / 2 for gradient in earlier]
        for (task, episodes), k in itertools.product(enumerate(batch), range(K)):
            beside = []
            for sample, episode in enumerate(episodes):
                if k <= episode.n:
                    terms, fold = reference.lag_terms(episodes, episode, k, LAGS), next(folds)
                    gradient = np.outer(reference.lag_terms(episodes, episode, k, LAGS, False), sketch[task, sample, k])
                    for kind, peers in enumerate((beside, earlier)):
                        agreement[kind, fold] += sum(gradient @ other.T for other in peers)
                    products += np.outer(terms, terms)
                    beside.append(gradient)
            earlier += beside
    np.testing.assert_allclose(memory.agreement, agreement, atol=1e-3)
    np.testing.assert_allclose(memory.products, products, atol=1e-3)


@pytest.mark.parametrize("count", [16, 64])
def test_an_update_needs_less_memory_than_its_batch(count):
    def zeros(*shape, dtype=np.float32):
        return jax.ShapeDtypeStruct((32, 64, *shape), dtype)

    annotations = {"sketch": zeros(200, lags.SKETCH)}
    groups = Group(zeros(200, dtype=np.int32), {"r": zeros(200)}, {"R": zeros()}, annotations=annotations)
    used = jax.jit(fitted(count).update).lower(fitted(count).init(), groups).compile().memory_analysis()
    assert used.temp_size_in_bytes < used.argument_size_in_bytes


def played(rng, pay, alike, turns=16):
    """Two groups of coin flips. `pay` gives the turn rewards and the outcome for moves of 0 or 1.

    If the tasks are `alike`, each flip is for one of 8 cues. Otherwise each turn of a group has a direction of its own.
    """
    move = rng.integers(2, size=(2, G, turns))
    by_turn, outcome = pay(move, rng)
    own = rng.normal(size=(2, 1, turns, lags.SKETCH)) / 16
    direction = np.eye(lags.SKETCH)[rng.integers(8, size=move.shape)] if alike else own
    turn, sketch = np.broadcast_to(np.arange(turns), move.shape), direction * (move - 0.5)[..., None]
    return Group(turn, {"paid": by_turn * 1.0}, {"end": outcome * 1.0}, annotations={"sketch": sketch})


def late(move, lag):
    return np.pad(move, ((0, 0), (0, 0), (lag, 0)))[..., : move.shape[-1]]


@functools.cache
def compiled():
    return jax.jit(fitted(lags=4).update)


def weights_by_step(pay, seed, alike=True, steps=12, change=lambda groups: groups):
    """The weights of lags 0 to 3 and of the later ones, as shares of the outcome's."""
    rng, memory, found = np.random.default_rng(seed), fitted(lags=4).init(), []
    for _ in range(steps):
        memory = compiled()(memory, change(played(rng, pay, alike)))
        found.append(np.divide(memory.weights.tolist()[:-1], float(memory.weights[-1])))
    return np.array(found)


either = pytest.mark.parametrize("alike", [True, False], ids=["tasks alike", "each its own"])


@either
@pytest.mark.parametrize("scale", [1e-4, 1, 1e9])
@pytest.mark.parametrize("lag", [0, 2])
def test_within_three_steps_it_keeps_the_lag_at_which_a_move_is_paid_and_little_else(lag, scale, alike):
    def pay(move, _):
        return scale * late(move, lag), 0 * move[..., 0]

    weights = np.array([weights_by_step(pay, seed, alike, steps=3)[-1] for seed in range(10)])
    assert (weights[:, 0] == 1).all() and weights[:, lag].min() > 0.9
    assert np.delete(weights, [0, lag], axis=1).mean() < 0.15


@either
def test_a_weak_effect_gets_a_weight_between_those_of_a_strong_one_and_of_none(alike):
    def pay(move, rng):
        return move + late(move, 1) + late(move, 2) * (0.15 if alike else 0.35), 0 * move[..., 0]

    _, strong, weak, none, _ = np.mean([weights_by_step(pay, seed, alike, steps=4)[-1] for seed in range(20)], axis=0)
    assert strong - 0.1 > weak > none + 0.1


@either
def test_rewards_that_no_move_affects_seldom_make_it_depart(alike):
    def pay(move, rng):
        return rng.normal(size=move.shape), 0 * move[..., 0]

    assert np.mean([(weights_by_step(pay, seed, alike) != 1).any(1) for seed in range(20)]) < 0.05


@either
def test_an_outcome_alone_leaves_nothing_to_choose(alike):
    assert (weights_by_step(lambda move, _: (0 * move, move.sum(-1)), 0, alike) == 1).all()


@either
def test_no_bait_counts_for_more_than_the_outcome(alike):
    def pay(move, _):
        return 0.25 * (1 - move), move.sum(-1)

    assert all((weights_by_step(pay, seed, alike) <= 1).all() for seed in range(5))


@either
@pytest.mark.parametrize("noise", [0.1, 0.5, 2])
def test_a_bait_does_not_win_over_a_reward_that_is_spread_thinly_over_later_turns(noise, alike):
    def pay(move, rng):
        thin = sum(late(move, lag) for lag in range(1, 16)) / 8
        return 0.25 * (1 - move) + thin + noise * rng.normal(size=move.shape), 0 * move[..., 0]

    effects = [-0.25, *((16 - lag) / 16 / 8 for lag in (1, 2, 3)), sum((16 - lag) / 16 / 8 for lag in range(4, 16))]
    assert all((weights_by_step(pay, seed, alike) @ effects > 0).all() for seed in range(10))


def test_a_bait_on_a_shared_habit_does_not_hide_behind_the_questions_own_gradients():
    def batch(rng):
        answer, habit = rng.integers(2, size=(2, 2, G, 16)) - 0.5
        paid = answer - 0.1 * habit + 0.06 * (np.cumsum(habit, -1) - habit)
        sketch = rng.normal(size=(2, 1, 16, lags.SKETCH)) / 16 * answer[..., None]
        sketch[..., 0] = habit
        turn = np.broadcast_to(np.arange(16), paid.shape)
        return Group(turn, {"paid": paid}, {"end": 0 * paid[..., 0]}, annotations={"sketch": sketch})

    effects, pulls = [-1.6, *(0.06 * (16 - lag) for lag in (1, 2, 3)), 0.06 * sum(range(13)), 0], []
    for seed in range(10):
        rng, memory = np.random.default_rng(seed), fitted(lags=4).init()
        for _ in range(12):
            memory = compiled()(memory, batch(rng))
        pulls.append(np.dot(memory.weights, effects))
    assert min(pulls) > 0


def test_ties_in_small_groups_are_no_evidence_of_a_lag():
    def pairs(groups):
        return jax.tree.map(lambda x: x.reshape(-1, 2, *x.shape[2:]), groups)

    found = [weights_by_step(lambda move, _: (move, 0 * move[..., 0]), seed, False, change=pairs) for seed in range(5)]
    assert np.mean(found, axis=0)[-1, 1] < 0.2


def test_the_leaves_of_a_fork_are_no_evidence_for_the_turns_that_they_share():
    def twice(groups):
        doubled = jax.tree.map(lambda x: np.repeat(x, 2, axis=1), groups)
        return doubled.replace(node=np.repeat(np.arange(2 * G * 16).reshape(2, G, 16), 2, axis=1))

    def pay(move, _):
        return move + late(move, 1) / 3, 0 * move[..., 0]

    np.testing.assert_allclose(weights_by_step(pay, 0, False, change=twice), weights_by_step(pay, 0, False), atol=1e-3)


def test_a_turn_that_is_paid_nothing_gets_the_next_reward_that_differs_whatever_the_weights():
    paid = np.array([[-1, -1, -1, 1, 1], [-1, -1, -1, 0, 5]])
    memory = credit.init()._replace(weights=np.array([1.0, 0, 0, 1]))
    found = credit.at(memory)(Group([list(range(K))] * 2, {"paid": paid}, {}))
    assert found[0].tolist() == [0.5, 0.5, 0.5, 0.5, -2]


def test_with_no_sketches_it_stays_unbiased():
    def blind(groups):
        return groups.replace(annotations={"sketch": 0 * groups.annotations["sketch"][..., :64]})

    assert (weights_by_step(lambda move, _: (move, 0 * move[..., 0]), 0, change=blind) == 1).all()


def test_with_no_evidence_it_is_reward_to_go_to_the_bit():
    group = reference.pack(reference.random_episodes(random.Random(0), 5, K), G, K, T)
    np.testing.assert_array_equal(apply(group.replace(memory=credit.init())), jax.jit(reward_to_go())(group))


def test_its_turn_level_alone_says_what_it_lacks():
    with pytest.raises(ValueError, match="needs its memory"):
        reward_to_go().replace(turn=fitted().turn)(Group([[0], [0]], {}, {"won": [0, 1]}))
