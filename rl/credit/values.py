"""Credit whose baseline is a value, from a critic or from forks. It needs no other episode, so a group may be of one.

`V` is the reward still to come, outcome included, and is 0 at an episode's end. A critic learns `A + V`.
"""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from rl.credit.group import Group
from rl.credit.levels import Credit, broadcast, within
from rl.credit.pieces import discount, keep
from rl.credit.trajectories import centered_total
from rl.credit.turns import by_values, rewards_by_turn


def gae(gamma: float = 1.0, lam: float = 0.95) -> Credit:
    """GAE over turns: `A_k = d_k + gamma lam A_{k+1}`, with `d_k = r_k + gamma V_{k+1} - V_k` as in `fork_values`.

    On fork values at `gamma = 1` it is unbiased for every `lam`, with the constant 1. On a critic's it is so only if
    `lam = 1` too. Otherwise it is a heuristic.
    """
    rates: dict[str, Any] = {"gamma": within("gamma", gamma), "lam": within("lam", lam)}
    return Credit(centered_total, partial(by_values, **rates), target=partial(turn_target, **rates))


def mt_ppo(gamma: float = 1.0, lam: float = 1.0) -> Credit:
    """MT-PPO (Zeng et al., arXiv 2505.11821): GAE, with each turn's reward paid on that turn's last policy token.

    It runs over policy tokens where they have values (`critic.level="token"`), and otherwise over turns. Unbiased at
    `gamma = lam = 1`, with the constant 1; a heuristic below.
    """
    return _over_values(gamma, lam, at_end=False)


def ppo(gamma: float = 1.0, lam: float = 1.0) -> Credit:
    """`mt_ppo` with every reward paid on the episode's last policy token.

    Unbiased where that is, with the constant 1.
    """
    return _over_values(gamma, lam, at_end=True)


def _over_values(gamma: float, lam: float, at_end: bool) -> Credit:
    options: dict[str, Any] = {"gamma": within("gamma", gamma), "lam": within("lam", lam), "at_end": at_end}
    levels = partial(ppo_turns, **options), partial(ppo_tokens, **options)
    return Credit(centered_total, *levels, target=partial(ppo_target, **options))


def ppo_turns(
    group: Group, advantage: Float[Array, "G"], *, gamma: float, lam: float, at_end: bool
) -> Float[Array, "G K"]:
    return by_values(_paid(group, at_end), advantage, gamma=gamma, lam=lam)


def ppo_tokens(
    group: Group, advantage: Float[Array, "G K"], *, gamma: float, lam: float, at_end: bool
) -> Float[Array, "G T"]:
    if "token_value" not in group.annotations:
        return broadcast(group, advantage)
    return _token_gae(_paid(group, at_end), gamma, lam)


def ppo_target(group: Group, *, gamma: float, lam: float, at_end: bool) -> Float[Array, "G T"]:
    group = _paid(group, at_end)
    if "token_value" not in group.annotations:
        return turn_target(group, gamma=gamma, lam=lam)
    return _token_gae(group, gamma, lam) + group.annotation("token_value")


def turn_target(group: Group, *, gamma: float, lam: float) -> Float[Array, "G T"]:
    advantage = by_values(group, centered_total(group), gamma=gamma, lam=lam)
    return broadcast(group, advantage + group.annotation("value"))


def is_plain_gae(credit: Credit) -> bool:
    """Whether no level of one of these credits was replaced, so that an advantage of 0 is a number and not a mask."""
    turn, token = (getattr(level, "func", level) for level in (credit.turn, credit.token))
    return turn in (by_values, ppo_turns) and token in (broadcast, ppo_tokens)


def _paid(group: Group, at_end: bool) -> Group:
    """The group, with its turn rewards moved into the outcome if they are paid `at_end`."""
    if not at_end:
        return group
    # Each reward stays a term of its own, so that rounding is judged by the terms' sizes and not by that of their sum.
    moved = {f"turn/{name}": jnp.sum(reward, axis=1) for name, reward in group.turn_rewards.items()}
    kept = {f"outcome/{name}": reward for name, reward in group.outcome_rewards.items()}
    annotations = dict(group.annotations)
    if "forked" in annotations:  # A critic learns what is then still to be paid. Forks measured only the later turns.
        earned = group.turn_reward()
        annotations["value"] = group.annotation("value") + jnp.cumsum(earned, axis=1) - earned
    return group.replace(turn_rewards={}, outcome_rewards=moved | kept, annotations=annotations)


def _token_gae(group: Group, gamma: float, lam: float) -> Float[Array, "G T"]:
    """GAE over the policy tokens alone, so that it steps across a tool's result as if that were not there."""
    policy = group.token_mask()
    value = keep(group.annotation("token_value"), policy)

    def following(x: Array) -> Array:
        """`x` at the next policy token, wherever padding stands, or 0 after the last."""
        return jnp.roll(discount(keep(x, policy), ~policy), -1, axis=1).at[:, -1].set(0)

    ends_turn = following(group.turn + 1) != group.turn + 1
    reward = jnp.where(ends_turn, broadcast(group, rewards_by_turn(group)), 0.0)
    error = keep(reward + gamma * following(value) - value, policy)
    return discount(error, jnp.where(policy, gamma * lam, 1.0))
