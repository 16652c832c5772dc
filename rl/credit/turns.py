"""Turn-level credit: an advantage `A_k` for each turn k. `rl.credit` defines the notation.

A turn that an episode never reached pays 0, and that 0 counts in the baseline. Comparing only the episodes that reach
a turn would hide from an episode what it gave up by stopping.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from rl.credit.costs import without_cost
from rl.credit.group import Group
from rl.credit.levels import Credit, broadcast, within
from rl.credit.pieces import ROUNDING, agree, center, discount, keep, pool, standardize
from rl.credit.trajectories import centered_total, standardized_outcome


def mt_grpo(alpha: float = 1.0) -> Credit:
    """Makes Multi-Turn GRPO (MT-GRPO), which compares the episodes' turns of equal index.

        A_k = sum_{l >= k} alpha^(l - k) z(r_l) + alpha^(n - k) z(R)

    See "Reinforcing Multi-Turn Reasoning in LLM Agents via Turn-Level Credit Assignment" by Zeng et al.
    (arXiv 2505.11821). With two turns, and no turn reward for the second, this is the paper's `z(r) + alpha z(R)`, then
    `z(R)`. With more, turns of one index stand in for turns taken from one state, which `tree_mt_grpo` compares.

    Args:
        alpha: The discount for each turn, from 0 to 1.

    Returns:
        A credit that is a heuristic. Its trajectory level is `z(R)`.
    """
    return Credit(standardized_outcome, partial(by_turn_index, alpha=within("alpha", alpha)))


def by_turn_index(group: Group, advantage: Float[Array, "G"], *, alpha: float) -> Float[Array, "G K"]:
    """Returns `mt_grpo`'s advantage for each turn, given each episode's `advantage` in the place of `z(R)`."""
    return discount(standardize(group.turn_reward(), group.valid) + _on_last_turn(group, advantage), alpha)


def tree_mt_grpo(alpha: float = 1.0) -> Credit:
    """Makes Multi-Turn GRPO (MT-GRPO) on a tree of episodes, which compares turns that were taken from one state.

        A_k = sum_{l >= k} alpha^(l - k) z_siblings(r_l) + alpha^(n - k) z(R)

    This is the form of Zeng et al. (arXiv 2505.11821) for more than two turns. Train it with `forks.tree=N`. `z(R)` is
    over all the leaves. Siblings are the distinct turns that follow one turn, each counted once however many leaves it
    has. A turn after `forks.depth` has no sibling, so its `z_siblings` is 0.

    Args:
        alpha: The discount for each turn, from 0 to 1.

    Returns:
        A credit that is a heuristic. Each leaf gets its own advantage, so a shared turn's gradient has the sum of its
        leaves'.
    """
    return Credit(standardized_outcome, partial(by_siblings, alpha=within("alpha", alpha)))


def by_siblings(group: Group, advantage: Float[Array, "G"], *, alpha: float) -> Float[Array, "G K"]:
    """Returns `tree_mt_grpo`'s advantage for each turn, given each episode's `advantage` in the place of `z(R)`."""
    reached, position = group.turn_mask(), positions(group)
    node = position if group.node is None else group.node
    parent = jnp.roll(node, 1, axis=1).at[:, 0].set(-1)
    once = reached & (position == pool("max", position, reached, node))
    # A judge may have scored the copies of a node differently.
    reward = group.turn_reward() - center(group.turn_reward(), reached, node)
    z = pool("sum", standardize(reward, once, parent), reached, node)
    z = jnp.where(agree(reward, _absolute(group).turn_reward(), reached, parent), 0.0, z)
    return discount(z + _on_last_turn(group, advantage), alpha)


def reward_to_go(gamma: float = 1.0) -> Credit:
    """Makes REINFORCE with the reward to go, and the group's mean at each turn as its baseline.

        G_k = sum_{l >= k} gamma^(l - k) r_l + gamma^(n - k) R
        A_k = G_k - mean(G_k)

    This is the textbook policy gradient, so it has no paper of its own. An episode that ended before turn k enters the
    mean with its outcome, so equal outcomes cancel whatever the lengths.

    Args:
        gamma: The discount for each turn, from 0 to 1.

    Returns:
        A credit that is unbiased at `gamma = 1`, with the constant `(G - 1) / G`, and a heuristic below that. It does
        not use its trajectory level.
    """
    return Credit(centered_total, partial(centered_returns, gamma=within("gamma", gamma)))


def centered_returns(group: Group, advantage: Float[Array, "G"], *, gamma: float) -> Float[Array, "G K"]:
    """Returns `G_k - mean(G_k)` for each turn, as `reward_to_go` defines it. It ignores `advantage`."""
    return _centered_returns(group, gamma, group.valid, None)


def gigpo(weight: float = 1.0, gamma: float = 0.95) -> Credit:
    """Makes Group-in-Group Policy Optimization (GiGPO), which also compares the turns taken from one state.

        A_k = x - mean(x) + weight (G_k - mean of G over the turns with the same state),  with x = R + sum_k r_k

    See "Group-in-Group Policy Optimization for LLM Agent Training" by Feng et al. (arXiv 2505.10978). `G_k` is as in
    `reward_to_go`. Turns of any index and episode are compared if their `group.state` is equal, and a lone one adds 0.
    Neither term is divided by its standard deviation.

    Args:
        weight: The weight of the second term.
        gamma: The discount for each turn in `G_k`, from 0 to 1.

    Returns:
        A credit that is a heuristic. Its trajectory level is `dr_grpo`'s.
    """
    level = partial(by_state, weight=within("weight", weight, high=math.inf), gamma=within("gamma", gamma))
    return Credit(centered_total, level)


def by_state(group: Group, advantage: Float[Array, "G"], *, weight: float, gamma: float) -> Float[Array, "G K"]:
    """Returns `gigpo`'s advantage for each turn. Any constant cost counts only in the trajectory's `advantage`."""
    among_states = _centered_returns(without_cost(group), gamma, group.turn_mask(), states_of(group))
    return advantage[:, None] + weight * among_states


def states_of(group: Group) -> Int[Array, "G K"]:
    """Returns `group.state`. If that is None, the first turns share one state, and every other turn has its own."""
    return positions(group).at[:, 0].set(0) if group.state is None else group.state


def fork_values() -> Credit:
    """Makes VinePPO, which estimates the value before each turn by Monte Carlo.

        A_k = r_k + V_{k+1} - V_k,  where r_n includes R and V_{n+1} = 0

    See "VinePPO" by Kazemnejad et al. (arXiv 2410.01679). `V_k` is the annotation "value", which `forks.values=N`
    provides: the mean reward from turn k on, outcome included, of N independent continuations forked before turn k.

    Returns:
        A credit that is unbiased, with the constant 1. It does not use its trajectory level.
    """
    return Credit(centered_total, partial(by_values, gamma=1.0, lam=0.0), target=reward_to_come)


def by_values(group: Group, advantage: Float[Array, "G"], *, gamma: float, lam: float) -> Float[Array, "G K"]:
    """Returns `gae`'s advantage for each turn, from the annotation "value". It ignores `advantage`.

    A temporal-difference error that is no more than the rounding of its terms counts as 0.
    """
    value = keep(group.annotation("value"), group.turn_mask())
    following = gamma * jnp.roll(value, -1, axis=1).at[:, -1].set(0)
    error = rewards_by_turn(group) + following - value
    slack = ROUNDING * jnp.maximum(rewards_by_turn(_absolute(group)) + jnp.abs(following), jnp.abs(value))
    return discount(jnp.where(jnp.abs(error) < slack, 0.0, error), gamma * lam)


def information_gain(weight: float = 1.0, alpha: float = 1.0) -> Credit:
    """Makes `mt_grpo` with the turn reward of Information Gain-based Policy Optimization (IGPO) added.

        r_k <- r_k + weight (p_{k+1} - p_k)

    The reward is from Wang et al. (arXiv 2510.14967). `p_k = exp(answer_logp_k)` is the policy's probability of the
    gold answer before turn k, as a geometric mean over its tokens. `rl.annotate.answer_logp` provides that annotation.

    Args:
        weight: The weight of the gain in probability.
        alpha: `mt_grpo`'s discount for each turn, from 0 to 1.

    Returns:
        A credit that is a heuristic.
    """
    level = partial(with_information_gain, weight=within("weight", weight, high=math.inf), alpha=within("alpha", alpha))
    return Credit(standardized_outcome, level)


def with_information_gain(
    group: Group, advantage: Float[Array, "G"], *, weight: float, alpha: float
) -> Float[Array, "G K"]:
    """Returns `information_gain`'s advantage for each turn, given each episode's `advantage` in the place of `z(R)`."""
    p, reached = weight * jnp.exp(group.annotation("answer_logp")), group.turn_mask()
    # As two terms, so that rounding is judged by the size of the probabilities and not of their difference.
    gain = {"answer_logp/after": keep(p[:, 1:], reached), "answer_logp/before": keep(-p[:, :-1], reached)}
    return by_turn_index(group.replace(turn_rewards={**group.turn_rewards, **gain}), advantage, alpha=alpha)


def _on_last_turn(group: Group, x: Float[Array, "G"]) -> Float[Array, "G K"]:
    """Puts each episode's `x` on its last turn, and 0 on its other turns."""
    return jnp.where(jnp.arange(group.num_turns) == group.last_turn()[:, None], x[:, None], 0.0)


