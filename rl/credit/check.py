"""Finds the usual mistakes in a credit function, in seconds and without a model."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from envs.runtime.user_code import users_line
from rl.credit.group import Group, validate
from rl.credit.levels import Credit
from rl.credit.presets import needs_argument, resolve


def check_credit(credit: str | Credit | Callable[..., Any], group: Group | None = None) -> None:
    """Raises a ValueError that lists what is wrong with `credit`, one finding a line; returns if nothing is.

    It looks for a wrong shape, NaN, credit on padding, invalid episodes or equal rewards, dependence on invalid
    episodes, padding, episode order or chance, and failure under `jit` or `vmap`. It does not say whether the credit is
    a good one.

    Args:
        credit: Anything that `config.credit` takes. A function `(group) -> [G, T]` is checked as it is, unmasked.
        group: A group with three or more valid episodes to vary, for a credit that reads rewards or annotations by
            name. `rl.to_groups` makes one from episodes. The default has every field, and the presets' annotations.
    """
    function = credit if callable(credit) and needs_argument(credit) else resolve(credit)
    group = _example() if group is None else group
    validate(group)
    if (size := np.count_nonzero(group.valid)) < 3:
        raise ValueError(f"group has {size} valid episodes; check_credit needs at least 3.")
    try:
        findings = list(_findings(function, _take(group, np.flatnonzero(group.valid))))
    except Exception as error:
        hint = (
            "If it reads rewards or annotations by name, pass a group that has them: "
            "check_credit(credit, rl.to_groups(rl.load_episodes(workdir))[0])."
        )
        raise ValueError(f"The credit raises {_brief(error)}\n{hint}") from error
    if findings:
        raise ValueError("\n- ".join(["The credit has faults:", *findings]))


def _findings(function: Callable[[Group], Any], group: Group) -> Iterator[str]:
    def run(group: Group) -> np.ndarray:
        return np.asarray(function(jax.tree.map(jnp.asarray, group)))

    size, length = group.turn.shape
    expected = run(group)
    if expected.shape != (size, length):
        yield f"shape: it returns {expected.shape}; expected [G, T] = {(size, length)}. Credit(f) takes an f of [G]."
        return
    if _differ(run(group), expected):
        yield "chance: two calls on one group differ. Compute what is random beforehand, as an annotation."
        return

    extra = _take(group, np.append(np.arange(size), 0)).replace(valid=np.arange(size + 1) < size)
    unscored = {reward: run(_pay(extra, ~extra.valid, reward)) for reward in (0.0, 100.0, np.nan)}
    padded = _pad(group)
    wide = run(padded)
    for case, advantage in {
        "an ordinary group": expected,
        "a group whose rewards are all equal": run(_pay(group, group.valid, 0.0)),
        "a group with one valid episode": run(group.replace(valid=np.arange(size) == 0)),
        "a group with no valid episode": run(group.replace(valid=np.zeros(size, bool))),
        "a group with an invalid episode whose rewards are NaN": unscored[np.nan],
    }.items():
        if not np.isfinite(advantage).all():
            yield f"NaN: it returns NaN or infinity for {case}. Guard divisions, and mask with jnp.where."
            break
    # Eight copies of the nearest multiple of 1/256 have an exact mean; eight of 0.7 have a spread of rounding error.
    tied = _pay(_take(group, np.arange(8) % size), np.ones(8), 0.0)
    for reward in (0.1, 0.3, 0.7):
        rounded, exact = (
            run(tied.replace(outcome_rewards={name: np.full(8, paid) for name in tied.outcome_rewards}))
            for paid in (reward, round(reward * 256) / 256)
        )
        if np.any(np.abs(rounded - exact) > 0.05 * np.maximum(np.abs(exact), 1)):
            yield f"ties: equal rewards of {reward} turn rounding error into credit. Use center or standardize."
            break
    if wide[padded.turn < 0].any():
        yield "padding: tokens whose turn is -1 get credit. Mask with group.token_mask()."
    if unscored[100.0][-1][group.turn[0] >= 0].any():
        yield "invalid: an invalid episode gets credit. Mask with group.token_mask()."
    if any(_differ(advantage[:size], expected) for advantage in unscored.values()):
        yield "leak: an invalid episode changes the others' advantages. Take statistics over group.valid only."
    if _differ(wide[:, :length], expected):
        yield "width: more padding in K and T changes the advantages. An episode ends at group.last_turn()."
    orders = np.arange(size)[::-1], np.roll(np.arange(size), 1)
    if any(_differ(run(_take(group, order)), expected[order]) for order in orders):
        yield "order: reordering the episodes changes their advantages."

    other = _pay(group, np.arange(size) == 0, 3.0)
    pair = jax.tree.map(lambda *x: jnp.stack(x), group, other)
    for name, transformed, argument, plain in (
        ("jit", jax.jit(function), group, expected),
        ("vmap", jax.vmap(function), pair, np.stack([expected, run(other)])),
    ):
        try:
            if _differ(np.asarray(transformed(argument)), plain):
                yield f"{name}: the advantages under jax.{name} differ from those of a plain call."
        except Exception as error:
            yield f"{name}: it fails under jax.{name}; use jax.numpy and fixed shapes. {_brief(error)}"


def _example() -> Group:
    """Six episodes of one to four turns. The first two fork after turn 0, and two others meet in one state."""
    turn = np.array(
        [
            [0, 0, 1, 1, 1, 2, 3, 3, 3],
            [0, 0, 1, 2, 2, -1, -1, -1, -1],
            [0, -1, -1, -1, -1, -1, -1, -1, -1],
            [0, 0, 0, 1, 1, 1, 1, -1, -1],
            [0, 1, 1, 2, 2, 2, -1, -1, -1],
            [0, 0, 0, 0, 1, -1, -1, -1, -1],
        ]
    )
    reached, random = np.arange(4) <= turn.max(1, keepdims=True), np.random.default_rng(0).random
    node = np.where(reached, np.arange(24).reshape(6, 4), -1)
    state = node.copy()
    node[1, 0], state[:, 0], state[1, 1], state[4, 2] = node[0, 0], 0, state[0, 1], state[3, 1]
    return Group(
        turn=turn,
        turn_rewards={"tool": random((6, 4)) * reached, "evidence": (random((6, 4)) < 0.5) * reached * 0.5},
        outcome_rewards={"exact_match": np.array([1.0, 0, 0, 1, 1, 0]), "format": random(6)},
        logp=-random((6, 9)),
        entropy=random((6, 9)),
        annotations={
            "value": random((6, 4)),
            "answer_logp": -random((6, 5)),
            "token_reward": random((6, 9)) - 0.5,
            "token_value": random((6, 9)),
        },
        state=state,
        node=node,
    )


def _take(group: Group, episodes: np.ndarray) -> Group:
    size = len(group.turn)
    return jax.tree.map(lambda x: np.asarray(x)[episodes] if np.shape(x)[:1] == (size,) else x, group)


def _pay(group: Group, episodes: Any, reward: float) -> Group:
    """The group with every reward of some episodes set to `reward`."""
    chosen = np.asarray(episodes, bool)
    reached = np.arange(group.num_turns) <= np.max(group.turn, axis=1, keepdims=True)
    return group.replace(
        turn_rewards={name: np.where(chosen[:, None] & reached, reward, x) for name, x in group.turn_rewards.items()},
        outcome_rewards={name: np.where(chosen, reward, x) for name, x in group.outcome_rewards.items()},
    )


def _pad(group: Group) -> Group:
    """The group with room for two more turns and two more tokens."""
    widths = [(group.turn.shape[1],), (group.num_turns,), (group.num_turns + 1,)]

    def pad(tree: Any, fill: int) -> Any:
        return jax.tree.map(
            lambda x: np.pad(x, ((0, 0), (0, 2)), constant_values=fill) if np.shape(x)[1:] in widths else x, tree
        )

    return pad(group, 0).replace(**pad({"turn": group.turn, "state": group.state, "node": group.node}, -1))


def _differ(x: np.ndarray, y: np.ndarray) -> bool:
    return x.shape != y.shape or not np.allclose(x, y, rtol=1e-4, atol=1e-4, equal_nan=True)


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0] + users_line(error)
