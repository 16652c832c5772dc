"""The group on which `check_credit` tries a credit, and the ways in which it varies one."""

from typing import Any

import jax
import numpy as np

from rl.credit.group import Group


def example() -> Group:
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
        last_state=np.array([-1, -1, -1, state[0, 2], -1, 99]),
    )


def take(group: Group, episodes: np.ndarray) -> Group:
    """The group of some episodes, by index."""
    size = len(group.turn)
    return jax.tree.map(lambda x: np.asarray(x)[episodes] if np.shape(x)[:1] == (size,) else x, group)


def pay(group: Group, episodes: Any, reward: float) -> Group:
    """The group with every reward of some episodes set to `reward`."""
    chosen = np.asarray(episodes, bool)
    reached = np.arange(group.num_turns) <= np.max(group.turn, axis=1, keepdims=True)
    return group.replace(
        turn_rewards={name: np.where(chosen[:, None] & reached, reward, x) for name, x in group.turn_rewards.items()},
        outcome_rewards={name: np.where(chosen, reward, x) for name, x in group.outcome_rewards.items()},
    )


def pad(group: Group) -> Group:
    """The group with room for two more turns and two more tokens."""
    widths = [(group.turn.shape[1],), (group.num_turns,), (group.num_turns + 1,)]

    def widened(tree: Any, fill: int) -> Any:
        return jax.tree.map(
            lambda x: np.pad(x, ((0, 0), (0, 2)), constant_values=fill) if np.shape(x)[1:] in widths else x, tree
        )

    return widened(group, 0).replace(**widened({"turn": group.turn, "state": group.state, "node": group.node}, -1))


def with_invalid(group: Group) -> Group:
    """The group with one more episode, which is an invalid copy of its first."""
    size = len(group.turn)
    return take(group, np.append(np.arange(size), 0)).replace(valid=np.arange(size + 1) < size)
