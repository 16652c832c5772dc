"""Credit from the states that a group's episodes pass through. It can tell turns apart when only the end is paid.

The episodes are merged into one graph, with a node for each `group.state` and an edge for each turn.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from rl.credit.group import Group
from rl.credit.levels import Credit, within
from rl.credit.pieces import center, keep, pool, standardize
from rl.credit.trajectories import centered_total, standardized_total
from rl.credit.turns import discounted_returns, states_of

PRECISION = 1e-7
"""Values are iterated until all that could still be added is this share of them."""
EPSILON = 1e-6
"""What the authors of GraphGPO and HGPO add to a spread before they divide by it."""


class _Graph(NamedTuple):
    """Edges by episode and turn. Each episode has one more than its turns, which pays its outcome if it was cut off.

    The last of the `nodes` is the end, from which no edge leads.
    """

    source: Int[Array, "G K+1"]
    target: Int[Array, "G K+1"]
    exists: Bool[Array, "G K+1"]
    is_last: Bool[Array, "G K+1"]
    nodes: int


def _graph(group: Group) -> _Graph:
    turns = group.last_turn() + 1
    cut_at = jnp.full_like(turns, -1) if group.last_state is None else group.last_state
    edges, place = (turns + (cut_at >= 0))[:, None], jnp.arange(group.num_turns + 1)
    named = jnp.where(place == turns[:, None], cut_at[:, None], jnp.pad(states_of(group), ((0, 0), (0, 1))))
    source, end = jnp.searchsorted(jnp.sort(named.ravel()), named), named.size
    is_last = place == edges - 1
    target = jnp.where(is_last, end, jnp.roll(source, -1, axis=1))
    return _Graph(source, target, (place < edges) & group.valid[:, None], is_last, end + 1)


def state_graph(gamma: float = 0.9, best: bool = False) -> Credit:
    """`z(Q)` among the turns from one state, where `Q = r + gamma V(next state)` is solved on the graph. A heuristic.

    So a good move in a failed episode is paid, if another episode went on from there to win. A turn that is alone in
    its state is compared with the other episodes' turns of its index, much as in `reward_to_go`. Outcomes count from
    the group's worst, so that the discount never pays for putting a loss off. The trajectory level is not used.

    Args:
        gamma: Below 1, so that a move which leads nowhere is worse than one which gets on.
        best: `V` is the largest `Q` from a state, and not their mean. That is too hopeful if moves have random results.
    """
    return Credit(centered_total, partial(by_graph_values, gamma=within("gamma", gamma, high=0.999), best=bool(best)))


def by_graph_values(group: Group, advantage: Float[Array, "G"], *, gamma: float, best: bool) -> Float[Array, "G K"]:
    graph, reached, state = _graph(group), group.turn_mask(), states_of(group)
    outcome = group.outcome_reward() + pool("max", -group.outcome_reward(), group.valid)
    reward = jnp.pad(group.turn_reward(), ((0, 0), (0, 1))) + graph.is_last * outcome[:, None]
    q = _solve(graph, keep(reward, graph.exists), gamma, best)[:, :-1]

    is_alone = pool("sum", reached, reached, state) == 1
    by_index = standardize(jnp.where(reached, q, outcome[:, None]), group.valid)
    return jnp.where(is_alone, by_index, standardize(q, reached, state))


def _solve(graph: _Graph, reward: Float[Array, "G K+1"], gamma: float, best: bool) -> Float[Array, "G K+1"]:
    """The `Q` of each edge."""
    source = jnp.where(graph.exists, graph.source, graph.nodes).ravel()  # Segments out of range are dropped.
    leaving = jax.ops.segment_sum(jnp.ones(source.shape), source, graph.nodes)

    def backed_up(_: int, q: Array) -> Array:
        if best:
            value = jax.ops.segment_max(q.ravel(), source, graph.nodes)
        else:
            value = jax.ops.segment_sum(q.ravel(), source, graph.nodes) / jnp.maximum(leaving, 1)
        return reward + gamma * jnp.where(leaving > 0, value, 0.0)[graph.target]

    rounds = math.ceil(math.log(PRECISION, gamma)) if gamma else 0
    return jax.lax.fori_loop(0, rounds, backed_up, reward)


def graph_gpo(weight: float = 1.0, gamma: float = 0.1) -> Credit:
    """GraphGPO (arXiv 2605.26684): `grpo_mr`, plus `weight z(10 gamma^d)` among the turns from one state. A heuristic.

    `d` is the fewest turns from the next state to a win, which is a true end with a positive total reward. Where the
    graph has no way there, `d` is one more than its longest. The authors' code weights `z` of the total by the lengths
    of the episodes, and this counts each once.
    """
    level = partial(by_distance, weight=within("weight", weight, high=math.inf), gamma=within("gamma", gamma))
    return Credit(standardized_total, level)


def by_distance(group: Group, advantage: Float[Array, "G"], *, weight: float, gamma: float) -> Float[Array, "G K"]:
    graph, reached, state = _graph(group), group.turn_mask(), states_of(group)
    is_turn = jnp.pad(reached, ((0, 0), (0, 1)))
    wins = graph.is_last & (group.total_reward() > 0)[:, None]

    def after_each_edge(by_node: Array) -> Array:
        return jnp.where(wins, 0.0, by_node[graph.target])

    def shortened(pair: tuple[Array, Array]) -> tuple[Array, Array]:
        through = keep(after_each_edge(pair[1]) + 1, is_turn, jnp.inf)
        return pair[1], jax.ops.segment_min(through.ravel(), graph.source.ravel(), graph.nodes)

    unknown = jnp.zeros(graph.nodes), jnp.full(graph.nodes, jnp.inf)
    _, by_node = jax.lax.while_loop(lambda pair: jnp.any(pair[0] != pair[1]), shortened, unknown)
    beyond = jnp.max(keep(by_node, jnp.isfinite(by_node))) + 1
    distance = jnp.minimum(after_each_edge(by_node), beyond)[:, :-1]
    return advantage[:, None] + weight * _z(10 * gamma**distance, reached, state, ddof=1)


def hgpo(history: int = 2, alpha: float = 1.0, gamma: float = 0.95) -> Credit:
    """HGPO (arXiv 2602.22817): a mean of `z(G_k)` among turns that share their last 1, 2, ... states. A heuristic.

    A match of `m` states weighs `(m + 1)^alpha`, and one whose `z` is 0 is left out. `G_k` is as in `reward_to_go`, and
    `z` here divides by the population's spread. The trajectory level is not used.

    Args:
        history: The most earlier states that a match includes.
    """
    if not (isinstance(history, int) and 0 <= history <= 16):
        raise ValueError(f"history={history!r} is out of range; expected a whole number from 0 to 16.")
    alpha, gamma = within("alpha", alpha, high=16), within("gamma", gamma)
    return Credit(centered_total, partial(by_histories, history=history, alpha=alpha, gamma=gamma))


def by_histories(
    group: Group, advantage: Float[Array, "G"], *, history: int, alpha: float, gamma: float
) -> Float[Array, "G K"]:
    returns, state = discounted_returns(group, gamma), states_of(group)
    total = weights = jnp.zeros(state.shape)
    for earlier in range(history + 1):
        latest = jnp.stack([jnp.roll(state, back, axis=1).ravel() for back in range(earlier + 1)], axis=1)
        _, match = jnp.unique(latest, return_inverse=True, axis=0, size=len(latest))
        has_history = group.turn_mask() & (jnp.arange(group.num_turns) >= earlier)
        z = _z(returns, has_history, match.reshape(state.shape), ddof=0)
        weight = (z != 0) * (earlier + 2) ** alpha
        total, weights = total + weight * z, weights + weight
    return total / (weights + EPSILON)


def _z(x: Array, mask: Array, among: Array, ddof: int) -> Array:
    """`standardize`, as the two papers' code has it."""
    centered = center(x, mask, among)
    variance = pool("sum", centered**2, mask, among) / jnp.maximum(pool("sum", mask, mask, among) - ddof, 1)
    return centered / (jnp.sqrt(variance) + EPSILON)