def rewards_by_turn(group: Group) -> Float[Array, "G K"]:
    """Returns `r_k` for each turn, with the outcome `R` added to the last turn's."""
    return group.turn_reward() + _on_last_turn(group, group.outcome_reward())


def reward_to_come(group: Group) -> Float[Array, "G T"]:
    """Returns the undiscounted reward from each token's turn on: a critic's target, unless its credit has another."""
    return broadcast(group, discount(rewards_by_turn(group), 1.0))


def discounted_returns(group: Group, gamma: float) -> Float[Array, "G K"]:
    """Returns `G_k` for each turn, as `reward_to_go` defines it. After an episode's last turn it stays at `R`."""
    turns_left = jnp.maximum(group.last_turn()[:, None] - jnp.arange(group.num_turns), 0)
    return discount(group.turn_reward(), gamma) + gamma**turns_left * group.outcome_reward()[:, None]


def _centered_returns(group: Group, gamma: float, mask: Array, among: Array | None) -> Float[Array, "G K"]:
    """Returns `center(G_k, mask, among)`, which is exactly 0 where the returns differ only by rounding."""
    returns, magnitude = discounted_returns(group, gamma), discounted_returns(_absolute(group), gamma)
    return jnp.where(agree(returns, magnitude, mask, among), 0.0, center(returns, mask, among))


def _absolute(group: Group) -> Group:
    """Returns the group with the absolute values of its rewards, whose sums bound the rounding of the true sums."""
    turn_rewards, outcome_rewards = jax.tree.map(jnp.abs, (group.turn_rewards, group.outcome_rewards))
    return group.replace(turn_rewards=turn_rewards, outcome_rewards=outcome_rewards)


def positions(group: Group) -> Int[Array, "G K"]:
    """Returns a different id for every turn of every episode."""
    return jnp.arange(len(group.turn) * group.num_turns).reshape(-1, group.num_turns)
